// The shortest K loop: fetch a block, wait, multiply. A small problem spends most of its time
// fetching the kernel's instructions from L2, so short code helps it more than a pipeline.
#pragma once

#include "jaxgemm/block/sm80/warp_mma.cuh"
#include "jaxgemm/block/stages.cuh"
#include "jaxgemm/tile/copy/single.cuh"

namespace jaxgemm {

// The alignments are in bytes, and hold for each operand's rows unless its pointer spoils them.
// Without kEdges, the tiles must divide the problem.
template <class Mma_, int kAlignmentA, int kAlignmentB, bool kEdges>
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
#pragma unroll 1
    for (int block = work.k_begin; block < work.k_end; ++block) {
      mma.start_block(block - work.k_begin);
      add_block(acc, work, block, mma, stage, ptx::thread_index(), [] { ptx::sync_block(); });
    }
  }

  // Adds one block of K. `sync` waits for the kThreads threads that share the stage.
  template <class Sync>
  JAXGEMM_DEVICE void add_block(Acc& acc, const Work& work, int block, const Mma& mma, Memory stage,
                                int thread, Sync sync) const {
    const auto from_a = operands.a_block(work, block);
    const auto from_b = operands.b_block(work, block);
    SingleCopy<typename A::Shared, kThreads, kAlignmentA, kEdges> copy_a(thread, operands.a);
    SingleCopy<typename B::Shared, kThreads, kAlignmentB, kEdges> copy_b(thread, operands.b);
    copy_a.rescue(stage.a(0), from_a);
    copy_b.rescue(stage.b(0), from_b);
    copy_a.start(stage.a(0), from_a);
    copy_b.start(stage.b(0), from_b);
    copy_a.finish(stage.a(0));
    copy_b.finish(stage.b(0));
    if constexpr (max_of(kAlignmentA, kAlignmentB) >= kWordBytes) {
      ptx::cp_async_commit();
      ptx::cp_async_wait<0>();
    }
    sync();
    mma.template multiply<Mma::kSteps>(acc, stage.a(0), stage.b(0));
    sync();
  }
};

}  // namespace jaxgemm
