"""The sm90 kernel's launch: its C++ type, and the tensor maps that move its data."""

import math
from dataclasses import replace
from typing import TYPE_CHECKING, NamedTuple

from jaxgemm.kernels import arguments, fusion, quantizing, reductions, scheduling, triangle
from jaxgemm.kernels.arguments import WARP_SIZE, Buffers, cuda_bool, cuda_type, template
from jaxgemm.kernels.config import SHORTEST_ROW_BYTES
from jaxgemm.kernels.sm90 import hints, runs, waves
from jaxgemm.problem import Input, Matrix, Problem, Quantization, Reduction
from jaxgemm.runtime.launch import Argument, Integer, Launch, TensorMap
from jaxgemm.target import CACHE_LINE_BYTES, CHUNK_BYTES, Target

if TYPE_CHECKING:
    from jaxgemm.kernels.sm90.config import Sm90Config
    from jaxgemm.kernels.sm90.shared_memory import Memory

WARPS_PER_GROUP = 4
WGMMA_ROWS = 64
WARPGROUP_SIZE = WARPS_PER_GROUP * WARP_SIZE
_THREADS = 3 * WARPGROUP_SIZE  # A block has a producer and two consumers.
_SUM_BARRIER_BYTES = 8

# One TMA instruction moves this: the length of a stored row, and how many.
TmaBox = tuple[int, int]


class Sink(NamedTuple):
    type: str
    argument: Argument
    box: TmaBox | None = None  # A TMA store has one.


class Epilogue(NamedTuple):
    type: str
    argument: Argument
    definitions: str  # These define the type `Fused`.
    sinks: dict[str, Sink]  # A key is the name that the generated source gives the sink's type.


def build(config: "Sm90Config", problem: Problem, target: Target, buffers: Buffers) -> Launch:
    if config.transposed:
        problem, buffers = problem.transposed(), buffers.transposed()
    grid, memory = waves.of(config, problem, target, buffers), config.memory(problem, target)
    dealer = scheduling.dealer(buffers, f"Cluster<{grid.cluster}, 1>", memory.stages)
    policies, block_k = hints.of_operands(config, problem, target), config.block_k(problem)
    a_box, b_box = _operand_boxes(config, problem)
    producer = {
        "operands": arguments.operands(problem, buffers, block_k),
        **_operand_views(problem, buffers, (a_box, b_box), policies, block_k),
    }
    epilogue = _epilogue(config, problem, buffers, memory, target)
    boxes = {"Producer::CopyA": a_box, "Producer::CopyB": b_box}
    boxes |= {f"{name}::Store": sink.box for name, sink in epilogue.sinks.items() if sink.box}
    manner = "pingpong" if config.pingpong else "cooperative"
    manner += "_symmetric" * config.mirrors(problem)
    return Launch(
        entry=f"jaxgemm_sm90_{config.tile_m}x{config.tile_n}_{manner}",
        arch=f"{target.arch}a",
        header="kernel/sm90_gemm.cuh",
        definitions=_definitions(config, problem, grid, dealer, memory, epilogue),
        arguments={
            "scheduler": grid.schedule.argument,
            "dealer": dealer.argument,
            "producer": [producer] if any(problem.gathers) else producer,  # That is its base.
            "epilogue": epilogue.argument,
        },
        blocks=grid.clusters * grid.cluster,
        threads=_THREADS,
        shared_bytes=memory.nbytes + _SUM_BARRIER_BYTES * (grid.segments > 1),
        cluster=grid.cluster,
        blocks_per_sm=config.blocks_per_sm(target),
        checks={
            f"{user}::kBox{axis}": extent
            for user, box in boxes.items()
            for axis, extent in zip(("Inner", "Outer"), box, strict=True)
        },
        clear=dealer.clear,
    )


