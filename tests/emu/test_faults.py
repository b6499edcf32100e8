"""The emulator names each fault that it promises to. Every faulty kernel has a sound version."""

from typing import NamedTuple

import numpy as np
import pytest

from jaxgemm.runtime.launch import Integer, Launch, Pointer, TensorMap
from tests.emu import driver
from tests.emu.driver import KernelFault, Schedule, Timing

SEEDS = range(6)
SHARED_BYTES = 4096
BOX_BYTES = 1024  # Each buffer is one box: eight rows of 128 bytes.
CLUSTER = 2
THREADS = 384


class Fault(NamedTuple):
    """A kernel that goes wrong only if `bad`. `tile` and `barrier` are in shared memory."""

    message: str
    body: str


# fmt: off
FAULTS = {
    "read past the end": Fault(
        "out-of-bounds global read: 16 bytes at offset 1024 of buffer 0",
        "load_global(chunk, in + 1008 + 16 * bad);"),
    "write before the start": Fault(
        "out-of-bounds global write: 4 bytes at offset -4 of buffer 1",
        "store_global(out - 4 * bad, 0u);"),
    "write to an operand": Fault(
        "write to operand buffer 0",
        "store_global(bad ? const_cast<char*>(in) : out, 0u);"),
    "copy past the end": Fault(
        "out-of-bounds global read: 2 bytes .*cp.async",
        "if (first) cp_async(tile, in + 1024, 2 * bad);"),
    "misaligned global": Fault(
        "misaligned global read",
        "load_global(chunk, in + 8 * bad);"),
    "shared past the end": Fault(
        "out-of-bounds shared access",
        "store_shared(tile + 4080 + 16 * bad, chunk);"),
    "misaligned shared": Fault(
        "misaligned shared access",
        "store_shared(tile + 4 * bad, 0u, 0u);"),
    "half a chunk written": Fault(
        "read of unwritten shared memory at offset 0",
        "store_shared(tile, 0u, 0u); if (!bad) store_shared(tile + 8, 0u, 0u);"
        "load_shared(chunk, tile);"),
    "no block barrier": Fault(
        "read of unwritten shared memory",
        "if (first) store_shared(tile, chunk); sync_warp(); if (!bad) sync_block();"
        "load_shared(chunk, tile);"),
    "no warp barrier": Fault(
        "read of unwritten shared memory",
        "if (first) store_shared(tile, chunk); if (!bad) sync_warp();"
        "if (thread == 1) load_shared(chunk, tile);"),
    "short copy wait": Fault(
        "race: read of shared offset 0 while a copy to it is in flight",
        "if (!first) return; cp_async(tile, in, 16); cp_async_commit();"
        "bad ? cp_async_wait<1>() : cp_async_wait<0>(); load_shared(chunk, tile);"),
    "overlapping narrow copies": Fault(
        "race: write to shared offset 4 while a copy to it is in flight",
        "if (!first) return; cp_async_unit<8>(true, tile, in, false);"
        "cp_async_unit<4>(true, tile + (bad ? 4 : 8), in, false);"
        "cp_async_commit(); cp_async_wait<0>();"),
    "divergent warp": Fault(
        "divergent warp",
        "if (bad && first) sync_warp(); else sync_block();"),
    "named barrier short of a warp": Fault(
        r"deadlock:\s+block 0: 96 of threads 0 to 95 wait in bar.sync",
        "if (thread < 96) barrier_sync(1, 128);"
        "else if (!bad && thread < 128) barrier_arrive(1, 128);"),
    "two arrivals in a phase": Fault(
        "a warp arrives twice in one phase of barrier 1",
        "if (bad) barrier_arrive(1, 384); barrier_sync(1, 384);"),
    "registers that nobody gave up": Fault(
        "deadlock:.*setmaxnreg",
        "if (thread >= 128) grow_registers<232>(); else if (bad) shrink_registers<48>();"
        "else shrink_registers<40>();"),
    "too many bytes expected": Fault(
        "deadlock:.*mbarrier.try_wait",
        "set_up(); if (first) fetch(1024 + 16 * bad); mbarrier_wait(barrier, 0);"),
    "read before a box lands": Fault(
        "race: read of shared offset 0 while a copy to it is in flight",
        "set_up(); if (!first) return; fetch(1024); mbarrier_wait(barrier, bad);"
        "load_shared(chunk, tile);"),
    "exit before a box lands": Fault(
        "block exits while a TMA load to it is in flight",
        "set_up(); if (first) fetch(1024); if (!bad) mbarrier_wait(barrier, 0);"),
    "write over an mbarrier": Fault(
        "write over the mbarrier",
        "set_up(); store_shared(barrier + (bad ? 4 : 8), 0u);"),
    "signal before the peer is set up": Fault(
        "uninitialised mbarrier",
        "if (first) { mbarrier_init(barrier, 1); mbarrier_fence_init(); }"
        "if (!bad) sync_cluster(); if (first) mbarrier_arrive_at(barrier, other); sync_cluster();"),
    "mbarrier not published": Fault(
        "missing mbarrier_fence_init",
        "if (first) mbarrier_init(barrier, 1); if (!bad) mbarrier_fence_init(); sync_cluster();"
        "if (first) mbarrier_arrive_at(barrier, other); sync_cluster();"),
    "signal after the peer has left": Fault(
        r"signal to block \d, which has exited",
        "set_up(); if (first) mbarrier_arrive_at(barrier, other);"
        "if (!bad) mbarrier_wait(barrier, 0);"),
    "misaligned box": Fault(
        "misaligned box",
        "fill(); if (first) tma_store(out_map, {4 * bad}, tile); drain();"),
    "blank map": Fault(
        "the tensor map is blank",
        "fill(); if (first) tma_store(bad ? odd_map : out_map, {}, tile); drain();"),
    "no proxy fence": Fault(
        "missing fence_proxy_async",
        "fill(!bad); if (first) tma_store(out_map, {}, tile); drain();"),
    "no proxy fence after copies have arrived": Fault(
        "missing fence_proxy_async: the reader",
        "set_up(); if (!first) return;"
        "for (int at = 0; at < 1024; at += 16) cp_async(tile + at, in + at, 16);"
        "cp_async_arrive(barrier); if (bad) fence_proxy_async(); mbarrier_wait(barrier, 0);"
        "if (!bad) fence_proxy_async(); tma_store(out_map, {}, tile); drain();"),
    "write under a store": Fault(
        "race: write to shared offset 0 while wgmma or a TMA store reads it",
        "fill(); if (!first) return; tma_store(out_map, {}, tile); if (!bad) drain();"
        "store_shared(tile, chunk); drain();"),
    "exit under a store": Fault(
        "block exits while a TMA store of thread 0 may still read",
        "fill(); if (first) tma_store(out_map, {}, tile); tma_store_commit(); if (!bad) drain();"),
    "write under a wgmma": Fault(
        "race: write to shared offset 0 while wgmma or a TMA store reads it",
        "fill(); wgmma_fence(); multiply(); if (!bad) wgmma_wait<0>(); sync_block();"
        "store_shared(tile, chunk); wgmma_wait<0>();"),
    "registers changed under a wgmma": Fault(
        "race: lane 0's registers of A changed while a wgmma reads them",
        "fill(); wgmma_fence(); wgmma<bf16, false>(d, a, same_eight_rows, false); wgmma_commit();"
        "if (!bad) wgmma_wait<0>(); a[3] = 1; wgmma_wait<0>();"),
    "exit under a wgmma": Fault(
        "thread exits while a wgmma is in flight",
        "fill(); wgmma_fence(); multiply(); if (!bad) wgmma_wait<0>();"),
    "no wgmma fence": Fault(
        "missing wgmma_fence",
        "fill(); if (!bad) wgmma_fence(); multiply(); wgmma_wait<0>();"),
}
# fmt: on

