// Fills a gathered operand's tiles. Its stored rows are whole chunks, and whatever lies outside the
// matrix or the ragged group becomes zero.
#pragma once

#include "jaxgemm/ptx/convert.cuh"
#include "jaxgemm/ptx/cp_async.cuh"
#include "jaxgemm/tile/copy/chunk_walk.cuh"
#include "jaxgemm/tile/copy/picks.cuh"

namespace jaxgemm {

// Copies with cp.async, block after block of K, and is used as an AlignedCopy is. The last two
// parameters are those of StreamedPicks.
template <class Operand, int kThreads, int kBatch = 1, bool kZerosFirst = false>
class GatheredCopy {
  using Tile = typename Operand::Shared;
  using Walk = ChunkWalk<Tile, kThreads>;
  using Source = typename Operand::Gather::Window;
  using Picks =
      Choose<Operand::kColumnMajor, StreamedPicks<Walk, Source, Operand::kK, kBatch, kZerosFirst>,
             HeldPicks<Walk, Source>>;
  static_assert(Operand::kMatrices == 1);

 public:
  // A copy can start without waiting for memory, if this was called early enough.
  static JAXGEMM_DEVICE FirstIndices load_first(int thread, const Source& first_block) {
    return Picks::load_first(Walk(thread), first_block);
  }

  JAXGEMM_DEVICE GatheredCopy(int thread, const Source& first_block, FirstIndices indices)
      : walk_(thread),
        source_(first_block.moved(0, walk_.inner())),
        picks_(walk_, first_block, indices) {}
  JAXGEMM_DEVICE GatheredCopy(int thread, const Source& first_block, int64_t = 0)
      : GatheredCopy(thread, first_block, load_first(thread, first_block)) {}

  // Issues one of `shares` equal shares. Unless `wanted` it reads nothing, but writes zeros.
  JAXGEMM_DEVICE void issue(bool wanted, SharedAddress tile, int share, int shares) const {
    const int inner_left = wanted ? source_.inner_left : 0;
#pragma unroll
    for (int first = 0; first < Walk::kStepsPerPanel; ++first) {
      if (first * shares / Walk::kStepsPerPanel != share) continue;
      // `opaque` keeps each row's address inside the K loop. Outside, it would hold two registers.
      const int pick = ptx::opaque(picks_.of(first));
      const auto* const row = source_.row(pick);
#pragma unroll
      for (int step = first; step < Walk::kSteps; step += Walk::kStepsPerPanel) {
        const bool is_outside = pick == kZeroRow || inner_left <= Walk::inner_of(step);
        ptx::cp_async_unit<kChunkBytes>(walk_.has(step), tile + walk_.offset(step),
                                        row + Walk::inner_of(step), is_outside);
      }
    }
  }

  // Issues a whole block. Each instruction of Hopper's producer delays the MMAs, so a warp takes a
  // short way where it has no fill and no zeros to write.
  JAXGEMM_DEVICE void issue(SharedAddress tile) const {
    const int inner_left = source_.inner_left + walk_.inner();
    if (!picks_.are_in_source() || inner_left < Tile::kPanels * Tile::kPanelWidth) {
      return issue(true, tile, 0, 1);
    }
#pragma unroll
    for (int first = 0; first < Walk::kStepsPerPanel; ++first) {
      const auto* const row = source_.source_row(ptx::opaque(picks_.of(first)));
#pragma unroll
      for (int step = first; step < Walk::kSteps; step += Walk::kStepsPerPanel) {
        ptx::cp_async_if(walk_.has(step), tile + walk_.offset(step), row + Walk::inner_of(step));
      }
    }
  }

  JAXGEMM_DEVICE void next_block() {
    if constexpr (!Operand::kColumnMajor) source_ = source_.moved(0, Operand::kStoredK);
    picks_.next_block();
  }
  // A gathered operand has one slab, so it only ever moves to the next block.
  JAXGEMM_DEVICE void move(int, int64_t) { next_block(); }

 private:
  const Walk walk_;
  Source source_;  // The window at this thread's first chunk of a row.
  Picks picks_;
};

// The fallback for when XLA passes a misaligned pointer, which is used as an UnalignedCopy is. It
// is chosen for little code and few registers, and not for speed.
template <class Tile, int kThreads>
struct SpareGatheredCopy {
  using T = typename Tile::Element;

  const int thread;

  template <class Source>
  JAXGEMM_DEVICE void issue(SharedAddress tile, SharedAddress, const Source& source) const {
    constexpr int kInner = Tile::kPanels * Tile::kPanelWidth;
#pragma unroll 1
    for (uint32_t at = thread; at < Tile::kOuter * kInner; at += kThreads) {
      const int outer = at / kInner, inner = at % kInner;
      const int pick = source.load_pick(outer);
      const bool is_inside = pick != kZeroRow && inner < source.inner_left;
      const Bits<T> bits = ptx::load_global_if<sizeof(T)>(is_inside, source.row(pick) + inner);
      ptx::store_shared(tile + Tile::offset(outer, inner), bits);
    }
  }

  template <class Source>
  JAXGEMM_DEVICE void settle(SharedAddress, SharedAddress, const Source&) const {}
};

}  // namespace jaxgemm
