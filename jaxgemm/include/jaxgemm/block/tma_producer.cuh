// The loading half of Hopper's K loop: one warpgroup fills the ring.
#pragma once

#include "jaxgemm/block/cluster.cuh"
#include "jaxgemm/block/ring.cuh"
#include "jaxgemm/block/stages.cuh"
#include "jaxgemm/block/unaligned_stage_copy.cuh"
#include "jaxgemm/tile/tma_copy.cuh"

namespace jaxgemm {

// With aligned operands one thread does everything. TMA cannot read an unaligned operand, so then
// the whole warpgroup copies that one, kBatch chunks a thread at a time.
template <class A, class B, class Cluster_, int kStageCount, int kBatch>
struct TmaProducer {
  using Cluster = Cluster_;
  using Memory = Stages<A, B, kStageCount>;
  using CopyA = TmaCopy<A, Cluster::kColumns>;
  using CopyB = TmaCopy<B, Cluster::kRows>;

  GlobalOperands<A, B> operands;
  TmaView a_view;
  TmaView b_views[B::kParts];

  JAXGEMM_DEVICE int stage_count() const {
    return operands.is_aligned() ? Memory::kCount : Memory::kUnalignedCount;
  }
  JAXGEMM_DEVICE int arrivals_per_stage() const {
    return operands.is_aligned() ? 1 : 1 + kWarpsPerGroup;
  }

  JAXGEMM_DEVICE void prefetch_maps() const {
    CopyA::prefetch(operands.a, a_view);
#pragma unroll
    for (const TmaView& view : b_views) CopyB::prefetch(operands.b, view);
  }

  // For one thread.
  JAXGEMM_DEVICE void load_aligned(const Work& work, Memory stages, Ring& ring) const {
#pragma unroll 1
    for (int block = work.k_begin; block < work.k_end; ++block, ring.advance()) {
      ring.wait_empty();
      issue_boxes(work, block, stages, ring, true, true);
    }
  }

  // For the whole warpgroup.
  JAXGEMM_DEVICE void load_unaligned(const Work& work, Memory stages, Ring& ring) const {
    // A consumer frees a stage only after starting on the next, so two cannot be in flight.
    constexpr int kAhead = Memory::kUnalignedCount - 2;
    static_assert(kAhead >= 0, "the pipeline needs more stages");
    const bool tma_a = operands.a.is_aligned();
    const bool tma_b = operands.is_b_aligned();

    Ring oldest = ring;
#pragma unroll 1
    for (int block = work.k_begin - kAhead; block < work.k_end; ++block) {
      // With the fewest registers, none can hold what the blocks have in common.
      const uint32_t index = kBatch == 1 ? ptx::opaque(ptx::thread_index()) : ptx::thread_index();
      const int thread = index % kWarpgroupSize;
      const UnalignedStageCopy<A, B, kWarpgroupSize, kBatch> copy(operands, thread, !tma_a, !tma_b);
      if (const int newest = block + kAhead; newest < work.k_end) {
        ring.wait_empty();
        if (thread == 0) issue_boxes(work, newest, stages, ring, tma_a, tma_b);
        copy.issue(stages, ring.stage, work, newest);
        ring.advance();
      }
      ptx::cp_async_commit();
      if (block < work.k_begin) continue;

      ptx::cp_async_wait<kAhead>();
      copy.settle(stages, oldest.stage, work, block);
      ptx::fence_proxy_async();
      ptx::sync_warp();
      if (thread % kWarpSize == 0) ptx::mbarrier_arrive(oldest.full());
      oldest.advance();
    }
  }

  JAXGEMM_DEVICE void issue_boxes(const Work& work, int block, Memory stages, const Ring& ring,
                                  bool with_a, bool with_b) const {
    const int a_rows = with_a ? CopyA::rows_inside(operands.a, work.row) : 0;
    const int b_rows = with_b ? CopyB::rows_inside(operands.b, work.column) : 0;
    ptx::mbarrier_arrive_expecting(ring.full(),
                                   CopyA::bytes(a_rows) + B::kParts * CopyB::bytes(b_rows));
    CopyA::issue(stages.a(ring.stage), operands.a, a_view, operands.a_position(work, block), a_rows,
                 ring.full(), Cluster::column(), Cluster::same_row());
#pragma unroll
    for (int part = 0; part < B::kParts; ++part) {
      CopyB::issue(stages.b(ring.stage, part), operands.b, b_views[part],
                   operands.b_position(work, block), b_rows, ring.full(), Cluster::row(),
                   Cluster::same_column());
    }
  }
};

}  // namespace jaxgemm
