"""A plain Triton matmul, for shapes that are multiples of its tile."""

import triton
import triton.language as tl


@triton.jit
def matmul(
    a: tl.tensor,
    b: tl.tensor,
    out: tl.tensor,
    m: tl.tensor,
    n: tl.tensor,
    k: tl.tensor,
    transpose_a: tl.constexpr,
    transpose_b: tl.constexpr,
    tile_m: tl.constexpr,
    tile_n: tl.constexpr,
    tile_k: tl.constexpr,
) -> None:
    # Bands of eight tile rows keep the operands of one wave in L2.
    tiles_m, tiles_n = m // tile_m, n // tile_n
    index = tl.program_id(0)
    row, column = tl.swizzle2d(index // tiles_n, index % tiles_n, tiles_m, tiles_n, 8)
    rows = (row * tile_m + tl.arange(0, tile_m))[:, None]
    columns = (column * tile_n + tl.arange(0, tile_n))[None, :]
    depths = tl.arange(0, tile_k)

    if transpose_a:
        a_tile, a_step = a + rows + depths[None, :] * m, tile_k * m
    else:
        a_tile, a_step = a + rows * k + depths[None, :], tile_k
    if transpose_b:
        b_tile, b_step = b + depths[:, None] + columns * k, tile_k
    else:
        b_tile, b_step = b + depths[:, None] * n + columns, tile_k * n

    total = tl.zeros((tile_m, tile_n), tl.float32)
    for _ in range(k // tile_k):
        total = tl.dot(tl.load(a_tile), tl.load(b_tile), total)
        a_tile += a_step
        b_tile += b_step
    tl.store(out + rows * n + columns, total.to(out.dtype.element_ty))
