// The loading half of Hopper's K loop: one warpgroup fills the ring.
#pragma once

#include "jaxgemm/block/cluster.cuh"
#include "jaxgemm/block/ring.cuh"
#include "jaxgemm/block/stages.cuh"
#include "jaxgemm/tile/mapped_tensor.cuh"
#include "jaxgemm/tile/operands.cuh"

namespace jaxgemm {

// Loads a tile, one box a panel. Each of the kSharers blocks that need the tile loads its share of
// the lines and multicasts it to all, which divides the traffic from L2.
template <class Tile, int kSharers>
struct TmaCopy {
  static constexpr int kBoxInner = Tile::kPanelWidth;
  static constexpr int kBoxOuter = Tile::kOuter / kSharers;
  // The swizzle follows the address, so a share need not start on its period.
  static_assert(Tile::kOuter % kSharers == 0 && kBoxOuter * Tile::kLineBytes % kBankRowBytes == 0);

  template <class T>
  static JAXGEMM_DEVICE void issue(SharedAddress tile, const MappedTensor<T>& source,
                                   const Position& at, SharedAddress barrier, int share,
                                   uint16_t sharers) {
    const int outer = share * kBoxOuter;
#pragma unroll
    for (int inner = 0; inner < Tile::kInner; inner += kBoxInner) {
      const SharedAddress box = tile + Tile::offset(0, inner) + outer * Tile::kLineBytes;
      const TmaCoordinates from = source.coordinates(at, outer, inner);
      if constexpr (kSharers == 1) {
        ptx::tma_load(box, source.map, from.at, barrier, source.policy);
      } else {
        ptx::tma_multicast(box, source.map, from.at, barrier, sharers, source.policy);
      }
    }
  }
};

// With aligned operands one thread does everything. TMA cannot read an unaligned operand, so then
// the whole warpgroup copies that one, kBatch chunks a thread at a time.
template <class A, class B, class Cluster_, int kStageCount, int kBatch>
struct TmaProducer {
  using T = typename A::Shared::Element;
  using Cluster = Cluster_;
  using Memory = Stages<A, B, kStageCount>;
  using CopyA = TmaCopy<typename A::Shared, Cluster::kColumns>;
  using CopyB = TmaCopy<typename B::Shared, Cluster::kRows>;

  MappedTensor<const T> a;
  MappedTensor<const T> b;
  Divisor blocks_per_layer;

  JAXGEMM_DEVICE bool is_aligned() const { return a.tensor.is_aligned() && b.tensor.is_aligned(); }
  JAXGEMM_DEVICE int stage_count() const {
    return is_aligned() ? Memory::kCount : Memory::kUnalignedCount;
  }
  JAXGEMM_DEVICE int arrivals_per_stage() const { return is_aligned() ? 1 : 1 + kWarpsPerGroup; }

  JAXGEMM_DEVICE void prefetch_maps() const {
    ptx::tma_prefetch_map(a.map);
    ptx::tma_prefetch_map(b.map);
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
    const int thread = ptx::thread_index() % kWarpgroupSize;
    const UnalignedCopy<typename A::Shared, kWarpgroupSize, kBatch> copy_a(thread);
    const UnalignedCopy<typename B::Shared, kWarpgroupSize, kBatch> copy_b(thread);
    const bool tma_a = a.tensor.is_aligned();
    const bool tma_b = b.tensor.is_aligned();

    Ring oldest = ring;
#pragma unroll 1
    for (int block = work.k_begin - kAhead; block < work.k_end; ++block) {
      if (const int newest = block + kAhead; newest < work.k_end) {
        const int stage = ring.stage;
        ring.wait_empty();
        if (thread == 0) issue_boxes(work, newest, stages, ring, tma_a, tma_b);
        if (!tma_a) copy_a.issue(stages.a(stage), stages.a_overhang(stage), a_block(work, newest));
        if (!tma_b) copy_b.issue(stages.b(stage), stages.b_overhang(stage), b_block(work, newest));
        ring.advance();
      }
      ptx::cp_async_commit();
      if (block < work.k_begin) continue;

      const int stage = oldest.stage;
      ptx::cp_async_wait<kAhead>();
      if (!tma_a) copy_a.settle(stages.a(stage), stages.a_overhang(stage), a_block(work, block));
      if (!tma_b) copy_b.settle(stages.b(stage), stages.b_overhang(stage), b_block(work, block));
      ptx::fence_proxy_async();
      ptx::sync_warp();
      if (thread % kWarpSize == 0) ptx::mbarrier_arrive(oldest.full());
      oldest.advance();
    }
  }

  JAXGEMM_DEVICE Position a_position(const Work& work, int block) const {
    return A::locate(work, work.row, blocks_per_layer.divide(block));
  }
  JAXGEMM_DEVICE Position b_position(const Work& work, int block) const {
    return B::locate(work, work.column, blocks_per_layer.divide(block));
  }
  JAXGEMM_DEVICE Window<const T> a_block(const Work& work, int block) const {
    return a.tensor.window(a_position(work, block));
  }
  JAXGEMM_DEVICE Window<const T> b_block(const Work& work, int block) const {
    return b.tensor.window(b_position(work, block));
  }

  JAXGEMM_DEVICE void issue_boxes(const Work& work, int block, Memory stages, const Ring& ring,
                                  bool with_a, bool with_b) const {
    // The barrier counts every byte that lands in this block, whichever block asked for it.
    const int bytes = (with_a ? A::Shared::kBytes : 0) + (with_b ? B::Shared::kBytes : 0);
    ptx::mbarrier_arrive_expecting(ring.full(), bytes);
    if (with_a) {
      CopyA::issue(stages.a(ring.stage), a, a_position(work, block), ring.full(), Cluster::column(),
                   Cluster::same_row());
    }
    if (with_b) {
      CopyB::issue(stages.b(ring.stage), b, b_position(work, block), ring.full(), Cluster::row(),
                   Cluster::same_column());
    }
  }
};

}  // namespace jaxgemm
