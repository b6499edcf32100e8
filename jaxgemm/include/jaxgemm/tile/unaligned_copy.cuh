// Fills a shared tile from a matrix whose lines start anywhere, which neither cp.async nor TMA can
// do alone.
//
// `issue` copies the aligned chunks that cover each line. That is one chunk more than the line has
// room for: the last goes to a side buffer, the overhang. Once they have landed, `settle` slides
// each line into place. No register waits on global memory, so the pipeline can be as deep as ever.
#pragma once

#include "jaxgemm/ptx/cp_async.cuh"
#include "jaxgemm/ptx/memory.cuh"
#include "jaxgemm/ptx/thread.cuh"
#include "jaxgemm/tile/chunk.cuh"
#include "jaxgemm/tile/chunk_walk.cuh"
#include "jaxgemm/tile/global_tensor.cuh"

namespace jaxgemm {

template <class Tile>
constexpr int kOverhangBytes = Tile::kPanels * Tile::kOuter * kChunkBytes;

// kBatch is how many chunks a thread moves at a time. Each costs it eight registers.
template <class Tile, int kThreads, int kBatch>
struct UnalignedCopy {
  using T = typename Tile::Element;
  using Walk = ChunkWalk<Tile, kThreads>;

  const Walk walk;

  JAXGEMM_DEVICE explicit UnalignedCopy(int thread) : walk(thread) {}

  // Whatever lies outside the matrix becomes zero.
  JAXGEMM_DEVICE void issue(SharedAddress tile, SharedAddress overhang,
                            const Window<const T>& source) const {
    const int shift = shift_of(source);
    const Window<const T> mine = source.moved(walk.line, walk.inner() - shift / int{sizeof(T)});
    const int width = min_of(source.inner_left, Tile::kInner);
#pragma unroll kBatch
    for (int step = 0; step < Walk::kSteps; ++step) {
      if (!walk.has(step)) continue;
      const Window<const T> from = mine.moved(Walk::outer_of(step), Walk::inner_of(step));
      const int elements = clamp(width - Walk::inner_of(step), Tile::kPanelWidth);
      const bool inside = from.outer_left > 0 && elements > 0;
      const int bytes_left = inside ? shift + (elements - walk.inner()) * int{sizeof(T)} : 0;
      ptx::cp_async(tile + walk.offset(step), from.origin, clamp(bytes_left, kChunkBytes));
      if (ends_line()) {
        ptx::cp_async(overhang + overhang_offset(step), from.origin + kChunkElements<T>,
                      max_of(bytes_left - kChunkBytes, 0));
      }
    }
  }

  // The whole warp calls this, after each lane has waited for its own copies.
  JAXGEMM_DEVICE void settle(SharedAddress tile, SharedAddress overhang,
                             const Window<const T>& source) const {
    const int shift = shift_of(source);
    const uint32_t neighbour = Tile::offset(walk.line, walk.inner() + kChunkElements<T>);
    ptx::sync_warp();
#pragma unroll 1
    for (int first = 0; first < Walk::kSteps; first += kBatch) {
      Chunk low[kBatch], high[kBatch];
#pragma unroll
      for (int i = 0; i < kBatch; ++i) {
        const int step = first + i;
        if (!has(step)) continue;
        const uint32_t next = Tile::moved(neighbour, Walk::outer_of(step), Walk::inner_of(step));
        ptx::load_shared(low[i], tile + walk.offset(step));
        ptx::load_shared(high[i], ends_line() ? overhang + overhang_offset(step) : tile + next);
      }
      ptx::sync_warp();  // A chunk is read by two lanes, and overwritten by one of them.
#pragma unroll
      for (int i = 0; i < kBatch; ++i) {
        if (!has(first + i)) continue;
        ptx::store_shared(tile + walk.offset(first + i), straddle(low[i], high[i], shift));
      }
    }
  }

 private:
  // A thread's lines are multiples of 8 apart, so all of them have the same shift.
  JAXGEMM_DEVICE int shift_of(const Window<const T>& source) const {
    return bytes_past_chunk(source.moved(walk.line, 0).origin);
  }
  JAXGEMM_DEVICE bool has(int step) const {
    return (Walk::kSteps % kBatch == 0 || step < Walk::kSteps) && walk.has(step);
  }
  JAXGEMM_DEVICE bool ends_line() const { return walk.chunk == Walk::kChunksPerLine - 1; }
  JAXGEMM_DEVICE uint32_t overhang_offset(int step) const {
    const int panel = step / Walk::kStepsPerPanel;
    return (panel * Tile::kOuter + walk.line + Walk::outer_of(step)) * kChunkBytes;
  }
};

}  // namespace jaxgemm
