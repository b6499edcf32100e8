// The float32 GEMM on the CUDA cores: one block, one tile. Each element is one chain of fused
// multiply-adds, in the order of K.
//
//   the scheduler   BandScheduler or a ragged one
//   the mainloop    SimtMainloop, around a WarpFma
//   the epilogue    SimtEpilogue
//
// It resembles Sm80Gemm, but takes its steps in another order. In that one's order the compiler
// assigns other registers, and this kernel's speed depends on their banks.
#pragma once

#include "jaxgemm/block/simt/epilogue.cuh"
#include "jaxgemm/block/simt/mainloop.cuh"
#include "jaxgemm/kernel/ragged_scheduler.cuh"
#include "jaxgemm/kernel/scheduler.cuh"

namespace jaxgemm {

template <class Scheduler, class Mainloop, class Epilogue>
struct SimtGemm {
  static constexpr int kThreads = Mainloop::kThreads;
  // The epilogue reuses the pipeline's memory.
  static constexpr int kSharedBytes =
      max_of(Mainloop::Memory::kBytes, kThreads / kWarpSize * Epilogue::kBytesPerWarp);

  static JAXGEMM_DEVICE void run(const Scheduler& scheduler, const Mainloop& mainloop,
                                 const Epilogue& epilogue) {
    if (scheduler.is_spare()) return;
    const int warp = ptx::thread_index() / kWarpSize;
    const typename Mainloop::Mma mma(warp, ptx::thread_index() % kWarpSize);
    const Work work = scheduler.work(scheduler.first());

    typename Mainloop::Acc acc{};
    mainloop.run(acc, work, mma, {ptx::shared_memory()});
    epilogue.run(acc, work, mma.origin, ptx::shared_memory() + warp * Epilogue::kBytesPerWarp);
  }
};

}  // namespace jaxgemm
