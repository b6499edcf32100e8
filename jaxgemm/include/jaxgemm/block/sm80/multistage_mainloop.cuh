// Ampere's K loop. Every thread copies and multiplies: cp.async runs several stages ahead of the
// tensor cores, and the fragments one step ahead.
#pragma once

#include "jaxgemm/block/sm80/warp_mma.cuh"
#include "jaxgemm/block/unaligned_stage_copy.cuh"
#include "jaxgemm/tile/copy/aligned.cuh"
#include "jaxgemm/tile/copy/gathered.cuh"

namespace jaxgemm {

// With Edges::kNowhere, the tiles must divide M, N and K.
template <class Mma_, int kStageCount, Edges kEdges>
struct MultistageMainloop {
  using Mma = Mma_;
  using A = typename Mma::A;
  using B = typename Mma::B;
  using Acc = typename Mma::Acc;
  using Memory = StagesWithOverhangs<A, B, kStageCount>;
  static constexpr int kThreads = Mma::kThreads;
  static constexpr int kUnalignedChunks = 2;  // The chunks that a thread aligns at once.
  static_assert(Mma::kSteps % 2 == 0, "the two sets of fragments must alternate across blocks");

  template <class Operand>
  using Copy = Choose<kIsGathered<Operand>, GatheredCopy<Operand, kThreads>,
                      AlignedCopy<Operand, kThreads, kEdges>>;

  GlobalOperands<A, B> operands;

  // Adds the work's product to `acc`. On return no thread uses `stages` any more.
  JAXGEMM_DEVICE void run(Acc& acc, const Work& work, Mma& mma, Memory stages) const {
    if constexpr (Mma::kKeepsOrder) {
      // ptxas keeps the order of the MMAs only in a kernel's first loop that has any. After an
      // `else`, the unaligned loop would come first.
      if (operands.is_aligned()) run_aligned(acc, work, mma, stages);
      if (!ptx::opaque(operands.is_aligned())) run_unaligned(acc, work, mma, stages);
    } else if (operands.is_aligned()) {
      run_aligned(acc, work, mma, stages);
    } else {
      run_unaligned(acc, work, mma, stages);
    }
    ptx::sync_block();
  }

  JAXGEMM_DEVICE void run_aligned(Acc& acc, const Work& work, Mma& mma, Memory stages) const {
    constexpr int kAhead = kStageCount - 1;
    constexpr int kLastStep = Mma::kSteps - 1;
    Copy<A> copy_a(ptx::thread_index(), operands.a_block(work, work.k_begin));
    Copy<B> copy_b(ptx::thread_index(), operands.b_block(work, work.k_begin),
                   operands.second_b_distance());
    // Issues one of `shares` shares of a block's copies. The last one moves on to the next block.
    const auto fetch = [&](int block, int stage, int share, int shares) {
      copy_a.issue(block < work.k_end, stages.a(stage), share, shares);
      copy_b.issue(block < work.k_end, stages.b(stage), share, shares);
      if (share + 1 < shares) return;
      ptx::cp_async_commit();
      const Division next = operands.blocks_per_slab.divide(block + 1);
      // The first test lets the compiler drop the jumps where the divisor is empty.
      const bool ends_slab = next.quotient > 0 && next.remainder == 0;
      const int blocks = ends_slab ? 1 - operands.blocks_per_slab.value : 1;
      copy_a.move(blocks, ends_slab ? jump<A>(operands.a, next.quotient) : 0);
      copy_b.move(blocks, ends_slab ? jump<B>(operands.b, next.quotient) : 0);
    };
    // Even empty copies are committed, so that this wait always means "the next block is here".
    const auto await_next_block = [] {
      ptx::cp_async_wait<kAhead - 1>();
      ptx::sync_block();
    };

#pragma unroll 1
    for (int stage = 0; stage < kAhead; ++stage) fetch(work.k_begin + stage, stage, 0, 1);
    await_next_block();

    typename Mma::Fragments fragments[2];
    int reading = 0;
    int writing = kAhead;
    mma.load(fragments[0], stages.a(reading), stages.b(reading), 0);
    // A branch waits for all loads, so the body has none. Instead of leaving early, the last block
    // loads its own first step again.
    int block = work.k_begin;
#pragma unroll 1
    do {
      mma.start_block(block - work.k_begin);
#pragma unroll
      for (int step = 0; step < kLastStep; ++step) {
        mma.load(fragments[(step + 1) % 2], stages.a(reading), stages.b(reading), step + 1);
        // Each run of copies first waits for the loads before it, so there are only a few runs.
        if (step % 2 == 0) fetch(block + kAhead, writing, step / 2, Mma::kSteps / 2);
        mma.multiply(acc, fragments[step % 2], step);
      }
      // The last step's fragments are in registers, so this one barrier also frees their stage.
      await_next_block();
      writing = reading;
      if (++block < work.k_end) reading = next_stage(reading, kStageCount);
      mma.load(fragments[0], stages.a(reading), stages.b(reading), 0);
      mma.multiply(acc, fragments[kLastStep % 2], kLastStep);
    } while (block < work.k_end);
    ptx::cp_async_wait<0>();  // Copies past the end may still be writing zeros.
  }

  // Makes the same sums in the same order, with a pass over each stage to align its stored rows.
  JAXGEMM_DEVICE void run_unaligned(Acc& acc, const Work& work, Mma& mma, Memory stages) const {
    constexpr int kCount = Memory::kUnalignedCount;
    constexpr int kAhead = kCount - 1;
    static_assert(kAhead >= 1, "the pipeline needs more stages");
    using StageCopy = UnalignedStageCopy<A, B, kThreads, kUnalignedChunks>;
    const StageCopy kept(operands, ptx::thread_index());

    int writing = 0;
#pragma unroll 1
    for (int block = work.k_begin - kAhead; block < work.k_end; ++block) {
      const StageCopy& copy =
          Mma::kIsCramped ? StageCopy(operands, ptx::opaque(ptx::thread_index())) : kept;
      if (block + kAhead < work.k_end) copy.issue(stages, writing, work, block + kAhead);
      ptx::cp_async_commit();
      writing = next_stage(writing, kCount);
      if (block < work.k_begin) continue;

      const int reading = writing;  // The oldest stage is the next to be written.
      mma.start_block(block - work.k_begin);
      ptx::cp_async_wait<kAhead>();
      copy.settle(stages, reading, work, block);
      ptx::sync_block();
      mma.template multiply<1>(acc, stages.a(reading), stages.b(reading));
      ptx::sync_block();
    }
  }

  // The distance in memory, in elements, from the slab before to this one.
  template <class Operand, class Tensor>
  static JAXGEMM_DEVICE int64_t jump(const Tensor& tensor, int slab) {
    const int slabs = Operand::stored_slab(slab) - Operand::stored_slab(slab - 1);
    return slabs * tensor.stack_stride[0];
  }
};

}  // namespace jaxgemm
