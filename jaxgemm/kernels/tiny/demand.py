"""What the tiny kernel asks of the GPU. Its tile differs for each problem."""

import math
from typing import TYPE_CHECKING, Any

import numpy as np

from jaxgemm.kernels import fusion, passes, plan
from jaxgemm.kernels.arguments import WARP_SIZE
from jaxgemm.kernels.cost.demand import COMBINE_PASSES, Demand
from jaxgemm.kernels.tiny import box_product, boxes
from jaxgemm.kernels.tiny.boxes import Box, Point, Strided
from jaxgemm.problem import Problem, ceil_div, round_up
from jaxgemm.target import CACHE_LINE_BYTES, CHUNK_BYTES, SECTOR_BYTES, Target

if TYPE_CHECKING:
    from jaxgemm.kernels.tiny.config import TinyConfig

_STARTING_PASSES = 0.5  # Fetching its unrolled code takes this share of a short pass.
_ELEMENTS_IN_FLIGHT = 8  # A thread loads this many at once in an unaligned copy.


def least(problem: Problem, target: Target) -> Demand:
    """Returns only the problem's own products and bytes, in one step of one block on each SM."""
    sms = min(target.sm_count, ceil_div(problem.read_bytes, target.shared_bytes))
    products = problem.flops / 2 / target.sm_count
    return Demand(sms, sms, 1, 1, 1, instructions=products, lines=1, **_traffic(problem))


def of(config: "TinyConfig", problem: Problem, target: Target) -> Demand:
    product, is_split = config.product(problem), config.splits > 1
    a, b, sums = boxes.arrays(problem)
    of_a, of_b = _loads(a, product.a, product.tile), _loads(b, product.b, product.tile)
    lines, requests, chunks, elements = of_a + problem.products * of_b
    *reading, writing = product.wavefronts()
    results = sums.nbytes(product.tile) / sums.dtype.itemsize
    size = sums.dtype.itemsize if is_split else sum(x.dtype.itemsize for x in problem.sinks)
    threads, partial_bytes = product.warps * WARP_SIZE, plan.partial_bytes(problem)
    closing = threads * box_product.ISSUED_A_CYCLE * (writing + product.shuffle_cycles)
    partial_chunks = partial_bytes // problem.products // CHUNK_BYTES
    return Demand(
        tiles=boxes.tiles(problem, product.tile) * config.splits,
        sms=target.sm_count,
        resident=config.resident_blocks(problem, target),
        warps=product.warps,
        steps=ceil_div(box_product.steps(problem, product.tile), config.splits),
        instructions=threads * product.thread_instructions,
        shared_lines=product.warps * sum(reading),
        lines=lines,
        requests=requests,
        copies=chunks + elements,
        trips=elements / (_ELEMENTS_IN_FLIGHT * config.threads),
        started_threads=threads / 2,  # It has no pipeline to set up.
        elements=results,
        out_lines=results * size / CACHE_LINE_BYTES,
        store_requests=results * size / CACHE_LINE_BYTES,
        narrow_stores=results * (not product.sums.is_in_chunks(sums)),
        end_instructions=closing + fusion.counts(problem).instructions * results * (not is_split),
        passes=_STARTING_PASSES + is_split + COMBINE_PASSES * len(problem.reductions),
        partial_bytes=is_split * config.splits * partial_bytes,
        partial_loads=config.splits
        // passes.reducing_lanes(problem, config.splits, partial_chunks),
        **_traffic(problem),
    )


def _loads(array: Strided, box: Box, tile: Point) -> np.ndarray:
    """Returns a box's lines, its requests, and the chunks and the single elements that it takes."""
    size, nbytes = box.dtype.itemsize, array.nbytes(tile)
    runs = nbytes / (box.run_length * size)
    lines = runs * round_up(box.run_length * size, SECTOR_BYTES) / CACHE_LINE_BYTES
    straddles = runs * (1 - math.gcd(box.alignment(array), CACHE_LINE_BYTES) / CACHE_LINE_BYTES)
    copies = (nbytes / CHUNK_BYTES, 0) if box.is_in_chunks(array) else (0, nbytes / size)
    return np.array([lines, lines + straddles, *copies])


def _traffic(problem: Problem) -> dict[str, Any]:
    read, written = problem.read_bytes, problem.written_bytes
    return {"read_bytes": read, "written_bytes": written, "held_bytes": read + written}
