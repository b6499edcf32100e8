"""The file that keeps autotune's winners."""

import functools
import json
from dataclasses import asdict, replace

import jax
import jax.numpy as jnp
import pytest

import jaxgemm as jg
from jaxgemm import target as targets
from jaxgemm.kernels import sm80
from jaxgemm.kernels.registry import KINDS
from jaxgemm.kernels.sm90 import CONFIGS
from jaxgemm.select import tuning_file
from jaxgemm.select.choose import choose, fastest, ranked
from jaxgemm.select.tuning_file import decode, encode
from jaxgemm.settings import Options
from jaxgemm.transform.explain import lower_dry
from tests import stored_tuning
from tests.support import ROOT, output_of, problem, run_python, spec, start_python

H100 = targets.named("h100")
SM90 = Options(family="sm90")
PROBLEM = problem(256, 512, 1024)
KEY = tuning_file.key(PROBLEM, H100, SM90)
WINNER = replace(CONFIGS[0], splits=3, fixed_shape=True)
UNSAVED = ("fixed_shape", "dynamic", "uses_mma", "cluster_k", "splits_last_wave")
FIELDS = {key: x for key, x in asdict(WINNER).items() if key not in UNSAVED}
RELEASED = ROOT / "tests" / "data" / "tuning_v1.json"


@pytest.fixture
def file(tmp_path, monkeypatch):
    monkeypatch.setenv("JAXGEMM_CACHE_DIR", str(tmp_path))
    (tmp_path / "tuning").mkdir()
    return tuning_file.path(H100)


def text(**changes):
    content = {"format": "jaxgemm-tuning", "version": 1, "gpu": "h100"}
    return json.dumps(content | {"winners": {KEY: FIELDS}} | changes, indent=1)


def entries(file):
    return json.loads(file.read_bytes())["winners"]


@pytest.mark.slow
def test_a_winner_reaches_lowering_in_this_process_and_the_next(file):
    tuning_file.save(H100, KEY, WINNER)
    with jg.options(target="h100"):
        assert jg.explain(jg.matmul, spec(256, 1024), spec(1024, 512))[0].config == WINNER
    script = """
        import jaxgemm as jg
        from tests.support import spec
        with jg.options(target="h100"):
            print(jg.explain(jg.matmul, spec(256, 1024), spec(1024, 512))[0].config)
    """
    assert run_python(script, JAX_PLATFORMS="cpu") == str(WINNER)


def test_a_winner_holds_for_its_own_problem_card_family_and_invariance(file):
    tuning_file.save(H100, KEY, WINNER)
    for other in [
        (problem(256, 512, 1024, "NT"), H100, SM90),
        (PROBLEM, targets.named("h200"), SM90),
        (PROBLEM, H100, Options(family="sm80")),
        (PROBLEM, H100, Options(family="sm90", batch_invariant=True)),
    ]:
        assert choose(*other) == fastest(*other)[0] != WINNER


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_file_saved_by_an_editor_is_read(file, encoding):
    file.write_bytes(text().replace("\n", "\r\n").encode(encoding))
    assert choose(PROBLEM, H100, SM90) == WINNER


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("", "not valid JSON"),
        (text()[:-20], "not valid JSON"),
        ("[1, 2]", "not one of jaxgemm's"),
        (text(format="other"), "not one of jaxgemm's"),
        (text(version=2), "version 2"),
        (text(gpu="a100"), "is for a100"),
        (text(winners=[]), "no table"),
    ],
)
def test_a_bad_file_is_ignored_and_kept(file, content, cause):
    file.write_text(content)
    with pytest.warns(UserWarning, match=f"ignores.*{cause}"):
        assert choose(PROBLEM, H100, SM90) == fastest(PROBLEM, H100, SM90)[0]
    with pytest.warns(UserWarning, match=f"leaves.*{cause}"):
        tuning_file.save(H100, KEY, WINNER)
    assert file.read_text() == content
    assert choose(PROBLEM, H100, SM90) == WINNER


@pytest.mark.parametrize(
    "unknown",
    [
        3,
        {},
        FIELDS | {"tile_n": "16>; evil"},
        FIELDS | {"tile_n": [16]},
        FIELDS | {"tile_n": 24},
        FIELDS | {"splits": 0},
        FIELDS | {"splits": 2.5},
        FIELDS | {"novelty": 1},
    ],
    ids=str,
)
@pytest.mark.filterwarnings("error")
def test_what_is_unknown_is_skipped_and_kept(file, unknown):
    other = problem(128, 512, 1024)
    before = {KEY: unknown, "sm100; x": FIELDS, tuning_file.key(other, H100, SM90): FIELDS}
    file.write_text(text(winners=before, novelty=[1]))
    assert choose(PROBLEM, H100, SM90) == fastest(PROBLEM, H100, SM90)[0]
    assert choose(other, H100, SM90) == WINNER

    tuning_file.save(H100, KEY, CONFIGS[1])
    tuning_file.save(H100, KEY, WINNER)
    assert json.loads(file.read_bytes()) == json.loads(
        text(winners=before | {f"{KEY}'": FIELDS}, novelty=[1])
    )
    assert choose(PROBLEM, H100, SM90) == WINNER
    tuning_file._by_problem.cache_clear()
    assert choose(PROBLEM, H100, SM90) == WINNER


