// Sends pieces to any output with ordinary stores: lines may start anywhere and end at an edge.
#pragma once

#include "jaxgemm/block/piece.cuh"
#include "jaxgemm/tile/chunk.cuh"
#include "jaxgemm/tile/global_tensor.cuh"

namespace jaxgemm {

template <class Piece>
struct ClippedStore {
  using T = typename Piece::T;
  using Tile = typename Piece::Tile;
  using Bits = Choose<sizeof(T) == 2, uint16_t, uint32_t>;
  static constexpr int kElements = kChunkElements<T>;
  static constexpr int kLanesPerLine = Tile::kInner / kElements;
  static_assert(kLanesPerLine >= kElements, "a line's ragged ends need a lane for each element");

  const GlobalTensor<T>& output;
  const Writers<Piece> writers;

  JAXGEMM_DEVICE SharedAddress acquire() const {
    writers.sync();
    return writers.memory;
  }

  JAXGEMM_DEVICE void send(const Position& at, int width) const {
    const Window<T> to = output.window(at);
    const int lines = min_of(to.outer_left, Piece::kColumnMajor ? width : Piece::kRows);
    const int length = clamp(to.inner_left, Piece::kColumnMajor ? Piece::kRows : width);
    writers.sync();
#pragma unroll 1
    for (int line = writers.rank() / kLanesPerLine; line < lines;
         line += Piece::kThreads / kLanesPerLine) {
      send_line(to.moved(line, 0).origin, line, length);
    }
  }

  // A line goes out as the aligned chunks that fit in it, and only its ends element by element.
  JAXGEMM_DEVICE void send_line(T* start, int line, int length) const {
    const int head_bytes = -bytes_past_chunk(start) & (kChunkBytes - 1);
    const int head = min_of(head_bytes / int{sizeof(T)}, length);
    const int tail = length - ((length - head) & (kElements - 1));
    const int lane = writers.rank() % kLanesPerLine;
    const int inner = lane * kElements;
    const bool has_chunk = head + inner < tail;
    const bool has_head = lane < head;
    const bool has_tail = tail + lane < length;

    // All loads come first, so that their latencies overlap.
    Chunk low{}, high{};
    Bits first{}, last{};
    if (has_chunk) load(low, line, inner);
    if (has_chunk && head > 0) load(high, line, inner + kElements);
    if (has_head) load(first, line, lane);
    if (has_tail) load(last, line, tail + lane);
    if (has_chunk) ptx::store_global(start + head + inner, straddle(low, high, head_bytes));
    if (has_head) ptx::store_global(start + lane, first);
    if (has_tail) ptx::store_global(start + tail + lane, last);
  }

  template <class Value>
  JAXGEMM_DEVICE void load(Value& value, int line, int inner) const {
    ptx::load_shared(value, writers.memory + Tile::offset(line, inner));
  }
};

}  // namespace jaxgemm
