// The GEMM on mma.sync, for Ampere and Ada and for small problems anywhere: one block, one tile.
//
//   the scheduler   BandScheduler or a ragged one, or for small problems RowScheduler
//   the mainloop    MultistageMainloop, or for small problems DirectMainloop or SlicedMainloop,
//                   around a WarpMma
//   the epilogue    Epilogue, in which each result has a VectorStore, a ClippedStore or a
//                   Reduction, or a QuantizingEpilogue, or for small results DirectEpilogue
//
// A symmetric product has a TriangleScheduler, and a Mirrored pair of epilogues.
#pragma once

#include "jaxgemm/block/epilogue/direct_epilogue.cuh"
#include "jaxgemm/block/epilogue/epilogue.cuh"
#include "jaxgemm/block/epilogue/mirrored.cuh"
#include "jaxgemm/block/epilogue/vector_store.cuh"
#include "jaxgemm/block/sm80/direct_mainloop.cuh"
#include "jaxgemm/block/sm80/multistage_mainloop.cuh"
#include "jaxgemm/block/sm80/sliced_mainloop.cuh"
#include "jaxgemm/kernel/ragged_scheduler.cuh"
#include "jaxgemm/kernel/scheduler.cuh"
#include "jaxgemm/kernel/triangle_scheduler.cuh"

namespace jaxgemm {

template <class Scheduler, class Mainloop, class Epilogue>
struct Sm80Gemm {
  static constexpr int kThreads = Mainloop::kThreads;
  // The epilogue reuses the pipeline's memory.
  static constexpr int kSharedBytes =
      max_of(Mainloop::Memory::kBytes, kThreads / kWarpSize * Epilogue::kBytesPerWarp);

  static JAXGEMM_DEVICE void run(const Scheduler& scheduler, const Mainloop& mainloop,
                                 const Epilogue& epilogue) {
    if (scheduler.is_spare()) return;
    // A block may have several slices: grids of warps that share K. The first runs the epilogue.
    constexpr int kSliceThreads = Mainloop::Mma::kThreads;
    constexpr bool kIsSliced = kSliceThreads < kThreads;
    const int warp =
        (kIsSliced ? ptx::thread_index() % kSliceThreads : ptx::thread_index()) / kWarpSize;
    const Work work = scheduler.work(scheduler.first());
    typename Mainloop::Mma mma(warp, ptx::thread_index() % kWarpSize, mainloop.operands, work);

    typename Mainloop::Acc acc{};
    auto writers = epilogue.start(ptx::shared_memory(), warp);
    epilogue.template prepare<typename Mainloop::Acc>(work, mma.origin, writers);
    mainloop.run(acc, work, mma, {ptx::shared_memory()});
    if (kIsSliced && ptx::thread_index() >= kSliceThreads) return;
    mma.finish(acc);

    epilogue.run(acc, work, mma.origin, writers);
    epilogue.finish();
  }
};

}  // namespace jaxgemm
