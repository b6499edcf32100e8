// Copies a shared tile to global memory with ordinary stores.
#pragma once

#include "jaxgemm/ptx/memory.cuh"
#include "jaxgemm/ptx/thread.cuh"
#include "jaxgemm/tile/chunk.cuh"
#include "jaxgemm/tile/global_tensor.cuh"
#include "jaxgemm/tile/shared_tile.cuh"

namespace jaxgemm {

template <class Tile, int kThreads>
struct Drain {
  using T = typename Tile::Element;
  static constexpr int kElements = kChunkElements<T>;
  static constexpr int kChunksPerLine = Tile::kInner / kElements;
  static constexpr int kLinesPerStep = kThreads / kChunksPerLine;
  static_assert(kChunksPerLine >= kElements, "a line's ragged ends need a thread per element");

  SharedAddress tile;
  uint32_t thread = ptx::thread_index() % kThreads;

  // For an aligned destination that holds all of the tile's lines, and `width` elements of each.
  JAXGEMM_DEVICE void whole(const Window<T>& destination, int width) const {
    const int inner = thread % kChunksPerLine * kElements;
    if (inner >= width) return;
#pragma unroll
    for (int first = 0; first < Tile::kOuter; first += kLinesPerStep) {
      const int line = first + thread / kChunksPerLine;
      ptx::store_global(destination.moved(line, inner).origin, load<Chunk>(line, inner));
    }
  }

  // For any destination. A line goes out as the aligned chunks that fit in it, and only its ragged
  // ends element by element.
  JAXGEMM_DEVICE void clipped(const Window<T>& destination) const {
    const int lines = min_of(destination.outer_left, Tile::kOuter);
    const int width = clamp(destination.inner_left, Tile::kInner);
    const int lane = thread % kChunksPerLine;
#pragma unroll 1
    for (int line = thread / kChunksPerLine; line < lines; line += kLinesPerStep) {
      T* const start = destination.moved(line, 0).origin;
      const int head_bytes = -bytes_past_chunk(start) & (kChunkBytes - 1);
      const int head = min_of(head_bytes / int{sizeof(T)}, width);
      const int tail = width - ((width - head) & (kElements - 1));
      const int inner = lane * kElements;
      const bool has_chunk = head + inner < tail;
      const bool has_head = lane < head;
      const bool has_tail = tail + lane < width;

      // All loads come first, so that their latencies overlap.
      Chunk low{}, high{};
      Bits first{}, last{};
      if (has_chunk) low = load<Chunk>(line, inner);
      if (has_chunk && head > 0) high = load<Chunk>(line, inner + kElements);
      if (has_head) first = load<Bits>(line, lane);
      if (has_tail) last = load<Bits>(line, tail + lane);
      if (has_chunk) ptx::store_global(start + head + inner, straddle(low, high, head_bytes));
      if (has_head) ptx::store_global(start + lane, first);
      if (has_tail) ptx::store_global(start + tail + lane, last);
    }
  }

 private:
  using Bits = Choose<sizeof(T) == 2, uint16_t, uint32_t>;

  template <class Value>
  JAXGEMM_DEVICE Value load(int line, int inner) const {
    Value value;
    ptx::load_shared(value, tile + Tile::offset(line, inner));
    return value;
  }
};

}  // namespace jaxgemm