# One kernel holds every case, so that it is compiled once.
DEFINITIONS = """
#include "jaxgemm/ptx/cp_async.cuh"
#include "jaxgemm/ptx/mbarrier.cuh"
#include "jaxgemm/ptx/memory.cuh"
#include "jaxgemm/ptx/thread.cuh"
#include "jaxgemm/ptx/wgmma.cuh"
using namespace ptx;

struct Kernel {
  static constexpr int kThreads = %(threads)d, kSharedBytes = %(shared_bytes)d;

  static void run(int which, int bad, const char* in, char* out, const TensorMap* in_map,
                  const TensorMap* out_map, const TensorMap* odd_map) {
    const int thread = thread_index(), other = block_index() ^ 1;
    const bool first = thread == 0;
    const SharedAddress tile = shared_memory(), barrier = tile + 2048;
    Chunk chunk{};
    float d[8];
    uint32_t a[4] = {};
    const auto sync_cluster = [] { cluster_arrive(); cluster_wait(); };
    const auto set_up = [&] {
      if (first) { mbarrier_init(barrier, 1); mbarrier_fence_init(); }
      sync_cluster();
    };
    const auto fetch = [&](int expected) {
      mbarrier_arrive_expecting(barrier, expected);
      tma_load(tile, in_map, {}, barrier);
    };
    const auto fill = [&](bool fence = true) {
      if (thread < 64) store_shared(tile + 16 * thread, chunk);
      if (fence) fence_proxy_async();
      sync_block();
    };
    const auto drain = [] { tma_store_commit(); tma_store_wait_read<0>(); };
    const uint64_t same_eight_rows = 1ull << 62 | (tile >> 4 & 0x3fff);
    const auto multiply = [&] {
      wgmma<bf16, bf16, false, false>(d, same_eight_rows, same_eight_rows, false);
      wgmma_commit();
    };
    switch (which) {
%(cases)s
    }
  }
};
"""


