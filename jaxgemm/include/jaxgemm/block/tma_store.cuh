// Sends pieces to an aligned output with TMA, which clips them at the edges and lets the warps
// move on at once.
#pragma once

#include "jaxgemm/block/piece.cuh"
#include "jaxgemm/tile/mapped_tensor.cuh"

namespace jaxgemm {

// The writers take turns through kBuffers buffers. The first of them issues and awaits the stores.
template <class Piece_, int kBuffers_>
class TmaStore {
 public:
  using Piece = Piece_;
  using Tile = typename Piece::Tile;
  using Output = MappedTensor<typename Piece::T>;
  static constexpr int kBuffers = kBuffers_;
  static constexpr int kBoxInner = Tile::kPanelWidth;
  static constexpr int kBoxOuter = Piece::kColumnMajor ? Piece::kGrain : Piece::kRows;

  JAXGEMM_DEVICE TmaStore(const Output& output, Writers<Piece> writers)
      : output_(output), writers_(writers) {
    if (is_leader()) ptx::tma_prefetch_map(output.map);
  }

  JAXGEMM_DEVICE const auto& tensor() const { return output_.tensor; }

  JAXGEMM_DEVICE bool takes(const Position&, int, int) const { return tensor().is_aligned(); }

  JAXGEMM_DEVICE SharedAddress acquire() {
    turn_ = (turn_ + 1) % kBuffers;
    if (is_leader()) ptx::tma_store_wait_read<kBuffers - 1>();
    writers_.sync();
    return buffer();
  }

  JAXGEMM_DEVICE void send(const Position& at, int width) const {
    const int lines = Piece::kColumnMajor ? width : Piece::kRows;
    const int length = Piece::kColumnMajor ? Piece::kRows : width;
    ptx::fence_proxy_async();
    writers_.sync();
    if (!is_leader()) return;
#pragma unroll
    for (int outer = 0; outer < lines; outer += kBoxOuter) {
#pragma unroll
      for (int inner = 0; inner < length; inner += kBoxInner) {
        ptx::tma_store(output_.map, output_.coordinates(at, outer, inner).at,
                       buffer() + Tile::moved(0, outer, inner), output_.policy);
      }
    }
    ptx::tma_store_commit();
  }

  // Shared memory must outlive the stores that read it.
  JAXGEMM_DEVICE void finish() const {
    if (is_leader()) ptx::tma_store_wait_read<0>();
  }

 private:
  JAXGEMM_DEVICE bool is_leader() const { return writers_.rank() == 0; }
  JAXGEMM_DEVICE SharedAddress buffer() const { return writers_.memory + turn_ * Tile::kBytes; }

  const Output& output_;
  const Writers<Piece> writers_;
  uint32_t turn_ = 0;
};

}  // namespace jaxgemm