def _epilogue(
    config: "Sm90Config", problem: Problem, buffers: Buffers, memory: "Memory", target: Target
) -> Epilogue:
    """Returns the epilogue. One that mirrors also has the sinks of the transposed problem."""

    def named(problem: Problem, name: str) -> dict[str, Sink]:
        found = _sinks(config, problem, buffers, memory, target)
        return {f"{name}{number}": sink for number, sink in enumerate(found)}

    def one(problem: Problem, sinks: dict[str, Sink], fused_type: str | None = None) -> Epilogue:
        staged = {i: _subtile(problem, problem.inputs[i]) for i in config.staged_inputs(problem)}
        fused = fusion.fused(problem, buffers, staged)
        argument = {"fusion": fused.argument, "sinks": [x.argument for x in sinks.values()]}
        team = config.team(problem)
        parts = quantizing.epilogue(problem, team, (fused_type or fused.type, *sinks), argument)
        return Epilogue(*parts, quantizing.include(problem) + fused.definitions, sinks)

    own = named(problem, "Sink")
    if not config.mirrors(problem):
        return one(problem, own, "Fused")
    image = triangle.image(problem).transposed()
    others = named(image, "MirrorSink")
    if config.mirrors_results(problem):
        inner = one(problem, _storing_twice(own, others), "Fused")
        kind = template("OnLowerCells", inner.type)
        return Epilogue(kind, {"inner": inner.argument}, inner.definitions, own | others)
    direct, mirror = one(problem, own, "Fused"), one(image, others)
    kind = template("Mirrored", direct.type, mirror.type)
    argument = {"direct": direct.argument, "mirror": mirror.argument}
    return Epilogue(kind, argument, direct.definitions, own | others)


def _storing_twice(direct: dict[str, Sink], mirror: dict[str, Sink]) -> dict[str, Sink]:
    """Joins each result's sink with that of its mirror image."""
    joined = {}
    for x, y in zip(direct, mirror, strict=True):
        kind = template("StoringTwice", x, y)
        joined[kind] = Sink(kind, {"direct": direct[x].argument, "mirror": mirror[y].argument})
    return joined


