"""The manual says what is so: its examples run, and what it names exists."""

import inspect
import re

import jax
import numpy as np
import pytest
from jax import lax

import jaxgemm
from jaxgemm.epilogue.operations import OPERATIONS
from jaxgemm.epilogue.primitives import COMPOSITES
from jaxgemm.target import TARGETS
from tests.checkpoints import writers
from tests.kernels import catalogue
from tests.kernels.backends import Emulator
from tests.kernels.cases import Case, Kernel
from tests.kernels.choices import Choice
from tests.quantizing_pass import passes_lowered
from tests.support import ROOT, import_nnx, integers, lower_for_cuda, run_python, spec

PATHS = {path.stem: path for path in [*sorted(ROOT.glob("*.md")), *sorted(ROOT.glob("docs/*.md"))]}
PAGES = {name: path.read_text(encoding="utf-8") for name, path in PATHS.items()}
BLOCK = re.compile(r"^```(\w*)\n(.*?)^```", re.DOTALL | re.MULTILINE)


def blocks(page, language="python"):
    return [code for tag, code in BLOCK.findall(PAGES[page]) if tag == language]


def prose(page):
    return BLOCK.sub("", PAGES[page])


def run_examples(page, **names):
    """In order, and in one namespace, as a reader would."""
    for code in blocks(page):
        exec(code, names)
    return names


def test_every_example_has_a_test():
    """tests/block_api compiles the CUDA of cuda.md. The text blocks of api.md are signatures."""
    tested = {("cuda", "cuda"), ("api", "text")} | {
        (page, "python") for page in PAGES if f"test_{page.lower()}_examples" in globals()
    }
    found = {(page, tag) for page in PAGES for tag, _ in BLOCK.findall(PAGES[page]) if tag != "sh"}
    assert found == tested


def test_readme_examples(capsys):
    names = run_examples("README")
    assert names["gradient"].shape == names["embedding"].shape
    assert "bfloat16[1001, 768]" in capsys.readouterr().out
    np.testing.assert_array_equal(names["layer"](names["x"]), names["y"])


def test_api_examples():
    import_nnx()
    names = run_examples("api")
    assert "jaxgemm_launch_v1" in names["exported"].mlir_module()
    assert names["y"].shape == (128, 256) and names["dx"].shape == names["x"].shape


def test_accelerate_examples():
    import_nnx()
    assert run_examples("accelerate")["optimizer"].step[...] == 1


def test_training_examples():
    assert len(run_examples("training")["report"]) == 7


def test_epilogues_examples(capsys):
    names = run_examples("epilogues")
    assert "epilogue fused" in capsys.readouterr().out
    assert names["swiglu"].shape == names["y"].shape


def test_loss_examples():
    names = run_examples("loss")
    x, w, bias = integers((8,)), integers((8, 5)), integers((5,))
    options = {"bias": bias, "soft_cap": 5, "z_loss": 0.1, "label_smoothing": 0.2}
    documented = names["token_loss"](x, w, 2, **options)
    np.testing.assert_allclose(jaxgemm.linear_cross_entropy(x, w, 2, **options), documented, 1e-5)


def test_complex_examples(capsys):
    run_examples("complex")
    assert "4096x8192x8192 NT float32" in capsys.readouterr().out


def test_quantized_examples():
    names = run_examples("quantized")
    assert names["dx"].shape == names["x"].shape


def test_checkpoints_examples(tmp_path, monkeypatch):
    layer = writers.awq()
    tensors = layer.named("model.layers.0.mlp.up_proj.")
    writers.write(tmp_path / "falcon", tensors, writers.awq_config())
    monkeypatch.chdir(tmp_path)
    y = np.float32(run_examples("checkpoints")["y"])
    np.testing.assert_allclose(y[0], layer.weight.sum(1), rtol=0.01, atol=0.05)


def test_ragged_examples():
    names = run_examples("ragged")
    assert names["dw"].shape == names["w"].shape and not names["dw"][1].any()


def test_symmetric_examples():
    assert "one triangle" in str(run_examples("symmetric")["record"])


def test_sharding_examples(capsys):
    run_examples("sharding")
    assert "summed over model" in capsys.readouterr().out


def test_architecture_examples():
    by_rows = run_examples("architecture")["by_rows"]
    a, b, emulator = integers((20, 30)), integers((30, 200)), Emulator()
    with emulator.options("simt"):
        np.testing.assert_array_equal(emulator.run(by_rows, a, b), a @ b)
        with pytest.raises(ValueError, match="only row-major float32"):
            jaxgemm.explain(by_rows, a.astype("bfloat16"), b.astype("bfloat16"))


def test_testing_examples():
    names = run_examples("testing", catalogue=catalogue, Case=Case, Kernel=Kernel, Choice=Choice)
    tests = [test for name, test in names.items() if name.startswith("test_")]
    assert tests
    for test in tests:
        test(Emulator())


def test_troubleshooting_examples(tmp_path):
    """On the CPU of another process, because a GPU takes only one profiler."""
    script = [f"import jaxgemm, os; os.chdir({str(tmp_path)!r})\n", *blocks("troubleshooting")]
    output = run_python("".join(script), JAX_PLATFORMS="cpu")
    assert "jaxgemm_sm90" in output and "XLA, because no kernel covers int32" in output
    assert list(tmp_path.glob("profile/**/perfetto_trace.json.gz"))
    assert "__global__" in (tmp_path / "kernel.cu").read_text()


