// Sends pieces to the inside of an aligned output, a chunk a lane.
#pragma once

#include "jaxgemm/block/piece.cuh"
#include "jaxgemm/tile/global_tensor.cuh"

namespace jaxgemm {

// Without kEdges, the tiles must divide M and N.
template <class Piece_, bool kEdges>
class VectorStore {
 public:
  using Piece = Piece_;
  using Output = GlobalTensor<typename Piece::T>;
  static constexpr int kBuffers = 1;
  static_assert(!Piece::kColumnMajor);

  JAXGEMM_DEVICE VectorStore(const Output& output, Writers<Piece> writers)
      : output_(output), writers_(writers) {}

  JAXGEMM_DEVICE const Output& tensor() const { return output_; }

  JAXGEMM_DEVICE bool takes(const Position& at, int rows, int columns) const {
    const bool inside = at.outer + rows <= output_.outer && at.inner + columns <= output_.inner;
    return (!kEdges || inside) && output_.is_aligned();
  }

  JAXGEMM_DEVICE SharedAddress acquire() const {
    writers_.sync();
    return writers_.memory;
  }

  JAXGEMM_DEVICE void send(const Position& at, int width) const {
    constexpr int kElements = kChunkElements<typename Piece::T>;
    constexpr int kLanesPerLine = Piece::kWidth / kElements;
    const int inner = writers_.rank() % kLanesPerLine * kElements;
    writers_.sync();
    if (inner >= width) return;
#pragma unroll
    for (int first = 0; first < Piece::kRows; first += Piece::kThreads / kLanesPerLine) {
      const int line = first + writers_.rank() / kLanesPerLine;
      Chunk chunk;
      ptx::load_shared(chunk, writers_.memory + Piece::Tile::offset(line, inner));
      ptx::store_global(output_.window(at).moved(line, inner).origin, chunk);
    }
  }

  JAXGEMM_DEVICE void finish() const {}

 private:
  const Output& output_;
  const Writers<Piece> writers_;
};

}  // namespace jaxgemm
