"""How a Hopper kernel's tiles fill the SMs: its grid, and the tiles that it cuts along K."""

from typing import TYPE_CHECKING, NamedTuple

from jaxgemm.kernels import scheduling
from jaxgemm.kernels.arguments import Buffers, template
from jaxgemm.kernels.scheduling import Schedule
from jaxgemm.problem import Problem, ceil_div
from jaxgemm.runtime.launch import Integer
from jaxgemm.target import Target

if TYPE_CHECKING:
    from jaxgemm.kernels.sm90.config import Sm90Config


class Waves(NamedTuple):
    schedule: Schedule
    clusters: int
    cluster: int  # A cluster has this many blocks.
    segments: int = 1  # A tile that is cut has this many (kernel/segment_scheduler.cuh).


def of(config: "Sm90Config", problem: Problem, target: Target, buffers: Buffers) -> Waves:
    """Returns the waves of a problem, which must already be transposed if the kernel is."""
    schedule = scheduling.schedule(problem, buffers, target, config)
    tiles, size = schedule.tiles, config.cluster
    wave = target.clusters(size) * config.blocks_per_sm(target)
    most = min(config.most_segments(problem, target), _fewest_blocks(config, problem))
    if (segments := min(config.cluster_k, most)) > 1:
        return Waves(_cut(schedule, 0, segments), tiles, segments, segments)
    is_plain = not (buffers.tiles or config.mirrors(problem))
    rest = tiles % wave
    if config.splits_last_wave and is_plain and size <= most and 0 < rest * size <= wave:
        clusters = wave if tiles > wave else rest * size
        return Waves(_cut(schedule, tiles - rest, size), clusters, size, size)
    if not (config.persistent or config.dynamic):
        wave = max(wave, ceil_div(tiles, scheduling.TILES_PER_SHORT_LIVED_BLOCK))
    elif not (config.pingpong or problem.groups):
        # Launch only the blocks that as many waves need. Equal waves stay in step in L2.
        wave = ceil_div(tiles, ceil_div(tiles, wave))
    return Waves(schedule, min(tiles, wave), size)


def _fewest_blocks(config: "Sm90Config", problem: Problem) -> int:
    """Returns how many blocks of K every tile is sure to have. The last split has the fewest."""
    if problem.groups:
        return 1
    blocks, splits = problem.k_blocks(config.block_k(problem)), problem.out.stack[0]
    return blocks - (splits - 1) * ceil_div(blocks, splits)


def _cut(schedule: Schedule, whole: int, segments: int) -> Schedule:
    kind = template("SegmentScheduler", schedule.type, "A::kRows, B::kRows, Blocks", segments)
    members = {"tiles": schedule.argument, "whole": Integer(whole)}
    return Schedule(schedule.tiles, kind, members)
