// The GEMM for Ampere and Ada: one block, one tile.
#pragma once

#include "jaxgemm/block/epilogue.cuh"
#include "jaxgemm/block/multistage_mainloop.cuh"
#include "jaxgemm/block/thread_store.cuh"
#include "jaxgemm/kernel/scheduler.cuh"

namespace jaxgemm {

template <class Scheduler, class Mainloop, class Store>
struct Sm80Gemm {
  static constexpr int kThreads = Mainloop::kThreads;
  // The epilogue reuses the pipeline's memory.
  static constexpr int kSharedBytes = Mainloop::Memory::kBytes;
  static_assert(kThreads / kWarpSize * Store::kBytesPerWarp <= kSharedBytes);

  static JAXGEMM_DEVICE void run(const Scheduler& scheduler, const Mainloop& mainloop,
                                 const typename Store::Output& output) {
    const int warp = ptx::thread_index() / kWarpSize;
    const typename Mainloop::Mma mma(warp, ptx::thread_index() % kWarpSize);
    const Work work = scheduler.work(scheduler.first());

    typename Mainloop::Acc acc{};
    mainloop.run(acc, work, mma, {ptx::shared_memory()});

    Store store(output, ptx::shared_memory(), warp);
    run_epilogue(store, acc, work, mma.origin);
  }
};

}  // namespace jaxgemm
