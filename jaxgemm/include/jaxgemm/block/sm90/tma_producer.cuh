// The loading half of Hopper's K loop: one warpgroup fills the ring.
#pragma once

#include "jaxgemm/block/cluster.cuh"
#include "jaxgemm/block/sm90/ring.cuh"
#include "jaxgemm/block/unaligned_stage_copy.cuh"
#include "jaxgemm/tile/copy/tma.cuh"

namespace jaxgemm {

// Each tile of a stage has a warp of its own, in which a single thread drives TMA. TMA cannot read
// an unaligned operand, so the whole warpgroup copies that, kBatch chunks a thread at a time.
template <class A, class B, class Cluster_, int kStageCount, int kBatch>
struct TmaProducer {
  using Cluster = Cluster_;
  using Memory = StagesWithOverhangs<A, B, kStageCount>;
  using CopyA = TmaCopy<A, Cluster::kColumns>;
  using CopyB = TmaCopy<B, Cluster::kRows>;
  static constexpr int kTiles = 1 + B::kMatrices;
  static constexpr bool kGathers = false;

  GlobalOperands<A, B> operands;
  TmaView a_view;
  TmaView b_views[B::kMatrices];

  JAXGEMM_DEVICE int stage_count() const {
    return operands.is_aligned() ? Memory::kCount : Memory::kUnalignedCount;
  }
  JAXGEMM_DEVICE int arrivals_per_stage() const {
    const int by_tma = is_a_by_tma() + B::kMatrices * is_b_by_tma();
    return by_tma + (operands.is_aligned() ? 0 : kWarpgroupWarps);
  }

  JAXGEMM_DEVICE void prefetch_maps() const {
    if (!kIsGathered<A>) CopyA::prefetch(operands.a, a_view);
    if (kIsGathered<B>) return;
#pragma unroll
    for (const TmaView& view : b_views) CopyB::prefetch(operands.b, view);
  }

  // Loads a work with TMA alone. One thread of each of the first kTiles warps calls this.
  JAXGEMM_DEVICE void load_aligned(int warp, const Work& work, Memory stages, Ring& ring) const {
    if (warp == 0) {
      stream(work, stages.a(0), ring, [&](int block) { return a_copy(work, block); });
    } else {
      const int matrix = B::kMatrices == 1 ? 0 : warp - 1;
      stream(work, stages.b(0, matrix), ring,
             [&](int block) { return b_copy(work, block, matrix); });
    }
  }

  // Loads a work that has an unaligned operand. The whole warpgroup calls this.
  JAXGEMM_DEVICE void load_unaligned(const Work& work, Memory stages, Ring& ring) const {
    // A consumer frees a stage only after starting on the next, so copies ahead lack two stages.
    constexpr int kAhead = Memory::kUnalignedCount - 2;
    static_assert(kAhead >= 0, "the pipeline needs more stages");
    const bool tma_a = is_a_by_tma();
    const bool tma_b = is_b_by_tma();

    Ring oldest = ring;
#pragma unroll 1
    for (int block = work.k_begin - kAhead; block < work.k_end; ++block) {
      // kBatch is 1 where registers are fewest. `opaque` then has each block compute its addresses.
      const uint32_t index = kBatch == 1 ? ptx::opaque(ptx::thread_index()) : ptx::thread_index();
      const int thread = index % kWarpgroupSize;
      const UnalignedStageCopy<A, B, kWarpgroupSize, kBatch, true> copy(operands, thread, !tma_a,
                                                                        !tma_b);
      if (const int newest = block + kAhead; newest < work.k_end) {
        ring.wait_empty();
        const int warp = thread / kWarpSize;
        if (thread % kWarpSize == 0 && (warp == 0 ? tma_a : warp < kTiles && tma_b)) {
          issue_once(warp, work, newest, stages, ring);
        }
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

 protected:
  // TMA puts a ragged block's zeros first and threads put them last, so those cannot be mixed.
  JAXGEMM_DEVICE bool is_a_by_tma() const {
    if (kIsGathered<A>) return false;
    return CopyA::kRaggedK ? operands.is_aligned() : operands.a.is_aligned();
  }
  JAXGEMM_DEVICE bool is_b_by_tma() const {
    if (kIsGathered<B>) return false;
    return CopyB::kRaggedK ? operands.is_aligned() : operands.is_b_aligned();
  }

  JAXGEMM_DEVICE TmaShares<CopyA> a_copy(const Work& work, int block) const {
    const Sharers sharers{Cluster::column(), Cluster::same_row()};
    return shares<CopyA>(work, sharers, operands.a, a_view, operands.a_position(work, block));
  }
  JAXGEMM_DEVICE TmaShares<CopyB> b_copy(const Work& work, int block, int matrix) const {
    TmaView view = b_views[0];  // An index would move the views to local memory.
    if (matrix > 0)
      view = {b_views[B::kMatrices - 1].map, view.policy, b_views[B::kMatrices - 1].edge_map};
    const Sharers sharers{Cluster::row(), Cluster::same_column()};
    return shares<CopyB>(work, sharers, operands.b, view, operands.b_position(work, block));
  }

  // Two blocks that take segments of one tile have no loads in common.
  template <class Copy, class... Source>
  static JAXGEMM_DEVICE TmaShares<Copy> shares(const Work& work, Sharers sharers,
                                               const Source&... source) {
    if (work.is_segment) sharers.ranks = Cluster::itself();
    return {{source..., sharers}, {source..., {sharers.share ^ 1, sharers.ranks}}, work.is_segment};
  }

  // Loads one operand's blocks for a work, slab by slab. `tile` is its place in the first stage.
  template <class StartCopy>
  JAXGEMM_DEVICE void stream(const Work& work, SharedAddress tile, Ring& ring,
                             StartCopy start_copy) const {
    const Divisor& per_slab = operands.blocks_per_slab;
    int block = work.k_begin;
#pragma unroll 1
    do {
      auto copy = start_copy(block);
      const int end = min_of(work.k_end, (per_slab.divide(block).quotient + 1) * per_slab.value);
#pragma unroll 1
      do {
        ring.wait_empty();
        copy.issue(tile + ring.stage * Memory::kStageBytes, ring.full());
        copy.next_block();
        ring.advance();
      } while (++block < end);
    } while (block < work.k_end);
  }

  JAXGEMM_DEVICE void issue_once(int warp, Work work, int block, Memory stages,
                                 const Ring& ring) const {
    if (Cluster::kSize > 1 && work.is_segment) {  // Kept from block to block, two copies spill.
      work.row = ptx::opaque(work.row);
      work.column = ptx::opaque(work.column);
    }
    if (warp == 0) {
      a_copy(work, block).issue(stages.a(ring.stage), ring.full());
    } else {
      b_copy(work, block, warp - 1).issue(stages.b(ring.stage, warp - 1), ring.full());
    }
  }
};

}  // namespace jaxgemm
