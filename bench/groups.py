"""The rows that are measured, in their groups."""

import enum
import random
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from bench.gemm import LAYOUTS, Gemm, cube
from bench.ragged import RaggedGemm
from bench.symmetric import SymmetricGemm

SWEEP_SEED = 270103
SWEEP_COUNT = 100


class Against(enum.StrEnum):
    """What a row's baseline is."""

    USUAL = "usual"  # The fastest of `baselines.variants`, unless the group says otherwise.
    TORCH = "torch"  # `torch._grouped_mm`.
    BALANCED = "balanced"  # An einsum on groups of equal size.
    FORWARD = "forward"  # Our forward product, which does as much arithmetic as a gradient.
    TRITON_MMA = "triton-mma"  # The fastest of five Triton configs that keep to `mma.sync`.
    BLOCK_API = "block-api"  # A GEMM on the public CUDA interface.
    NOTHING = "nothing"


@dataclass(frozen=True)
class Row:
    gemm: Gemm
    family: str | None = None  # The family of kernels to force, if any.
    rotate_weights: bool = False  # Each call reads another copy of B, so that L2 never holds it.
    against: str = Against.USUAL

    def __str__(self) -> str:
        is_named = self.against in (Against.TORCH, Against.BALANCED, Against.FORWARD)
        words = str(self.gemm), self.family, f"vs {self.against}" if is_named else None
        return " ".join(filter(None, words))


@dataclass(frozen=True)
class Group:
    title: str
    rows: tuple[Row, ...]
    options: Mapping[str, Any] = field(default_factory=dict)  # These go to `jaxgemm.options`.
    against_default: bool = False  # The baseline is jaxgemm without the options, not jnp.matmul.
    mean_against: str = Against.USUAL  # Only the rows with this baseline count for the mean.
    is_sustained: bool = False  # Each row is also timed in long runs, at the power limit.
    shows_scratch: bool = False  # The size of each row's temporary buffers is listed.
    environment: Mapping[str, str] = field(default_factory=dict)  # A group with any runs alone.


