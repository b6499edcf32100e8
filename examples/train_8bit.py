"""Trains a small Llama on text in bfloat16, fp8 and int8, from one seed, and plots the losses.

The model is plain JAX and reads bytes. The runs differ only in the argument `quantize` of
`jaxgemm.accelerate`, and all are validated in bfloat16. Nothing is downloaded.
"""

import argparse
import functools
import statistics
import sysconfig
import time
from collections.abc import Sequence
from contextlib import nullcontext
from pathlib import Path
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from matplotlib.figure import Figure

import jaxgemm
from examples.fine_tune import normalised, with_positions

PRECISIONS: dict[str, Any] = {"bfloat16": None, "fp8": "fp8", "int8": "int8"}
VALIDATIONS = 20  # A curve has so many points.
HELD_OUT = 32  # Validation takes so many batches, or else a tenth of the text.

Curve = dict[int, float]  # It has the validation loss after so many steps.


class Size(NamedTuple):
    width: int
    heads: int
    layers: int
    sequences: int
    length: int
    learning_rate: float


WIDE = Size(width=1024, heads=8, layers=4, sequences=16, length=512, learning_rate=5e-4)
NARROW = Size(width=256, heads=4, layers=2, sequences=12, length=64, learning_rate=2e-3)


def initial_weights(size: Size, rng: np.random.Generator) -> Any:
    def small(*shape: int) -> np.ndarray:
        return 0.02 * rng.standard_normal(shape, np.float32)

    def layer() -> dict[str, np.ndarray]:
        matrices = {name: small(width, 3 * width) for name in ("qkv", "gate", "up")}
        matrices |= {"out": small(width, width), "down": small(3 * width, width)}
        return matrices | {"attention_gain": ones, "mlp_gain": ones}

    width, ones = size.width, np.ones(size.width, np.float32)
    layers = [layer() for _ in range(size.layers)]
    return {"bytes": small(256, width), "layers": layers, "gain": ones, "head": small(width, 256)}


def block(heads: int, x: jax.Array, layer: Any) -> jax.Array:
    projected = normalised(x, layer["attention_gain"]) @ layer["qkv"]
    q, k, v = jnp.split(projected.reshape(*x.shape[:2], 3 * heads, -1), 3, axis=2)
    way: Literal["cudnn", "xla"] = "cudnn" if jax.default_backend() == "gpu" else "xla"
    attended = jax.nn.dot_product_attention(
        with_positions(q), with_positions(k), v, is_causal=True, implementation=way
    )
    x += attended.reshape(x.shape) @ layer["out"]
    y = normalised(x, layer["mlp_gain"])
    return x + (jax.nn.silu(y @ layer["gate"]) * (y @ layer["up"])) @ layer["down"]


@jax.jit(static_argnums=0)
def loss(size: Size, weights: Any, text: jax.Array) -> jax.Array:
    weights = jax.tree.map(lambda w: w.astype(jnp.bfloat16), weights)
    x = weights["bytes"][text[:, :-1]]
    x = functools.reduce(functools.partial(block, size.heads), weights["layers"], x)
    logits = (normalised(x, weights["gain"]) @ weights["head"]).astype(jnp.float32)
    return optax.softmax_cross_entropy_with_integer_labels(logits, text[:, 1:]).mean()


def gradients_in(precision: str) -> Any:
    return jaxgemm.accelerate(jax.grad(loss, 1), quantize=PRECISIONS[precision])


def share_on_8_bits(size: Size, precision: str, weights: Any, text: Any) -> float:
    """Returns that share of the layers' arithmetic, attention's included, by `explain`."""
    records = jaxgemm.explain(gradients_in(precision), size, weights, text)
    narrowed = (x for x in records if x.signature.lstrip("(").startswith(("float8", "int8")))
    a_token = sum(w.size for w in weights["layers"][0].values() if w.ndim == 2)
    a_token += 2 * size.length * size.width
    total = 6 * a_token * size.layers * size.sequences * size.length
    return sum(x.flops or 0 for x in narrowed) / total