@pytest.mark.gpu
def test_the_timing_example_times_the_gpu(capsys):
    setup, timing, *_ = blocks("troubleshooting")
    exec(setup + timing, {})
    assert re.search(r"^\d+\.\d us$", capsys.readouterr().out, re.MULTILINE)


def test_the_signatures_are_the_functions():
    def parameters(fn):
        return [(x.name, x.kind, x.default) for x in inspect.signature(fn).parameters.values()]

    signatures = "".join(blocks("api", "text"))
    documented = dict(re.findall(r"jaxgemm\.(\w+)\((.*?)\)\n", signatures, re.DOTALL))
    assert {*documented, "matmuls_saveable"} == {*jaxgemm.__all__}  # Only JAX calls that one.
    for name, text in documented.items():
        stub = eval(f"(lambda {text}: None)", {"jax": jax})
        assert parameters(stub) == parameters(getattr(jaxgemm, name)), name


def test_the_list_of_primitives_is_the_table():
    table = PAGES["epilogues"].partition("| Kind | Primitives |")[2].partition("\n\n")[0]
    listed = set(re.findall(r"`(\w+)`", table))
    primitives = {name for name in OPERATIONS if hasattr(lax, f"{name}_p")} | {*COMPOSITES}
    assert primitives <= listed <= {*OPERATIONS, *COMPOSITES}


def test_the_quoted_messages_are_in_the_source():
    files = [*ROOT.glob("jaxgemm/**/*.py"), *ROOT.glob("ffi/*.cc")]
    source = "".join(path.read_text(encoding="utf-8") for path in files)
    source = re.sub(r"""["']\n\s*f?["']""", "", source)  # Joins strings that span lines.
    quotes = re.findall(r"^\| `(?!jaxgemm_|--|XLA_)(.+?)`", PAGES["troubleshooting"], re.MULTILINE)
    assert quotes and not [quote for quote in quotes if quote not in source]


def test_the_table_of_kernels_has_those_that_run(fake_compiler):
    def products(odd, wide, narrow, deep, tiny, experts, sizes):
        squares = [jaxgemm.matmul(x, x, precision="highest") for x in (odd, wide, narrow, tiny)]
        with jaxgemm.options(family="sm80"):
            gram = jaxgemm.matmul(deep, deep, transpose_b=True)
        sums = jaxgemm.matmul(odd, odd, epilogue=lambda z: z.sum(-1))
        return squares, gram, sums, jaxgemm.ragged_dot(deep, experts, sizes)

    squares = spec(4095, 4095), spec(4096, 4096, dtype="float32"), spec(4096, 4096, dtype="int8")
    others = spec(64, 65536), spec(65536, 3, 3, dtype="float32"), spec(4, 65536, 64)
    with jaxgemm.options(target="h100"):
        report = jaxgemm.explain(products, *squares, *others, spec(4, dtype="int32"))
        with passes_lowered() as passes:  # They are no products, so `explain` does not list them.
            lower_for_cuda(lambda x: jaxgemm.quantize(x, "int8", block=(1, None)), spec(512, 512))
    entries = [launch.entry for x in passes for launch in x.launches(TARGETS["h100"])]
    name = re.compile(r"jaxgemm_[a-z0-9]+")
    table = PAGES["troubleshooting"].partition("| Kernel | Job |")[2].partition("\n\n")[0]
    assert {*name.findall(table)} == {*name.findall(str(report)), *entries}


def anchors(page):
    """As GitHub makes them from headings."""
    headings = re.findall(r"^#+ (.*)", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


def test_the_links_lead_somewhere():
    broken = []
    for page, path in PATHS.items():
        for file, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose(page)):
            target = path.parent / file if file else path
            if not target.exists() or (anchor and anchor not in anchors(target.stem)):
                broken.append(f"{path.name}: {file}#{anchor}")
    assert not broken


def test_the_readme_links_to_every_page():
    assert {*re.findall(r"\((?:docs/)?([\w-]+)\.md", PAGES["README"]), "README"} == {*PAGES}


def test_the_files_and_modules_that_it_names_exist():
    """A path may leave out its first folders, as `ptx/` and `problem.py` do."""
    folders = ("bench", "examples", "ffi", "jaxgemm", "tests", "tools")
    paths = [path for folder in folders for path in [ROOT / folder, *(ROOT / folder).rglob("*")]]
    known = [f"/{path.relative_to(ROOT)}".removesuffix(".py") for path in paths]
    missing = []
    for page, text in PAGES.items():
        named = re.findall(r"`([\w./]+\.(?:py|cuh?|cc|h|json|xz)|\w[\w./]*/\w*)`", prose(page))
        modules = re.findall(rf"python -m ((?:{'|'.join(folders)})[\w.]*)", text)
        for name in [*named, *(module.replace(".", "/") for module in modules)]:
            ending = "/" + name.rstrip("/").removesuffix(".py")
            if not any(path.endswith(ending) for path in known):
                missing.append(f"{page}.md: {name}")
    assert not missing
