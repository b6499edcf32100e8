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
#include "jaxgemm/tile/copy/chunk.cuh"
#include "jaxgemm/tile/copy/chunk_walk.cuh"
#include "jaxgemm/tile/global_tensor.cuh"

namespace jaxgemm {

template <class Tile>
constexpr int kOverhangBytes = Tile::kPanels * Tile::kOuter * kChunkBytes;

// kBatch is how many chunks a thread moves at a time. Each costs it eight registers. kRoundsToTf32
// rounds floats as TMA does, so that a result's bits do not depend on its operands' alignment.
template <class Tile, int kThreads, int kBatch, bool kRoundsToTf32 = false>
struct UnalignedCopy {
  using T = typename Tile::Element;
  using Walk = ChunkWalk<Tile, kThreads>;

  const Walk walk;

  JAXGEMM_DEVICE explicit UnalignedCopy(int thread) : walk(thread) {}

  // Whatever lies outside the matrix becomes zero.
  JAXGEMM_DEVICE void issue(SharedAddress tile, SharedAddress overhang,
                            const Window<const T>& source) const {
    const int shift = shift_of(source);
    // From the aligned start of this thread's first line.
    const Window<const T> lines{source.origin + (walk.line * source.stride - shift), source.stride,
                                min_of(source.outer_left, Tile::kOuter) - walk.line,
                                min_of(source.inner_left, Tile::kInner)};
#pragma unroll kBatch
    for (int step = 0; step < Walk::kSteps; ++step) {
      if (walk.has(step)) copy(tile + walk.offset(step), lines, shift, step, walk.inner());
    }
    // The lanes of a line take the overhangs of different steps, so that one copy does for many.
#pragma unroll 1
    for (int first = 0; first < Walk::kSteps; first += Walk::kChunksPerLine) {
      const int step = first + walk.chunk;
      if (step >= Walk::kSteps || !walk.has(step)) continue;
      copy(overhang + overhang_offset(step), lines, shift, step, Tile::kPanelWidth);
    }
  }

  // Slides each line into place. The whole warp calls this, once each lane has awaited its copies.
  JAXGEMM_DEVICE void settle(SharedAddress tile, SharedAddress overhang,
                             const Window<const T>& source) const {
    const int shift_bytes = shift_of(source) * sizeof(T);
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
        ptx::store_shared(tile + walk.offset(first + i),
                          rounded(straddle(low[i], high[i], shift_bytes)));
      }
    }
  }

 private:
  static JAXGEMM_DEVICE Chunk rounded(Chunk chunk) {
    if constexpr (kRoundsToTf32 && kIsSame<T, float>) {
#pragma unroll
      for (uint32_t& word : chunk.word) word = ptx::round_to_tf32<true>(word);
    }
    return chunk;
  }

  // The elements between a line's start and the chunk boundary below it. A thread's lines are
  // whole chunks apart, so all of them have the same shift.
  JAXGEMM_DEVICE int shift_of(const Window<const T>& source) const {
    static_assert(Walk::kLinesPerStep % kChunkElements<T> == 0);
    return bytes_past_chunk(source.moved(walk.line, 0).origin) / sizeof(T);
  }

  // Copies the aligned chunk that lies `inner` elements into a step's line.
  static JAXGEMM_DEVICE void copy(SharedAddress to, const Window<const T>& lines, int shift,
                                  int step, int inner) {
    const Window<const T> line = lines.moved(Walk::outer_of(step), Walk::inner_of(step));
    const int left = line.inner_left > 0 ? shift + min_of(line.inner_left, Tile::kPanelWidth) : 0;
    const int bytes = clamp(left - inner, kChunkElements<T>) * sizeof(T);
    ptx::cp_async(to, line.origin + inner, line.outer_left > 0 ? bytes : 0);
  }

  JAXGEMM_DEVICE bool has(int step) const {
    return (Walk::kSteps % kBatch == 0 || step < Walk::kSteps) && walk.has(step);
  }
  JAXGEMM_DEVICE bool ends_line() const { return walk.chunk == Walk::kChunksPerLine - 1; }
  JAXGEMM_DEVICE uint32_t overhang_offset(uint32_t step) const {
    const int panel = step / Walk::kStepsPerPanel;
    return (panel * Tile::kOuter + walk.line + Walk::outer_of(step)) * kChunkBytes;
  }
};

}  // namespace jaxgemm
