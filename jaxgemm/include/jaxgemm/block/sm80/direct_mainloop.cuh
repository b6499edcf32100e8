// The shortest K loop: fetch a block, wait, multiply. A small problem spends most of its time
// fetching the kernel's instructions from L2, so short code helps it more than a pipeline.
#pragma once

#include "jaxgemm/block/sm80/warp_mma.cuh"
#include "jaxgemm/block/stages.cuh"
#include "jaxgemm/tile/copy/aligned.cuh"
#include "jaxgemm/tile/copy/element.cuh"

namespace jaxgemm {

template <class Mma_>
struct DirectMainloop {
  using Mma = Mma_;
  using A = typename Mma::A;
  using B = typename Mma::B;
  using Acc = typename Mma::Acc;
  using Memory = Stages<A, B, 1>;
  static constexpr int kThreads = Mma::kThreads;

  GlobalOperands<A, B> operands;

  // Adds the work's product to `acc`. On return no thread uses `stage` any more.
  JAXGEMM_DEVICE void run(Acc& acc, const Work& work, Mma& mma, Memory stage) const {
    const int thread = ptx::thread_index();
    const bool aligned = operands.is_aligned();
#pragma unroll 1
    for (int block = work.k_begin; block < work.k_end; ++block) {
      const auto from_a = operands.a_block(work, block);
      const auto from_b = operands.b_block(work, block);
      mma.start_block(block - work.k_begin);
      if (aligned) {
        AlignedCopy<A, kThreads, true>(thread, from_a).issue(true, stage.a(0), 0, 1);
        AlignedCopy<B, kThreads, true>(thread, from_b).issue(true, stage.b(0), 0, 1);
        ptx::cp_async_commit();
        ptx::cp_async_wait<0>();
      } else {
        ElementCopy<typename A::Shared, kThreads> copy_a(thread);
        ElementCopy<typename B::Shared, kThreads> copy_b(thread);
        copy_a.load(from_a);
        copy_b.load(from_b);
        copy_a.store(stage.a(0));
        copy_b.store(stage.b(0));
      }
      ptx::sync_block();
      mma.template multiply<Mma::kSteps>(acc, stage.a(0), stage.b(0));
      ptx::sync_block();
    }
  }
};

}  // namespace jaxgemm
