# Each target first installs what it needs into $(VENV), which takes Python 3.11 or later and a C++
# compiler. PYTHON picks the interpreter of a new environment; ARGS goes to pytest or the benchmark.

PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
INSTALL := $(BIN)/python -m pip install --quiet --disable-pip-version-check

# CUDA 13 needs driver 580 or later. Without a driver, NVRTC alone compiles the kernels.
DRIVER := $(shell nvidia-smi --query-gpu=driver_version --format=csv,noheader 2>/dev/null \
            | sed -n '1s/^\([0-9][0-9]*\)\..*/\1/p')
EXTRA ?= $(if $(DRIVER),$(shell [ $(DRIVER) -ge 580 ] && echo cuda13 || echo cuda12),nvrtc)

# Without a GPU, the tests still use nvcc and XLA's GPU compiler. That comes with JAX's CUDA plugin,
# which must match jaxlib but needs none of the large CUDA libraries.
ifeq ($(EXTRA),nvrtc)
export JAX_PLATFORMS := cpu
JAXLIB = $(shell $(BIN)/python -c 'import jaxlib; print(jaxlib.__version__)')
GPU_COMPILER = jax-cuda13-plugin==$(JAXLIB) 'nvidia-cuda-nvcc==13.*' 'nvidia-cuda-runtime==13.*' \
               'nvidia-cuda-cccl==13.*'
endif

# Reads an extra from pyproject.toml, so that installing it does not build the package again.
requirements = $(shell $(BIN)/python -c 'import shlex, tomllib; \
  print(shlex.join(tomllib.load(open("pyproject.toml", "rb"))["project"]["optional-dependencies"]["$1"]))')

PYTHON_FOLDERS := jaxgemm bench examples tests
NATIVE_SOURCES = $(shell find ffi $(PYTHON_FOLDERS) -name '*.cc' -o -name '*.h' -o -name '*.cu' -o -name '*.cuh')
INSTALLED := $(VENV)/installed-$(EXTRA)

.PHONY: demo test test-cuda12 lint bench stress

demo: $(INSTALLED)
	$(BIN)/python -m jaxgemm

# Every test, on a fifth of its cases. A scale of 1 runs every case.
test: export JAXGEMM_TEST_SCALE ?= 0.2
test: $(INSTALLED)-test
	$(BIN)/python -m pytest -n auto --dist worksteal --maxprocesses 8 $(ARGS)

# Compiles a sample of every kind of kernel with the oldest NVRTC that the cuda12 extra admits.
# It cannot share an environment with CUDA 13's, and needs no GPU.
test-cuda12: | $(BIN)/pip
	$(BIN)/python -m venv $(VENV)/cuda12
	$(VENV)/cuda12/bin/pip install --quiet --disable-pip-version-check --editable '.[test]' \
	  $(subst >=,==,$(filter-out 'jax[%,$(call requirements,cuda12)))
	JAX_PLATFORMS=cpu $(VENV)/cuda12/bin/python -m pytest -n auto --maxprocesses 8 -k compile $(ARGS)

lint: $(INSTALLED)-lint $(INSTALLED)-bench
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	@echo clang-format && $(BIN)/clang-format --dry-run --Werror $(NATIVE_SOURCES)
	$(BIN)/lint-imports

bench: $(INSTALLED)-bench
	$(BIN)/python -m bench $(ARGS)

stress: $(INSTALLED)-test
	$(BIN)/python -m tests.stress $(ARGS)

$(BIN)/pip:
	@$(PYTHON) -c 'import sys; sys.version_info >= (3, 11) or \
	  sys.exit("jaxgemm needs Python 3.11 or later. Name one, as in: make PYTHON=python3.12")'
	$(PYTHON) -m venv $(VENV)

$(INSTALLED): pyproject.toml CMakeLists.txt $(wildcard ffi/*) | $(BIN)/pip
	@echo "Installing JAX and building jaxgemm in $(VENV). This can take a few minutes."
	$(INSTALL) --editable '.[$(EXTRA)]'
	@touch $@

$(INSTALLED)-%: $(INSTALLED)
	$(INSTALL) $(call requirements,$*) $(if $(filter test,$*),$(GPU_COMPILER))
	@touch $@
