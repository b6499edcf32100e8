// The picks (tile/gather.cuh) for the stored rows that a thread copies, block after block of K.
// `of(step)` is the pick for a step within a panel, and the whole warp must ask for it.
#pragma once

#include "jaxgemm/ptx/thread.cuh"
#include "jaxgemm/tile/gather.cuh"

namespace jaxgemm {

// For rows that are gathered along M or N. They are the same in every block, and stay in registers.
template <class Walk>
class HeldPicks {
 public:
  template <class Source>
  JAXGEMM_DEVICE HeldPicks(const Walk& walk, const Source& first_block) {
#pragma unroll
    for (int step = 0; step < Walk::kStepsPerPanel; ++step) {
      picks_[step] = first_block.load_pick(walk.outer + Walk::outer_of(step));
    }
  }

  JAXGEMM_DEVICE int of(int step) const { return picks_[step]; }
  JAXGEMM_DEVICE void next_block() {}

 private:
  int picks_[Walk::kStepsPerPanel];
};

// For rows that are gathered along K. Of the lanes that share their rows, each loads the index for
// one step. A load returns only after the copies that came before it, so the indices of kBatch
// blocks are loaded together, a whole batch before they are used.
//
// With kZerosFirst, a group's last block has its zeros where TMA puts them (tile/copy/tma.cuh).
template <class Walk, class Source, int kK, int kBatch, bool kZerosFirst>
class StreamedPicks {
  static_assert(Walk::kStepsPerPanel <= Walk::kChunksPerRow, "each step needs a lane");

 public:
  JAXGEMM_DEVICE StreamedPicks(const Walk& walk, const Source& first_block)
      : ahead_(first_block), own_row_(walk.outer + walk.chunk * Walk::kRowsPerStep) {
    load_batch();
    take_batch();
  }

  JAXGEMM_DEVICE int of(int step) const {
    const int lane = ptx::thread_index() % kWarpSize;
    return ptx::shuffle(picks_[0], lane / Walk::kChunksPerRow * Walk::kChunksPerRow + step);
  }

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

  // Where the thread's own row lies, for a block of the batch ahead.
  JAXGEMM_DEVICE Place place(int block) const {
    const int left = min_of(ahead_.outer_left - block * kK, kK);
    const int row = own_row_ + (kZerosFirst ? left - kK : 0);
    return {block * kK + row, row >= 0 && row < left};
  }

  JAXGEMM_DEVICE void load_batch() {
#pragma unroll
    for (int block = 0; block < kBatch; ++block) {
      const auto [outer, is_inside] = place(block);
      indices_[block] = ahead_.load_index(outer, is_inside);
    }
  }

  JAXGEMM_DEVICE void take_batch() {
#pragma unroll
    for (int block = 0; block < kBatch; ++block) {
      picks_[block] = ahead_.pick(indices_[block], place(block).is_inside);
    }
    unused_ = kBatch;
    ahead_ = ahead_.moved(kBatch * kK, 0);
    load_batch();
  }

  Source ahead_;  // The window at the batch whose indices are on their way.
  const int own_row_;
  int indices_[kBatch];
  int picks_[kBatch];  // The first is the present block's.
  int unused_;
};

}  // namespace jaxgemm
