// Sends pieces to any output with ordinary stores: lines may start anywhere and end at an edge.
#pragma once

#include "jaxgemm/block/piece.cuh"
#include "jaxgemm/tile/global_tensor.cuh"

namespace jaxgemm {

// A lane moves one element at a time, so a warp's stores coalesce at any alignment. Shifting lines
// into aligned chunks would take four times the instructions, and write as many sectors.
// It holds kLines lines in registers at a time.
template <class Piece, int kLines>
struct ClippedStore {
  using T = typename Piece::T;
  using Tile = typename Piece::Tile;
  using Bits = Choose<sizeof(T) == 2, uint16_t, uint32_t>;
  static constexpr int kPerLane = Tile::kInner / kWarpSize;  // Elements of each line.

  const GlobalTensor<T>& output;
  const Writers<Piece> writers;

  JAXGEMM_DEVICE SharedAddress acquire() const {
    writers.sync();
    return writers.memory;
  }

  JAXGEMM_DEVICE void send(const Position& at, int width) const {
    Window<T> to = output.window(at);
    to.outer_left = min_of(to.outer_left, Piece::kColumnMajor ? width : Piece::kRows);
    to.inner_left = min_of(to.inner_left, Piece::kColumnMajor ? Piece::kRows : width);
    const int lane = writers.rank() % kWarpSize;
    writers.sync();
#pragma unroll 1
    for (int line = writers.rank() / kWarpSize * kLines; line < to.outer_left;
         line += Piece::kWarps * kLines) {
      send_lines(to.moved(line, lane), Tile::offset(line, lane));
    }
  }

  // From offset `start` in the tile. All loads come first, so that their latencies overlap.
  JAXGEMM_DEVICE void send_lines(Window<T> to, uint32_t start) const {
    Bits bits[kLines][kPerLane];
#pragma unroll
    for (int line = 0; line < kLines; ++line) {
#pragma unroll
      for (int i = 0; i < kPerLane; ++i) {
        if (i * kWarpSize >= to.inner_left) continue;
        const uint32_t offset = Tile::moved(start ^ Tile::offset(line, 0), 0, i * kWarpSize);
        ptx::load_shared(bits[line][i], writers.memory + offset);
      }
    }
#pragma unroll
    for (int line = 0; line < kLines; ++line, to = to.moved(1, 0)) {
#pragma unroll
      for (int i = 0; i < kPerLane; ++i) {
        if (to.outer_left <= 0 || i * kWarpSize >= to.inner_left) continue;
        ptx::store_global(to.origin + i * kWarpSize, bits[line][i]);
      }
    }
  }
};

}  // namespace jaxgemm
