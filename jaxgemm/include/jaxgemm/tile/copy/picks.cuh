// The picks (tile/gather.cuh) for the stored rows that a thread copies, block after block of K.
//
// The lanes that copy a row's chunks share all their rows. Each loads the index for another step of
// the walk, and shuffles pass the picks around. So the whole warp must use these classes.
#pragma once

#include "jaxgemm/ptx/thread.cuh"
#include "jaxgemm/tile/gather.cuh"

namespace jaxgemm {

// What a thread must have loaded to start on a tile. Most copies use only the first few.
struct FirstIndices {
  static constexpr int kMost = 4;
  int at[kMost];
};

// The stored row whose index this thread loads. Where there are fewer steps than lanes, they
// repeat.
template <class Walk>
JAXGEMM_DEVICE int own_row(const Walk& walk) {
  return walk.outer + uint32_t(walk.chunk) % Walk::kStepsPerPanel * Walk::kRowsPerStep;
}

// The pick for a step, from the lane that has loaded it.
template <class Walk>
JAXGEMM_DEVICE int shared_pick(int own_pick, int step) {
  const int lane = ptx::thread_index() % kWarpSize;
  constexpr int kLanes = Walk::kChunksPerRow;
  return ptx::shuffle(own_pick, lane / kLanes * kLanes + step % kLanes);
}

// For rows that are gathered along M or N. They are the same in every block, and stay in registers.
template <class Walk, class Source>
class HeldPicks {
  static constexpr int kLoads = ceil_div(Walk::kStepsPerPanel, Walk::kChunksPerRow);
  static constexpr int kRowsPerLoad = Walk::kChunksPerRow * Walk::kRowsPerStep;
  static_assert(kLoads <= FirstIndices::kMost);

 public:
  static JAXGEMM_DEVICE FirstIndices load_first(const Walk& walk, const Source& first_block) {
    FirstIndices indices{};
#pragma unroll
    for (int load = 0; load < kLoads; ++load) {
      const int row = own_row(walk) + load * kRowsPerLoad;
      indices.at[load] = first_block.load_index(row, row < first_block.outer_left);
    }
    return indices;
  }

  JAXGEMM_DEVICE HeldPicks(const Walk& walk, const Source& first_block, FirstIndices indices) {
    int least = 0;
#pragma unroll
    for (int step = 0; step < Walk::kStepsPerPanel; ++step) {
      const int load = step / Walk::kChunksPerRow;
      const bool is_inside = own_row(walk) + load * kRowsPerLoad < first_block.outer_left;
      picks_[step] = shared_pick<Walk>(first_block.pick(indices.at[load], is_inside), step);
      least = min_of(least, picks_[step]);
    }
    are_in_source_ = ptx::warp_all(least == 0);
  }

  JAXGEMM_DEVICE int of(int step) const { return picks_[step]; }
  JAXGEMM_DEVICE bool are_in_source() const { return are_in_source_; }
  JAXGEMM_DEVICE void next_block() {}

 private:
  int picks_[Walk::kStepsPerPanel];
  bool are_in_source_;
};

// For rows that are gathered along K. A load may return only after the copies that came before it,
// so the indices of kBatch blocks are loaded together, a whole batch before they are used.
//
// With kZerosFirst, a group's last block has its zeros where TMA puts them (tile/copy/tma.cuh).
template <class Walk, class Source, int kK, int kBatch, bool kZerosFirst>
class StreamedPicks {
  static_assert(Walk::kStepsPerPanel <= Walk::kChunksPerRow, "each step needs a lane");
  static_assert(kBatch <= FirstIndices::kMost);

 public:
  static JAXGEMM_DEVICE FirstIndices load_first(const Walk& walk, const Source& first_block) {
    return load_batch(own_row(walk), first_block);
  }

  JAXGEMM_DEVICE StreamedPicks(const Walk& walk, const Source& first_block, FirstIndices indices)
      : own_row_(own_row(walk)), ahead_(first_block), indices_(indices) {
    take_batch();
  }

  JAXGEMM_DEVICE int of(int step) const { return shared_pick<Walk>(picks_[0], step); }
  JAXGEMM_DEVICE bool are_in_source() const { return ptx::warp_all(picks_[0] >= 0); }

  JAXGEMM_DEVICE void next_block() {
    if (kBatch == 1 || --unused_ == 0) return take_batch();
#pragma unroll
    for (int block = 1; block < kBatch; ++block) picks_[block - 1] = picks_[block];
  }

 private:
  struct Place {
    int outer;
    bool is_inside;
  };

  // Where a tile's stored row lies, for a block of the batch at this window.
  static JAXGEMM_DEVICE Place place(int row, const Source& batch, int block) {
    const int left = min_of(batch.outer_left - block * kK, kK);
    if (kZerosFirst) row += left - kK;
    return {block * kK + row, row >= 0 && row < left};
  }

  static JAXGEMM_DEVICE FirstIndices load_batch(int row, const Source& batch) {
    FirstIndices indices{};
#pragma unroll
    for (int block = 0; block < kBatch; ++block) {
      const auto [outer, is_inside] = place(row, batch, block);
      indices.at[block] = batch.load_index(outer, is_inside);
    }
    return indices;
  }

  JAXGEMM_DEVICE void take_batch() {
#pragma unroll
    for (int block = 0; block < kBatch; ++block) {
      picks_[block] = ahead_.pick(indices_.at[block], place(own_row_, ahead_, block).is_inside);
    }
    unused_ = kBatch;
    ahead_ = ahead_.moved(kBatch * kK, 0);
    indices_ = load_batch(own_row_, ahead_);
  }

  const int own_row_;
  Source ahead_;  // The window at the batch whose indices are on their way.
  FirstIndices indices_;
  int picks_[kBatch];  // The first is the present block's.
  int unused_;
};

}  // namespace jaxgemm