def random_gemms(seed: int, count: int) -> list[Gemm]:
    """Each dimension is log-uniform from 16 to 16384. In half of the problems, all three are then
    rounded to multiples of 64. Layouts alternate. A larger count only adds to the list."""
    rng = random.Random(seed)

    def gemm(index: int) -> Gemm:
        step = 64 if index % 2 else 1
        m, n, k = (step * max(1, round(16 * 1024 ** rng.random() / step)) for _ in range(3))
        return Gemm(m, n, k, LAYOUTS[index // 2 % len(LAYOUTS)])

    return [gemm(index) for index in range(count)]


def _rows(gemms: Iterable[Gemm], **fields: Any) -> tuple[Row, ...]:
    return tuple(Row(gemm, **fields) for gemm in gemms)


def _float32(precision: str | None = None, layout: str = "NN") -> Gemm:
    return cube(4096, layout, "float32", precision=precision)


def _tiny(m: int, n: int, k: int, batch: int = 1) -> Gemm:
    return Gemm(m, n, k, dtype="float32", batch=batch, precision="highest")


def _eight_bit(storage: str, layout: str = "NT", precision: str | None = None) -> Gemm:
    dtype = "int32" if storage == "int8" else "bfloat16"
    return cube(8192, layout, dtype, storage=storage, precision=precision)


def _weights(storage: str, m: int, layout: str = "NN") -> Gemm:
    return Gemm(m, 14336, 4096, layout, storage=storage)


def _other_precisions() -> tuple[Row, ...]:
    half_sums = cube(4096, dtype="float16", precision="F16_F16_F16")
    by_default = (
        *map(_float32, ("TF32_TF32_F32_X3", "BF16_BF16_F32_X9")),
        cube(4096, dtype="float32", storage="f32 x bf16"),
        half_sums,
        *map(_eight_bit, ("e5m2", "e4m3 x e5m2", "int8 blocks")),
        _eight_bit("e4m3", precision="ANY_F8_ANY_F8_F32_FAST_ACCUM"),
    )
    on_sm80 = (
        *map(_float32, (None, "highest")),
        half_sums,
        *map(_eight_bit, ("e4m3", "int8")),
        *(cube(4096, storage=storage) for storage in ("int8 weights", "int4 weights")),
    )
    return _rows(by_default) + _rows(on_sm80, family="sm80")


def _ragged() -> tuple[Row, ...]:
    few, many, decode = (
        RaggedGemm(16384, 4096, 4096, experts=8),
        RaggedGemm(32768, 1408, 2048, experts=64),
        RaggedGemm(512, 1408, 2048, experts=64),
    )
    gradients = [replace(x, gradient=side) for x in (few, many) for side in ("lhs", "rhs")]
    others = (
        RaggedGemm(65536, 512, 512, experts=1024),
        replace(many, layer="bias+GELU"),
        replace(many, dtype="float32"),
        replace(many, dtype="float32", gradient="rhs"),
    )
    weights = (replace(decode, storage=f"{name} weights") for name in ("int8", "int4"))
    return (
        *_rows((few, many, decode)),
        *_rows((few, many, decode), against=Against.TORCH),
        *_rows(gradients, against=Against.FORWARD),
        *_rows(others, against=Against.NOTHING),
        *_rows(weights, against=Against.NOTHING, rotate_weights=True),
        *_rows((many, replace(many, gradient="rhs")), against=Against.NOTHING, family="sm80"),
    )


def _tokamax() -> tuple[Row, ...]:
    """`lax.ragged_dot` would need 64 GiB or more for all but the first."""
    forward = (
        RaggedGemm(8192, 14336, 4096, experts=8),
        RaggedGemm(131072, 1024, 7168, experts=256),
        RaggedGemm(131072, 7168, 1024, experts=256),
        RaggedGemm(131072, 768, 2048, experts=128),
    )
    gemms = (*forward, *(replace(x, gradient="rhs") for x in forward[1::2]))
    return _rows(gemms, against=Against.TORCH) + _rows(gemms, against=Against.BALANCED)


def groups(sweep_seed: int = SWEEP_SEED) -> dict[str, Group]:
    decode = [Gemm(m, n, k) for n, k in ((14336, 4096), (4096, 14336)) for m in (1, 16, 128)]
    deep = (Row(Gemm(256, 256, 65536, "TN")), Row(Gemm(768, 3072, 16384, "TN")))
    squares = [cube(size, layout) for size in (4096, 8192) for layout in LAYOUTS]
    sizes = (256, 512, 1024, 2048, 3072, 4096, 6144, 8192)
    return {
        "large": Group(
            "large and aligned",
            (
                *(Row(cube(4096, layout)) for layout in LAYOUTS),
                Row(cube(4096, dtype="float16")),
                Row(cube(8192)),
                Row(Gemm(8192, 14336, 4096)),
                Row(Gemm(8192, 4096, 14336)),
                Row(Gemm(16384, 3072, 768)),
                Row(Gemm(16384, 768, 3072)),
                Row(cube(5120)),
                Row(cube(5000)),
            ),
        ),
        "sustained": Group(
            "large products, in bursts and at the power limit",
            (
                Row(Gemm(8192, 2048, 8192, "NT")),
                Row(Gemm(2048, 8192, 8192, "TN")),
                Row(Gemm(8192, 8192, 2048)),
                Row(cube(4096)),
                Row(cube(8192)),
            ),
            is_sustained=True,
        ),
        "sm80": Group(
            'the Ampere kernels, with family="sm80"',
            _rows(squares),
            options={"family": "sm80"},
        ),
        # On Hopper, jnp.matmul uses wgmma, so it says little about how good an mma.sync kernel is.
        "triton-mma": Group(
            'family="sm80" against Triton on mma.sync',
            _rows(squares, family="sm80", against=Against.TRITON_MMA),
            mean_against=Against.TRITON_MMA,
            environment={"DISABLE_MMA_V3": "1"},
        ),
        "block-api": Group(
            'family="sm80" against a GEMM on the CUDA API',
            _rows([cube(4096)], family="sm80", against=Against.BLOCK_API),
            mean_against=Against.BLOCK_API,
        ),
        "small": Group("a wave of tiles or two", _rows(map(cube, (512, 1000, 1024, 2048)))),
        "decode": Group("a few rows against large weights", _rows(decode, rotate_weights=True)),
        "deep": Group("a long sum into a small result", deep),
        "odd": Group(
            "rows that are not 16-byte aligned",
            (
                Row(cube(4095)),
                Row(cube(2049)),
                Row(Gemm(8192, 50257, 768)),
                Row(Gemm(8192, 768, 50257)),
            ),
        ),
        "batch": Group(
            "many small products",
            (
                Row(cube(512, batch=64)),
                Row(cube(64, batch=8192)),
                Row(Gemm(1048576, 64, 64)),
                Row(Gemm(1024, 1024, 64, "NT", batch=128)),
                Row(Gemm(1024, 64, 1024, batch=128)),
            ),
        ),
        "waves": Group(
            "aligned, with a partial last wave of tiles",
            _rows((Gemm(4096, 11008, 4096), Gemm(3000, 7000, 3000), cube(1536))),
        ),
        "stores": Group(
            "a short K, so that moving the result sets the time",
            (
                Row(Gemm(3279, 6298, 29, "TT")),
                Row(Gemm(16107, 848, 21)),
                Row(Gemm(10924, 26, 45)),
                Row(Gemm(3132, 565, 145, "NT")),
                Row(Gemm(1792, 7104, 192, "NT")),
                Row(Gemm(197, 197, 64, "NT", batch=1536)),
                Row(Gemm(384, 384, 16, "NT", batch=1536)),
            ),
        ),
        "fused": Group(
            "a product and what follows it, in one kernel",
            (
                Row(Gemm(16384, 3072, 768, layer="bias+GELU")),
                Row(Gemm(16384, 3072, 768, layer="squared ReLU")),
                Row(Gemm(16384, 3072, 768, layer="bias+erf GELU")),
                Row(Gemm(16384, 3072, 768, layer="SwiGLU")),
                Row(Gemm(8192, 14336, 4096, layer="bias+GELU")),
                Row(Gemm(8192, 14336, 4096, layer="SwiGLU")),
                Row(Gemm(16384, 1152, 1152, layer="gated residual")),
                Row(Gemm(8192, 32768, 2048, layer="tanh soft cap")),
            ),
        ),
        "f32": Group(
            "float32 as TF32, in parts, and on the CUDA cores",
            (
                Row(_float32()),
                Row(_float32(layout="NT")),
                Row(_float32(layout="TN")),
                Row(_float32("highest")),
                Row(_float32("F32_F32_F32")),
                Row(_float32("BF16_BF16_F32_X3")),
                Row(_float32("BF16_BF16_F32_X6")),
            ),
        ),
        "complex": Group(
            "complex64, as one real product",
            (
                Row(cube(4096, dtype="complex64")),
                Row(cube(4096, "TN", "complex64")),
                Row(cube(4096, dtype="complex64", precision="highest")),
            ),
        ),
        "symmetric": Group(
            "a matrix times its own transpose",
            (
                Row(SymmetricGemm(4096, 4096, 8192, "NT")),
                Row(SymmetricGemm(2048, 2048, 8192, "NT", batch=8)),
                Row(SymmetricGemm(1024, 1024, 65536, "TN")),
                Row(SymmetricGemm(4096, 4096, 4096, "NT", "float32")),
                Row(SymmetricGemm(4096, 4096, 4096, "NT", "float32", precision="highest")),
            ),
        ),
        "tiny": Group(
            "very thin matrices, and very many tiny ones",
            (
                Row(_tiny(4194304, 3, 3)),
                Row(_tiny(3, 3, 4194304)),
                Row(_tiny(12, 12, 12, batch=131072)),
                Row(_tiny(20, 20, 20, batch=32768)),
                Row(_tiny(3, 3, 3, batch=1048576)),
                Row(_tiny(4, 4, 4, batch=1048576)),
                Row(cube(8, dtype="float64", batch=262144)),
            ),
        ),
        "quantized": Group(
            "fp8, int8, and narrow weights against bfloat16",
            (
                Row(_eight_bit("e4m3")),
                Row(_eight_bit("e4m3", "NN")),
                Row(_eight_bit("int8")),
                Row(_eight_bit("int8", "NN")),
                Row(_eight_bit("e4m3 blocks")),
                Row(_weights("int8 weights", 16), rotate_weights=True),
                Row(_weights("int8 weights", 4096)),
                Row(_weights("int4 weights", 16), rotate_weights=True),
                Row(_weights("int4 weights", 4096)),
                *(
                    Row(_weights(f"{name} weights", m, "NT"), rotate_weights=m == 16)
                    for name in ("uint4", "e4m3", "MXFP4", "NVFP4")
                    for m in (16, 4096)
                ),
            ),
        ),
        "ragged": Group(
            "uneven groups; lax.ragged_dot is without XLA's cuDNN path (see --peers cudnn)",
            _ragged(),
            mean_against=Against.TORCH,
            shows_scratch=True,
        ),
        "tokamax": Group(
            "ragged products at the shapes that tokamax is tuned for",
            _tokamax(),
            mean_against=Against.TORCH,
        ),
        "precision": Group("the other dtypes and precisions", _other_precisions()),
        "training": Group(
            "a fused layer and its gradients",
            _rows(
                Gemm(16384, 3072, 768, layer=layer, backward=True)
                for layer in ("bias+GELU", "SwiGLU")
            ),
        ),
        "sweep": Group("random shapes", _rows(random_gemms(sweep_seed, SWEEP_COUNT))),
        "sizes": Group(
            "squares, aligned and odd", _rows(cube(size - odd) for odd in (0, 1) for size in sizes)
        ),
        "peers": Group(
            "the products to compare with other libraries, with --peers",
            _rows(
                (
                    cube(4096),
                    *(_float32(layout=layout) for layout in ("NN", "NT")),
                    *map(_float32, ("F32_F32_F32", "highest")),
                )
            ),
        ),
        "invariant": Group(
            "batch_invariant=True against jaxgemm's default",
            _rows(
                [decode[1], *decode[3:], *(row.gemm for row in deep), cube(4096)],
                rotate_weights=True,
            ),
            options={"batch_invariant": True},
            against_default=True,
        ),
    }