def run(name, bad, schedule):
    def box_of(buffer, stride=128):
        return TensorMap(buffer, 2, (64, 8, 1, 1, 1), (stride, 16, 16, 16), (64, 8, 1, 1, 1))

    cases = "\n".join(f"case {i}: {fault.body} break;" for i, fault in enumerate(FAULTS.values()))
    launch = Launch(
        entry="faulty",
        arch="sm_90a",
        header="ptx/tma.cuh",
        definitions=DEFINITIONS
        % {"threads": THREADS, "shared_bytes": SHARED_BYTES, "cases": cases},
        arguments={
            "which": Integer(list(FAULTS).index(name)),
            "bad": Integer(int(bad)),
            "in": Pointer(0, "const char*"),
            "out": Pointer(1, "char*"),
            "in_map": box_of(0),
            "out_map": box_of(1),
            "odd_map": box_of(1, stride=126),
        },
        blocks=CLUSTER,
        threads=THREADS,
        shared_bytes=SHARED_BYTES,
        cluster=CLUSTER,
    )
    buffers = [driver.upload(np.zeros(BOX_BYTES, np.uint8)), driver.allocate(BOX_BYTES)]
    driver.run(launch, buffers, schedule)


@pytest.mark.parametrize("name", FAULTS)
def test_fault_is_named(name):
    for seed in SEEDS:
        for timing in Timing:
            run(name, False, Schedule(timing, seed))
    with pytest.raises(KernelFault, match=f"(?s){FAULTS[name].message}"):
        for seed in SEEDS:
            run(name, True, Schedule(Timing.LATE, seed))


def test_early_timing_completes_copies_at_their_issue():
    """The short wait, which late timing reports, then goes unnoticed."""
    run("short copy wait", True, Schedule(Timing.EARLY, 0))
    with pytest.raises(KernelFault, match="with late timing, seed 0"):
        run("short copy wait", True, Schedule(Timing.LATE, 0))


def test_the_seed_alone_decides_the_order():
    def message(seed):
        with pytest.raises(KernelFault) as fault:
            run("misaligned global", True, Schedule(Timing.MIXED, seed))
        return str(fault.value).splitlines()[1]  # Names the first thread to run.

    assert [message(seed) for seed in SEEDS] == [message(seed) for seed in SEEDS]
    assert len({message(seed) for seed in SEEDS}) > len(SEEDS) // 2
