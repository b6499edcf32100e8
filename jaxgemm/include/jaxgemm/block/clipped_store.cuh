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

// A lane moves one element at a time, so a warp's stores coalesce at any alignment. Shifting lines
// into aligned chunks would take four times the instructions, and write as many sectors.
// It holds kLines lines in registers at a time.
template <class Piece_, int kLines>
struct ClippedStore : ThreadStore<Piece_> {
  using Piece = Piece_;
  using T = typename Piece::T;
  using Tile = typename Piece::Tile;
  using Writers = typename Piece::Writers;
  static constexpr int kPerLane = Tile::kInner / kWarpSize;  // Elements of each line.

  GlobalTensor<T> tensor;

  JAXGEMM_DEVICE void send(const Writers& writers, const Position& at, int width) const {
    const Window<T> to = Piece::clip(tensor.window(at), width);
    const int rank = ptx::opaque(writers.rank());  // Or all pieces' addresses would hold registers.
    const int lane = rank % kWarpSize;
    writers.sync();
#pragma unroll 1
    for (int line = rank / kWarpSize * kLines; line < to.outer_left;
         line += Piece::kWarps * kLines) {
      send_lines(to.moved(line, lane), writers.buffer(), Tile::offset(line, lane));
    }
  }

 private:
  // From offset `start` in the tile. All loads come first, so that their latencies overlap.
  static JAXGEMM_DEVICE void send_lines(Window<T> to, SharedAddress tile, uint32_t start) {
    Bits<T> bits[kLines][kPerLane];
#pragma unroll
    for (int line = 0; line < kLines; ++line) {
#pragma unroll
      for (int i = 0; i < kPerLane; ++i) {
        const uint32_t offset = Tile::moved(start ^ Tile::offset(line, 0), 0, inner(to, line, i));
        if (inner(to, line, i) < to.inner_left) ptx::load_shared(bits[line][i], tile + offset);
      }
    }
#pragma unroll
    for (int line = 0; line < kLines; ++line) {
#pragma unroll
      for (int i = 0; i < kPerLane; ++i) {
        const Window<T> element = to.moved(line, inner(to, line, i));
        if (element.outer_left > 0 && element.inner_left > 0) {
          ptx::store_global(element.origin, bits[line][i]);
        }
      }
    }
  }

  // How far the lane's i-th store lies from its first element of a line. L2 is slow to write part
  // of a sector, so two stores divide a line by address and not at its middle: only its two ends
  // are then partial.
  static JAXGEMM_DEVICE int inner(const Window<T>& to, int line, int i) {
    static_assert(kPerLane == 1 || kPerLane == 2);
#ifdef NOSWAP
    return i * kWarpSize;
#endif
    const uint32_t first = reinterpret_cast<uint64_t>(to.moved(line, 0).origin) / sizeof(T);
    return kPerLane == 1 ? 0 : (first ^ i * kWarpSize) & kWarpSize;
  }
};

// For the fast stores, where XLA gives them a misaligned pointer. That is rare, so this is short.
template <class Piece>
using SpareStore = ClippedStore<Piece, 1>;

}  // namespace jaxgemm
