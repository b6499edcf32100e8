"""The file that keeps autotune's winners."""

import json
from dataclasses import asdict, replace

import pytest

import jaxgemm as jg
from jaxgemm import target as targets
from jaxgemm.select import tuned
from jaxgemm.select.choose import choose, favourite
from jaxgemm.select.table import CONFIGS
from tests.support import ROOT, output_of, problem, run_python, spec, start_python

H100 = targets.named("h100")
PROBLEM = problem(256, 512, 1024)
KEY = tuned.key(PROBLEM, "sm90", False)
WINNER = replace(CONFIGS["sm90"][0], splits=3, fixed_shape=True)
FIELDS = {key: value for key, value in asdict(WINNER).items() if key != "fixed_shape"}
RELEASED = ROOT / "tests" / "data" / "tuning_v1.json"


@pytest.fixture
def file(tmp_path, monkeypatch):
    monkeypatch.setenv("JAXGEMM_CACHE_DIR", str(tmp_path))
    (tmp_path / "tuning").mkdir()
    return tuned.path(H100)


def text(**changes):
    content = {"format": "jaxgemm-tuning", "version": 1, "gpu": "h100"}
    return json.dumps(content | {"winners": {KEY: FIELDS}} | changes, indent=1)


def with_fields(**fields):
    return text(winners={KEY: FIELDS | fields})


def test_a_winner_reaches_lowering_in_this_process_and_the_next(file):
    tuned.save(H100, KEY, WINNER)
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
    tuned.save(H100, KEY, WINNER)
    for other in [
        (problem(256, 512, 1024, "NT"), H100, "sm90", False),
        (PROBLEM, targets.named("h200"), "sm90", False),
        (PROBLEM, H100, "sm80", False),
        (PROBLEM, H100, "sm90", True),
    ]:
        assert choose(*other) == favourite(*other) != WINNER


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_file_saved_by_an_editor_is_read(file, encoding):
    file.write_bytes(text().replace("\n", "\r\n").encode(encoding))
    assert choose(PROBLEM, H100, "sm90", False) == WINNER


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
        (text(winners={"sm70; x": {}}), "not one that this jaxgemm has"),
        (text(winners={KEY: 3}), "not one that this jaxgemm has"),
        (with_fields(tile_n="16>; evil"), "not one that this jaxgemm has"),
        (with_fields(splits=0), "not one that this jaxgemm has"),
        (with_fields(splits=2.5), "not one that this jaxgemm has"),
        (with_fields(novelty=1), "not one that this jaxgemm has"),
    ],
)
def test_a_bad_file_is_ignored_and_kept(file, content, cause):
    file.write_text(content)
    with pytest.warns(UserWarning, match=f"ignores.*{cause}"):
        assert choose(PROBLEM, H100, "sm90", False) == favourite(PROBLEM, H100, "sm90", False)
    with pytest.warns(UserWarning, match=f"leaves.*{cause}"):
        tuned.save(H100, KEY, WINNER)
    assert file.read_text() == content
    assert choose(PROBLEM, H100, "sm90", False) == WINNER


def test_a_folder_that_cannot_be_made_costs_only_the_saving(tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    monkeypatch.setenv("JAXGEMM_CACHE_DIR", str(tmp_path / "file"))
    with pytest.warns(UserWarning, match="JAXGEMM_CACHE_DIR"):
        tuned.save(H100, KEY, WINNER)
    assert choose(PROBLEM, H100, "sm90", False) == WINNER


def test_concurrent_writers_lose_nothing(file):
    script = """
        import os, threading
        from jaxgemm import target
        from jaxgemm.select import table, tuned

        def write(thread):
            for i in range(15):
                key = f"sm90; {os.getpid()} {thread} {i}"
                tuned.save(target.named("h100"), key, table.CONFIGS["sm90"][i])

        for thread in range(2):
            threading.Thread(target=write, args=(thread,)).start()
    """
    for process in [start_python(script, JAX_PLATFORMS="cpu") for _ in range(3)]:
        output_of(process)
    assert len(tuned.winners(H100)) == 3 * 2 * 15


def test_a_released_file_opens_whole(file):
    """It has an entry for every config of its release, so none may be dropped or renamed."""
    file.write_bytes(RELEASED.read_bytes())
    stored = json.loads(RELEASED.read_bytes())["winners"]
    assert len(tuned.winners(H100)) == len(stored)
    for m, (key, fields) in enumerate(stored.items(), start=2):
        chosen = choose(problem(m, 512, 1024), H100, key[:4], False)
        assert fields.items() <= asdict(chosen).items()
