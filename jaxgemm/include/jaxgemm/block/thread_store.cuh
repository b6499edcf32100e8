// Sends the pieces of the output to global memory with ordinary stores.
#pragma once

#include "jaxgemm/block/piece.cuh"
#include "jaxgemm/tile/drain.cuh"

namespace jaxgemm {

// Stores the first `width` columns of a piece, as far as they lie inside the output.
template <class Piece>
JAXGEMM_DEVICE void drain_clipped(SharedAddress tile, Window<typename Piece::T> to, int width) {
  int& columns_left = Piece::kColumnMajor ? to.outer_left : to.inner_left;
  columns_left = min_of(columns_left, width);
  Drain<typename Piece::Tile, Piece::kThreads>{tile}.clipped(to);
}

// Without kEdges, the tiles must divide M and N.
template <class Piece_, bool kEdges>
class ThreadStore {
 public:
  using Piece = Piece_;
  using Output = GlobalTensor<typename Piece::T>;
  static constexpr int kBytesPerWarp = Piece::Tile::kBytes;
  static_assert(Piece::kWarps == 1, "a warp stores its own pieces");

  JAXGEMM_DEVICE ThreadStore(const Output& output, SharedAddress memory, int warp)
      : output_(output), buffer_(memory + warp * kBytesPerWarp) {}

  JAXGEMM_DEVICE SharedAddress acquire() const {
    ptx::sync_warp();
    return buffer_;
  }

  JAXGEMM_DEVICE void send(const Position& at, int width) const {
    ptx::sync_warp();
    const auto to = output_.window(at);
    const bool inside = !kEdges || (to.outer_left >= Piece::kRows && to.inner_left >= width);
    if (inside && output_.is_aligned()) {
      Drain<typename Piece::Tile, kWarpSize>{buffer_}.whole(to, width);
    } else {
      drain_clipped<Piece>(buffer_, to, width);
    }
  }

 private:
  const Output& output_;
  const SharedAddress buffer_;
};

}  // namespace jaxgemm
