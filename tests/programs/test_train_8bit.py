"""The example that trains on 8 bits."""

import jax
import numpy as np
import pytest

import jaxgemm
from examples import train_8bit
from tests.programs.marks import cpu_only
from tests.support import ROOT, spec

TINY = train_8bit.Size(width=128, heads=2, layers=1, sequences=8, length=16, learning_rate=3e-3)


def table_of(output):
    """Returns each precision's validation loss and share on 8 bits."""
    rows = (line.split() for line in output.splitlines())
    return {x[0]: (float(x[1]), float(x[4][:-1])) for x in rows if x[0] in train_8bit.PRECISIONS}


@cpu_only
@pytest.mark.slow
def test_all_precisions_learn_alike(monkeypatch, tmp_path, capsys):
    monkeypatch.setattr(train_8bit, "NARROW", TINY)
    plot = tmp_path / "losses.png"
    train_8bit.main(["--text", str(ROOT / "LICENSE"), "--steps", "30", "--plot", str(plot)])
    output = capsys.readouterr().out
    losses, shares = zip(*table_of(output).values(), strict=True)
    assert len(set(losses)) == 3 and losses == pytest.approx([losses[0]] * 3, rel=0.01)
    assert losses[0] < 0.6 * np.log(256)
    assert shares == (0, 98, 98)  # Attention keeps its precision, and the head adds nothing.
    assert "no GPU" in output and plot.read_bytes().startswith(b"\x89PNG")


@pytest.mark.gpu
@pytest.mark.slow
def test_8_bits_end_within_a_percent_of_bfloat16(tmp_path, capsys):
    train_8bit.main(["--plot", str(tmp_path / "losses.png")])
    (baseline, _), *others = table_of(capsys.readouterr().out).values()
    assert baseline < 2 and others
    assert all(loss < 1.01 * baseline and share > 80 for loss, share in others)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("card", "precision"), [("h100", "fp8"), ("h100", "int8"), ("a100", "int8")]
)
def test_the_default_rule_narrows_most_of_the_wide_model(card, precision):
    size = train_8bit.WIDE._replace(layers=2)
    weights = jax.eval_shape(lambda: train_8bit.initial_weights(size, np.random.default_rng(0)))
    text = spec(size.sequences, size.length + 1, dtype="int32")
    with jaxgemm.options(target=card):
        share = train_8bit.share_on_8_bits(size, precision, weights, text)
    assert share == pytest.approx(12 / 14)  # The rest is attention, and the projection after it.


def test_validation_shares_no_text_with_training():
    size = TINY._replace(sequences=2, length=4)
    batches, held_out = train_8bit.split(bytes(range(255)), size)
    assert (batches.shape, held_out.shape) == ((23, 2, 5), (2, 2, 5))
    assert sorted([*batches.flat, *held_out.flat]) == [*range(250)]
    assert (np.diff(batches) == 1).all()


def test_the_default_text_is_long_enough_for_the_wide_model():
    batches, held_out = train_8bit.split(train_8bit.standard_library(), train_8bit.WIDE)
    assert len(batches) > 500 and len(held_out) == train_8bit.HELD_OUT


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--text missing", "cannot read missing: No such file"),
        ("--text .", "cannot read .: Is a directory"),
        ("--text empty", "has 0 bytes, but needs at least"),
        ("--text short", "has 5 bytes, but needs at least"),
        ("--steps 0", "--steps must be at least 1"),
        ("--plot missing/losses.png", "in an existing folder"),
        ("--plot losses.txt", "must be a .png"),
    ],
)
def test_bad_arguments_are_refused(monkeypatch, tmp_path, capsys, arguments, message):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "empty").touch()
    (tmp_path / "short").write_text("short")
    with pytest.raises(SystemExit) as refusal:
        train_8bit.main(arguments.split())
    assert message in f"{refusal.value} {capsys.readouterr().err}"
