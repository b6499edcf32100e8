"""The public header under nvcc and NVRTC: what compiles, and what the compiler says otherwise."""

import re
import subprocess
from pathlib import Path

import pytest

import jaxgemm
from bench import block_gemm
from bench.gemm import cube
from examples.router import find_nvcc
from jaxgemm.runtime import nvrtc
from tests.block_api.catalogue import CHAINED, SOURCE, STREAMED, TILED
from tests.block_api.runners import needs_nvcc
from tests.scale import thinned
from tests.support import ROOT
from tests.test_compile import assert_compiles_well

HEADER = '#include "jaxgemm/block.cuh"\n'
ONE_OF_EACH = (STREAMED[2], TILED[1], CHAINED[1])


def source_of(kernels):
    return SOURCE + "".join(
        f"__global__ void kernel({of}::A a, {of}::B b, {of}::C c) {{ {x.type}::run(a, b, c); }}\n"
        for x in kernels
        for of in [x.matrices]
    )


def nvcc(source, folder, *flags):
    (folder / "user.cu").write_text(source)
    command = [find_nvcc(), "-I", jaxgemm.include_dir(), *flags, "user.cu"]
    return subprocess.run(command, cwd=folder, capture_output=True, text=True)


def test_the_include_dir_holds_the_header():
    assert Path(jaxgemm.include_dir(), "jaxgemm/block.cuh").is_file()


def test_nvrtc_compiles_every_operation_without_a_warning():
    log = nvrtc.compile_cubin(source_of(ONE_OF_EACH), "sm_89").log
    assert log.count("Compiling entry function") == 3 and "warning" not in log, log


@needs_nvcc
@pytest.mark.slow
def test_nvcc_compiles_kernels_beside_the_standard_library(tmp_path):
    source = f"""\
#include <cuda_runtime.h>
#include <algorithm>
#include <cstdint>
{HEADER}using namespace jaxgemm;
{source_of(thinned(ONE_OF_EACH, 3))}
int64_t size(uint64_t rows, uint32_t columns, const __half* data) {{
  return block::Matrix(data, rows, columns).transposed().from(1, 0).rows * rows;
}}
"""
    strict = ("-Werror=all-warnings", "-Xcompiler=-Wall,-Wextra,-Werror", "-DNDEBUG")
    done = nvcc(source, tmp_path, "-c", "-std=c++20", "-arch=sm_80", *strict)
    assert done.returncode == 0 and not done.stderr, done.stderr


@needs_nvcc
@pytest.mark.parametrize(
    ("flags", "cure"),
    [(("-std=c++17", "-arch=sm_80"), "-std=c++20"), (("-std=c++20", "-arch=sm_75"), "-arch=sm_80")],
)
def test_wrong_flags_name_their_cure(tmp_path, flags, cure):
    assert f"compile with {cure}" in nvcc(HEADER, tmp_path, "-E", *flags).stderr


def test_what_only_reads_can_be_const():
    source = f"""{HEADER}using namespace jaxgemm::block;
        __device__ float dot(const Product<32, 32>& product, Matrix<const f16> matrix) {{
          float sum = 0;
          product.for_each([&](int r, int c, float value) {{ sum += value * matrix.get(r, c); }});
          return sum;
        }}
        __global__ void kernel(Matrix<f16> matrix, float* out) {{ *out = dot({{}}, matrix); }}"""
    assert "warning" not in nvrtc.compile_cubin(source, "sm_80").log


def test_the_benchmarks_gemm_does_not_spill():
    assert_compiles_well(block_gemm.launch(cube(4096), "sm_90a"))


def test_the_manuals_kernels_compile():
    manual = (ROOT / "docs/cuda.md").read_text(encoding="utf-8")
    source = "".join(re.findall(r"```cuda\n(.*?)```", manual, re.DOTALL))
    log = nvrtc.compile_cubin(source, "sm_80").log
    assert log.count("Compiling entry function") == source.count("__global__") > 0
    assert "warning" not in log, log


@pytest.mark.parametrize(
    ("statement", "message"),
    [
        ("Matrix((double*)0, 1, 1);", "a Matrix holds bf16"),
        ("Matrix((const float*)0, 1, 1).set(0, 0, 1);", "const elements cannot be written"),
        ("p.store(Matrix((const f16*)0, 1, 1), tile<f16, 64, 64>());", "cannot be written"),
        ("tile<int, 16, 16>();", "a Tile holds bf16"),
        ("tile<f16, 16, 48>();", "16, 32 or a multiple of 64"),
        ("Product<96, 64> q;", "each warp's share must measure a power of two"),
        ("Product<16, 64> q;", "and at least 16"),
        ("Product<96, 64, 3, 1> q;", "warps must number a power of two"),
        ("Product<256, 256> q;", "use more warps"),
        ("Product<256, 256, 4, 4> q;", "at most 32768 elements"),
        ("Matrix<f16> m = Matrix((const f16*)0, 1, 1);", "no suitable user-defined conversion"),
        ("dynamic_shared<Pipeline<P, 16>>();", "tile_k must be a power of two, and at least 32"),
        ("dynamic_shared<Pipeline<P, 32, 2>>();", "at least 3 stages"),
        ("dynamic_shared<Pipeline<Product<16, 16, 1, 1>>>();", "at least 2 warps"),
        ("p.accumulate(tile<f16, 32, 16>(), tile<f16, 16, 64>());", "A must have as many rows"),
        ("p.accumulate(tile<f16, 64, 16>(), tile<f16, 16, 32>());", "B must have as many columns"),
        ("p.accumulate(tile<f16, 64, 16>(), tile<f16, 32, 64>());", "columns as B has rows"),
        ("p.accumulate(tile<f16, 64, 16>(), tile<bf16, 16, 64>());", "both be bf16, or both"),
        ("p.accumulate(tile<float, 64, 16>(), tile<float, 16, 64>());", "both be bf16, or both"),
        ("p.store(tile<float, 64, 32>());", "the Tile must have the Product's shape"),
        ("p.store(Matrix((f16*)0, 1, 1), tile<f16, 16, 16>());", "2 KiB of scratch for each warp"),
    ],
)
def test_the_first_error_says_what_is_wrong(statement, message):
    source = f"""{HEADER}using namespace jaxgemm::block;
        using P = Product<64, 64>;
        template <class T, int kRows, int kColumns>
        __device__ auto& tile() {{ return dynamic_shared<Tile<T, kRows, kColumns>>(); }}
        __global__ void kernel() {{ P p; {statement} }}"""
    with pytest.raises(RuntimeError) as failure:
        nvrtc.compile_cubin(source, "sm_80")
    assert message in re.search(r": error.*", str(failure.value)).group()
