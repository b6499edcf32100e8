"""How a block on Hopper divides its shared memory."""

from typing import TYPE_CHECKING, NamedTuple

from jaxgemm.kernels.config import PANEL
from jaxgemm.kernels.sm90 import runs
from jaxgemm.kernels.sm90.launch import WARPGROUP_SIZE
from jaxgemm.problem import Problem, round_up
from jaxgemm.target import KIB, Target

if TYPE_CHECKING:
    from jaxgemm.kernels.sm90.config import Sm90Config

_BUFFER_BYTES = 16 * KIB  # This is one staging buffer for each of the eight consumer warps.
_BARRIER_BYTES_PER_STAGE = 16
_QUEUE_BYTES = 256  # Claimed tiles queue here. Stages and buffers always leave this much over.
FEWEST_STAGES, _MAX_STAGES = 3, 12
# More of these in flight slow a stream from memory down.
_LARGE_STAGE_BYTES, _MAX_LARGE_STAGES = 32 * KIB, 5
_MMA_STAGES = 4
_MAX_BUFFERS = 4
_WELL_REUSED = 4096  # From this M and N, each operand is read many times.


class Memory(NamedTuple):
    stages: int
    staging_buffers: int
    nbytes: int
    fits_strips: bool
    holds_strips: bool  # Whether the buffers hold whole strips of the result (runs.py).


def divide(config: "Sm90Config", problem: Problem, target: Target) -> Memory:
    """Divides shared memory into stages, buffers for staged inputs and for results, and the
    tiles of those that are quantized."""
    held = len(config.staged_inputs(problem)) * _BUFFER_BYTES + config.team(problem).nbytes(problem)
    room = target.shared_bytes_each(config.blocks_per_sm(target)) - held
    stage_bytes = _stage_bytes(config, problem) + _BARRIER_BYTES_PER_STAGE
    is_large = stage_bytes >= _LARGE_STAGE_BYTES or config.tile_k > PANEL
    most = _MMA_STAGES if config.uses_mma else _MAX_LARGE_STAGES if is_large else _MAX_STAGES
    buffer_bytes = _BUFFER_BYTES if problem.results else 0
    stages = min((room - 2 * buffer_bytes) // stage_bytes, most)
    if _stages_whole_tiles(config, problem):
        stages = 3
    elif stages < 4:  # Then a stage is worth more than a second buffer.
        stages = (room - buffer_bytes) // stage_bytes
    wanted = (_MAX_BUFFERS if problem.has_aligned_results else 1) * any(problem.results)
    buffers = min((room - stages * stage_bytes) // _BUFFER_BYTES, wanted)
    columns = config.columns(problem)
    beside_strips = (room - runs.buffers(columns) * _BUFFER_BYTES) // stage_bytes
    has_room = beside_strips >= FEWEST_STAGES and config.spare_registers >= runs.REGISTERS
    if holds_strips := has_room and runs.suits(problem, columns):
        stages, buffers = min(beside_strips, most), runs.buffers(columns)
    nbytes = stages * stage_bytes + held + buffers * _BUFFER_BYTES
    return Memory(stages, buffers, nbytes + config.dynamic * _QUEUE_BYTES, has_room, holds_strips)


def _stages_whole_tiles(config: "Sm90Config", problem: Problem) -> bool:
    """Says whether to give a stage for buffers, so that no consumer waits for its stores to
    drain. Three stages suffice where nearly all loads hit L2."""
    is_largest = (config.tile_m, config.tile_n, config.pingpong) == (128, 256, False)
    is_plain = not (problem.fusion or problem.groups) and problem.a.bits == problem.b.bits == 16
    return is_largest and is_plain and min(problem.m, problem.n) >= _WELL_REUSED


def most_segments(config: "Sm90Config", problem: Problem, target: Target) -> int:
    """Returns how many segments a tile can have, if all but one must fit into the stages."""
    segment_bytes = config.accumulators * WARPGROUP_SIZE * problem.sum_dtype.itemsize
    return (
        1 + divide(config, problem, target).stages * _stage_bytes(config, problem) // segment_bytes
    )


def _stage_bytes(config: "Sm90Config", problem: Problem) -> int:
    b_rows = round_up(config.tile_n, config.b_panel(problem) if problem.b.column_major else 1)
    return (config.tile_m * problem.a.bits + b_rows * problem.b.bits) * config.block_k(problem) // 8