def train(
    size: Size, precision: str, weights: Any, batches: np.ndarray, held_out: np.ndarray
) -> tuple[Curve, float]:
    """Returns the validation losses, and the median seconds of a step."""
    steps = len(batches)
    rate = optax.warmup_cosine_decay_schedule(0, size.learning_rate, steps // 10, steps)
    optimizer = optax.chain(optax.clip_by_global_norm(1), optax.adamw(rate, b2=0.95))

    @jax.jit(donate_argnums=(0, 1))
    def step(weights: Any, moments: Any, text: jax.Array) -> tuple[Any, Any]:
        gradients = gradients_in(precision)(size, weights, text)
        updates, moments = optimizer.update(gradients, moments, weights)
        return optax.apply_updates(weights, updates), moments

    weights = jax.tree.map(jnp.array, weights)
    moments, curve, seconds = jax.jit(optimizer.init)(weights), {}, []
    for done, text in enumerate(batches, 1):
        start = time.perf_counter()
        weights, moments = jax.block_until_ready(step(weights, moments, text))
        seconds.append(time.perf_counter() - start)
        if done * VALIDATIONS % steps < VALIDATIONS:
            curve[done] = float(np.mean([loss(size, weights, x) for x in held_out]))
    return curve, statistics.median(seconds)


def standard_library() -> bytes:
    """Returns Python's own modules, with their documentation: about 10 MB."""
    root = Path(sysconfig.get_path("stdlib"))
    paths = sorted([*root.glob("*.py"), *root.glob("*/*.py")])
    skipped = "test", "encodings", "site-packages"
    return b"".join(x.read_bytes() for x in paths if x.parent.name not in skipped)


def split(text: bytes, size: Size) -> tuple[np.ndarray, np.ndarray]:
    """Cuts the text into sequences, and returns batches for training and others for validation."""
    batch = size.sequences * (size.length + 1)
    if (count := len(text) // batch) < 10:
        raise SystemExit(f"The text has {len(text):,} bytes, but needs at least {10 * batch:,}.")
    sequences = np.frombuffer(text, np.uint8, count * batch).reshape(-1, size.length + 1)
    shuffled = np.random.default_rng(0).permutation(sequences).astype(np.int32)
    batches, held_out = shuffled.reshape(count, size.sequences, -1), min(HELD_OUT, count // 10)
    return batches[held_out:], batches[:held_out]


def plot(curves: dict[str, Curve], title: str, path: Path) -> None:
    figure = Figure(figsize=(9, 3.6), layout="constrained")
    figure.suptitle(title)
    losses, gaps = figure.subplots(1, 2)
    for precision, curve in curves.items():
        losses.plot(*zip(*curve.items(), strict=True), label=precision)
        gaps.plot([*curve], [100 * (x / curves["bfloat16"][i] - 1) for i, x in curve.items()])
    losses.set(xlabel="Step", ylabel="Validation loss, nats a byte")
    gaps.set(xlabel="Step", ylabel="Above bfloat16's loss, %")
    losses.legend()
    figure.savefig(path, dpi=120)


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m examples.train_8bit", description=__doc__)
    add = parser.add_argument
    add("--text", type=Path, metavar="FILE", help="default: Python's standard library")
    add("--steps", type=int, default=1000, help="of each run (default: %(default)s)")
    add("--seed", type=int, default=0, help="of the weights and the order (default: %(default)s)")
    add("--plot", type=Path, default="training.png", metavar="FILE", help="default: %(default)s")
    args = parser.parse_args(argv)
    if args.steps < 1 or args.seed < 0:
        parser.error("--steps must be at least 1, and --seed at least 0")
    if args.plot.suffix not in (".png", ".svg", ".pdf") or not args.plot.parent.is_dir():
        parser.error(f"--plot must be a .png, .svg or .pdf in an existing folder, not {args.plot}")
    try:
        text = args.text.read_bytes() if args.text else standard_library()
    except OSError as error:
        parser.error(f"cannot read {error.filename}: {error.strerror}")

    device, precisions = jax.devices()[0], list(PRECISIONS)
    has_gpu = device.platform == "gpu"
    size, rng = WIDE if has_gpu else NARROW, np.random.default_rng(args.seed)
    batches, held_out = split(text, size)
    batches = batches[np.resize(rng.permutation(len(batches)), args.steps)]
    weights = initial_weights(size, rng)
    if not has_gpu:
        print("There is no GPU, so a narrow model runs, with an H100's arithmetic in plain JAX.")
    elif float(device.compute_capability.rstrip("af")) < 8.9:
        print("This GPU has no fp8, so that run is left out.")
        precisions.remove("fp8")

    millions = sum(w.size for w in jax.tree.leaves(weights)) / 1e6
    title = f"{millions:.1f}M parameters, {size.sequences * size.length} bytes a step"
    print(f"On {device.device_kind}: {title}, {args.steps} steps, {len(text):,} bytes of text")
    print("precision  validation loss  to bfloat16  ms/step  on 8 bits", flush=True)
    curves: dict[str, Curve] = {}
    # A forced family narrows products that are too small to gain by it.
    with nullcontext() if has_gpu else jaxgemm.options(target="h100", family="sm90"):
        for precision in precisions:
            share = share_on_8_bits(size, precision, weights, batches[0])
            curves[precision], seconds = train(size, precision, weights, batches, held_out)
            last, baseline = curves[precision][args.steps], curves["bfloat16"][args.steps]
            cells = f"{last:15.4f}  {last / baseline - 1:+11.2%}  {1e3 * seconds:7.1f}"
            print(f"{precision:9}  {cells}  {share:9.0%}", flush=True)
    plot(curves, title, args.plot)
    print(f"The curves are in {args.plot}.")


if __name__ == "__main__":
    main()