def _sinks(
    config: "Sm90Config", problem: Problem, buffers: Buffers, memory: "Memory", target: Target
) -> list[Sink]:
    """Returns the sink for each result."""
    grain = _grain(problem, config.columns(problem))
    width, order = fusion.subtile_width(problem), cuda_bool(problem.out.column_major)
    shape = template("SubtileShape", width, _writing_warps(problem), order)

    def store(result: Matrix, buffer: int) -> Sink:
        tensor = arguments.tensor(result, buffer, const=False)
        if memory.holds_strips:
            return Sink(runs.sink(problem, config.columns(problem)), {"tensor": tensor})
        if not problem.has_aligned_results:  # Results share buffers, so all have one kind of store.
            kind = fusion.clipped_store(
                _subtile(problem, result), result, config.is_short_of_registers
            )
            return Sink(f"Storing<{kind}>", {"store": {"tensor": tensor}})
        length = min(CACHE_LINE_BYTES // result.dtype.itemsize, WGMMA_ROWS)
        box = (length, grain) if result.column_major else (grain, WGMMA_ROWS)
        policy = hints.of_result(config, problem, target, result, box[0] * result.dtype.itemsize)
        view = _view(result, buffer, box, policy)
        kind = f"TmaStore<{_subtile(problem, result, grain)}, {memory.staging_buffers}>"
        return Sink(f"Storing<{kind}>", {"store": {"tensor": tensor, "view": view}}, box)

    def reducing(reduction: Reduction, words: tuple[int, ...]) -> Sink:
        span = config.reduction_span(config.oriented(problem), config.oriented(reduction))
        kind, argument = reductions.partials(problem, reduction, span, words)
        return Sink(f"Reduction<{shape}, {kind}>", argument)

    def sink(number: int, x: Matrix | Reduction | Quantization, own: tuple[int, ...]) -> Sink:
        if isinstance(x, Quantization):
            team = config.team(problem)
            return Sink(*quantizing.sink(problem, number, own, team, shape, has_stmatrix=True))
        return store(x, *own) if isinstance(x, Matrix) else reducing(x, own)

    return [sink(i, *x) for i, x in enumerate(arguments.sinks(problem, buffers))]


def _definitions(
    config: "Sm90Config",
    problem: Problem,
    grid: waves.Waves,
    dealer: scheduling.Dealer,
    memory: "Memory",
    epilogue: Epilogue,
) -> str:
    others = max(fusion.registers(problem), config.mainloop_registers(problem))
    registers, chunks = config.register_budget(others)
    (a_panel, _), (b_panel, _) = _operand_boxes(config, problem)
    tile = config.tile_m, config.columns(problem), config.block_k(problem)
    consumer = f"{config.consumer(problem)}<A, B, Blocks, {config.warpgroups}>"
    producer = "GatherProducer" if any(problem.gathers) else "TmaProducer"
    aliases = "".join(f"using {name} = {sink.type};\n" for name, sink in epilogue.sinks.items())
    return f"""\
{epilogue.definitions}\
{arguments.operand_tiles(problem, tile, (a_panel, b_panel))}\
using Blocks = Cluster<{config.cluster_m}, {config.cluster_n}>;
using Producer = {producer}<A, B, Blocks, {memory.stages}, {chunks}>;
{aliases}\
using Kernel = Sm90Gemm<
    {grid.schedule.type}, {dealer.type},
    Producer, {consumer},
    {epilogue.type}, {registers}, {grid.segments}>;
"""


def _operand_boxes(config: "Sm90Config", problem: Problem) -> tuple[TmaBox, TmaBox]:
    """Returns a's and b's boxes: one panel wide, with this block's share of a cluster's rows."""
    a, block_k = problem.a, config.block_k(problem)
    a_length, a_rows = (config.tile_m, block_k) if a.column_major else (block_k, config.tile_m)
    a_panel = math.gcd(a.stored(a_length), CACHE_LINE_BYTES // a.dtype.itemsize)
    b_rows = block_k if problem.b.column_major else config.columns(problem)
    return (
        (a_panel, a_rows // config.cluster_n),
        (config.b_panel(problem), b_rows // config.cluster_m),
    )


def _operand_views(
    problem: Problem,
    buffers: Buffers,
    boxes: tuple[TmaBox, TmaBox],
    policies: hints.Policies,
    block_k: int,
) -> dict[str, Argument]:
    """Returns the producer's `TmaView`s."""
    a, b = problem.a, problem.b
    if problem.cuts_blocks_of_k:
        a, b = _sliding(a, block_k), _sliding(b, block_k)
    a_gather, b_gather = problem.gathers
    return {
        "a_view": {} if a_gather else _operand_view(a, buffers.a, boxes[0], policies.a),
        "b_views": [_operand_view(b, x, boxes[1], policies.b) for x in buffers.b if not b_gather],
    }


def can_stage(problem: Problem, columns: int) -> bool:
    """Says whether a tile of this width is cut into subtiles whose rows can be swizzled."""
    grain = _grain(problem, columns)
    return all(grain * x.dtype.itemsize >= SHORTEST_ROW_BYTES for x in problem.results)


def _subtile(problem: Problem, array: Matrix | Input, grain: int | None = None) -> str:
    """Returns the C++ type of an array's subtiles."""
    out, warps = problem.out, _writing_warps(problem)
    width, has_stmatrix, order = fusion.subtile_width(problem), "true", cuda_bool(out.column_major)
    return template("Subtile", cuda_type(array), width, has_stmatrix, warps, order, grain)


def _writing_warps(problem: Problem) -> int:
    """Returns how many warps share a subtile. Both orders of a mirrored result have as many."""
    has_columns = problem.out.column_major or problem.symmetric
    return WARPS_PER_GROUP if problem.has_aligned_results or has_columns else 1


def _grain(problem: Problem, columns: int) -> int:
    """Returns what the width of every subtile is a multiple of, in a tile of this many columns."""
    return math.gcd(fusion.subtile_width(problem), columns)


def _sliding(operand: Matrix, block_k: int) -> Matrix:
    """Returns a view in which slab i is the block of K that starts at i: see tile/copy/tma.cuh."""
    stack, strides = (operand.columns, 1, 1), (operand.stride, 0, 0)
    return replace(operand, columns=block_k, stack=stack, stack_strides=strides)


def _operand_view(operand: Matrix, buffer: int, box: TmaBox, policy: int) -> Argument:
    """Returns a view in which stored rows past K arrive as zeros, and those past M or N do not."""
    rounds = operand.bits == 32
    view = _view(operand, buffer, box, policy, rounds)
    if not operand.column_major:
        inner, outer = box
        view["edge_map"] = _map(operand, buffer, (inner, operand.outer % outer or outer), rounds)
    return view


def _view(
    matrix: Matrix, buffer: int, box: TmaBox, policy: int, rounds: bool = False
) -> dict[str, Argument]:
    return {
        "map": _map(matrix, buffer, box, rounds),
        "policy": Integer(policy, "unsigned long long"),
    }


def _map(matrix: Matrix, buffer: int, box: TmaBox, rounds: bool) -> TensorMap:
    size = matrix.dtype.itemsize
    # The driver forbids stride 0. Such an axis has the extent 1, so any other stride will do.
    strides = [
        matrix.stored(x) * size or CHUNK_BYTES for x in (matrix.stride, *matrix.stack_strides)
    ]
    # TMA takes several times as long over a stored row that it must fill up with zeros.
    length = matrix.stride if matrix.padded else matrix.inner
    extents = (matrix.stored(length), matrix.outer, *matrix.stack)
    return TensorMap(buffer, size, extents, tuple(strides), (*box, 1, 1, 1), rounds)
