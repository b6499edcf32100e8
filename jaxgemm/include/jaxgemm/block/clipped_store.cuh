// Sends pieces to any result with ordinary stores: lines may start anywhere and end at an edge.
#pragma once

#include "jaxgemm/block/piece.cuh"
#include "jaxgemm/tile/global_tensor.cuh"

namespace jaxgemm {

// Stores that the writers make themselves need one buffer, which is free once all have moved on.
template <class Piece>
struct ThreadStore {
  static constexpr int kBuffers = 1;

  static JAXGEMM_DEVICE void start() {}
  static JAXGEMM_DEVICE void finish() {}
  static JAXGEMM_DEVICE SharedAddress acquire(const typename Piece::Writers& writers) {
    writers.sync();
    return writers.buffer();
  }
};

// A lane moves one Word at a time, so a warp's stores coalesce at any alignment. Shifting lines
// into aligned chunks would take four times the instructions, and write as many sectors.
// It holds kLines lines in registers at a time.
template <class Piece_, int kLines, class Word = Bits<typename Piece_::T>>
struct ClippedStore : ThreadStore<Piece_> {
  using Piece = Piece_;
  using T = typename Piece::T;
  using Tile = typename Piece::Tile;
  using Writers = typename Piece::Writers;

  GlobalTensor<T> tensor;

  JAXGEMM_DEVICE void send(const Writers& writers, const Position& at, int width) const {
    if constexpr (kPerWord > 1) {
      if (bytes_past_chunk(tensor.data) % sizeof(Word) != 0) {
        return ClippedStore<Piece, 1>{.tensor = tensor}.send(writers, at, width);
      }
    }
    const Window<T> to = Piece::clip(tensor.window(at), width);
    const int rank = ptx::opaque(writers.rank());  // Or all pieces' addresses would hold registers.
    const int inner = rank % kWarpSize * kPerWord;
    writers.sync();
#pragma unroll 1
    for (int line = rank / kWarpSize * kLines; line < to.outer_left;
         line += Piece::kWarps * kLines) {
      send_lines(to.moved(line, inner), writers.buffer(), Tile::offset(line, inner));
    }
  }

 private:
  static constexpr int kPerWord = sizeof(Word) / sizeof(T);
  static constexpr int kPerStore = kWarpSize * kPerWord;
  static constexpr int kStoresPerLine = ceil_div(Tile::kInner, kPerStore);

  // From offset `start` in the tile. All loads come first, so that their latencies overlap.
  static JAXGEMM_DEVICE void send_lines(Window<T> to, SharedAddress tile, uint32_t start) {
    Word words[kLines][kStoresPerLine];
#pragma unroll
    for (int i = 0; i < kStoresPerLine; ++i) {
      if (i * kPerStore >= to.inner_left) continue;
#pragma unroll
      for (int line = 0; line < kLines; ++line) {
        const uint32_t offset = Tile::moved(start ^ Tile::offset(line, 0), 0, i * kPerStore);
        ptx::load_shared(words[line][i], tile + offset);
      }
    }
#pragma unroll
    for (int line = 0; line < kLines; ++line, to = to.moved(1, 0)) {
#pragma unroll
      for (int i = 0; i < kStoresPerLine; ++i) {
        if (to.outer_left <= 0 || i * kPerStore >= to.inner_left) continue;
        ptx::store_global(to.origin + i * kPerStore, words[line][i]);
      }
    }
  }
};

// For the fast stores, where XLA gives them a misaligned pointer. That is rare, so this is short.
template <class Piece>
using SpareStore = ClippedStore<Piece, 1>;

}  // namespace jaxgemm