def test_a_folder_that_cannot_be_made_costs_only_the_saving(tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    monkeypatch.setenv("JAXGEMM_CACHE_DIR", str(tmp_path / "file"))
    with pytest.warns(UserWarning, match="JAXGEMM_CACHE_DIR"):
        tuning_file.save(H100, KEY, WINNER)
    assert choose(PROBLEM, H100, SM90) == WINNER


@pytest.mark.slow
def test_concurrent_writers_lose_nothing(file):
    script = """
        import os, threading
        from jaxgemm import target
        from jaxgemm.select import tuning_file
        from jaxgemm.kernels.sm90 import CONFIGS

        def write(thread):
            for i in range(15):
                key = f"sm90; {os.getpid()} {thread} {i}"
                tuning_file.save(target.named("h100"), key, CONFIGS[i])

        for thread in range(2):
            threading.Thread(target=write, args=(thread,)).start()
    """
    for process in [start_python(script, JAX_PLATFORMS="cpu") for _ in range(3)]:
        output_of(process)
    assert len(entries(file)) == 3 * 2 * 15


def test_a_released_file_of_plain_products_opens_whole(file):
    file.write_bytes(RELEASED.read_bytes())
    for m, (key, fields) in enumerate(entries(file).items(), start=2):
        assert encode(choose(problem(m, 512, 1024), H100, Options(family=key[:4]))) == fields


@pytest.fixture
def released(file):
    file.write_bytes(stored_tuning.PATH.read_bytes())
    return file


def decides(name, record):
    """Whether the released winner for the call of this name is the record's config."""
    kernel, fields = stored_tuning.winners()[name]
    return record.kernel == kernel and fields.items() <= encode(record.config).items()


def fused(epilogue):
    """The decision for a product of the shape that `stored_tuning.ALIKE` has."""
    with jg.options(target="h100"):
        fn = functools.partial(jg.matmul, epilogue=epilogue)
        ((*_, use),) = lower_dry(fn, stored_tuning.operands(2048, 2048), {})
    return use


def fused_key(epilogue):
    return tuning_file.key(fused(epilogue).problem, H100, Options())


def undecided(calls):
    return [name for name, call in calls.items() if not decides(name, call.explain())]


@pytest.mark.slow
def test_every_released_config_still_decides(released):
    assert undecided(stored_tuning.CONFIGS) == []


def test_every_released_kind_of_key_still_decides(released):
    assert undecided(stored_tuning.KEYS) == []


def test_a_released_winner_that_is_not_exact_enough_no_longer_decides(released):
    calls = stored_tuning.ROUNDED_TO_TF32
    assert undecided(calls) == list(calls)
    assert {call.explain().config.family for call in calls.values()} == {"simt"}


def test_the_cost_model_picks_among_released_winners_that_differ_only_in_their_digest(released):
    winners = [stored_tuning.winners()[name][1] for name in stored_tuning.ALIKE]
    for epilogue in (jnp.tanh, jnp.exp, jnp.sin):
        use = fused(epilogue)
        estimates = ranked(use.problem, H100, Options())
        times = {config: us for config, us in estimates if encode(config) in winners}
        assert len(times) == len(winners)
        assert times[use.config] == min(times.values())


def test_every_config_is_written_as_release_0_1_wrote_it_or_apart(file):
    """That release ignores a whole file over one config in "winners" that it does not have."""
    plain = {"splits": 1, "repack_a": False, "repack_b": False}
    written = [fields | plain for _, fields in stored_tuning.winners().values()]
    for kind in KINDS:
        for config in (x for family in kind.families for x in kind.shipped(family)):
            if encode(config) not in written:
                tuning_file.save(H100, KEY, config)
                assert entries(file) == {}
            assert decode(encode(config), config.family) == config
            if config.family == "simt":  # These win under a GPU's default family too.
                assert {decode(encode(config), x) for x in targets.TENSOR_FAMILIES} == {config}


def test_a_later_config_and_an_earlier_one_replace_each_other(file):
    a100, options = targets.named("a100"), Options()
    key, file = tuning_file.key(PROBLEM, a100, options), tuning_file.path(a100)
    earlier, *_, later = sm80.CONFIGS
    for config in (earlier, later, earlier):
        tuning_file.save(a100, key, config)
        tuning_file._by_problem.cache_clear()  # As in a new process.
        assert tuning_file.winners(a100, key) == [config]
        assert len(entries(file)) == (config is earlier)


def test_a_fused_key_names_the_function_and_not_its_source(file):
    key = fused_key(lambda acc: jnp.tanh(acc * 2))
    assert key == (
        "sm90; bfloat16 1x1x1x2048x1024 by 0,0,0,1024,1; bfloat16 1x1x1x2048x1024 by 0,0,0,1,2048; "
        "bfloat16 1x1x1x2048x2048 by 0,0,0,2048,1; "
        f"convert_element_type,mul,tanh in JAX {jax.__version__} of 1 to bfloat16"
    )
    tuning_file.save(H100, key, WINNER)
    assert fused(lambda acc: jnp.tanh(3 * acc)).config == WINNER
    assert fused(jnp.exp).config != WINNER


def test_a_fused_winner_outlives_the_jax_that_named_its_function(file, monkeypatch):
    other = replace(WINNER, splits=2)
    with monkeypatch.context() as older:
        older.setattr(jax, "__version__", "0.9.0")
        tuning_file.save(H100, fused_key(lambda acc: acc * acc), WINNER)
        assert fused(jnp.square).config != WINNER
    assert fused(jnp.square).config == WINNER  # As if JAX now wrote the function this way.

    tuning_file.save(H100, fused_key(jnp.square), other)
    assert (fused(jnp.square).config, fused(lambda acc: acc * acc).config) == (other, WINNER)
    tuning_file.save(H100, fused_key(lambda acc: acc * acc), other)
    assert [*entries(file).values()] == [encode(other)] * 2


def test_a_new_winner_goes_before_released_ones_and_leaves_them_in_the_file(released):
    before, key = entries(released), fused_key(jnp.exp)
    tuning_file.save(H100, key, WINNER)
    assert fused(jnp.exp).config == WINNER
    assert entries(released) == before | {key: FIELDS}
