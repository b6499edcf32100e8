// Sends the pieces of the output to global memory with TMA, which clips them at the edges and
// lets the warps move on at once. An unaligned output gets ordinary stores.
#pragma once

#include "jaxgemm/block/thread_store.cuh"
#include "jaxgemm/tile/mapped_tensor.cuh"

namespace jaxgemm {

// The threads that share a piece take turns through kBuffers buffers.
template <class Piece_, int kBuffers>
class TmaStore {
 public:
  using Piece = Piece_;
  using Tile = typename Piece::Tile;
  using Output = MappedTensor<typename Piece::T>;
  static constexpr int kBytesPerWarp = kBuffers * Tile::kBytes / Piece::kWarps;
  static constexpr int kBoxInner = Tile::kPanelWidth;
  static constexpr int kBoxOuter = Piece::kColumnMajor ? Piece::kGrain : Piece::kRows;

  // `barrier` is a named barrier that belongs to this warp's warpgroup.
  JAXGEMM_DEVICE TmaStore(const Output& output, SharedAddress memory, int warp, int barrier)
      : output_(output),
        buffers_(memory + (warp & -Piece::kWarps) * kBytesPerWarp),
        barrier_(barrier) {
    if (is_leader()) ptx::tma_prefetch_map(output.map);
  }

  JAXGEMM_DEVICE SharedAddress acquire() {
    turn_ = (turn_ + 1) % kBuffers;
    if (is_leader()) ptx::tma_store_wait_read<kBuffers - 1>();
    sync();
    return buffer();
  }

  JAXGEMM_DEVICE void send(const Position& at, int width) const {
    ptx::fence_proxy_async();
    sync();
    if (!output_.tensor.is_aligned()) {
      drain_clipped<Piece>(buffer(), output_.tensor.window(at), width);
    } else if (is_leader()) {
      issue_boxes(at, Piece::kColumnMajor ? width : Piece::kRows,
                  Piece::kColumnMajor ? Piece::kRows : width);
    }
  }

  // Shared memory must outlive the stores that read it.
  JAXGEMM_DEVICE void finish() const {
    if (is_leader()) ptx::tma_store_wait_read<0>();
  }

 private:
  static JAXGEMM_DEVICE bool is_leader() { return ptx::thread_index() % Piece::kThreads == 0; }

  JAXGEMM_DEVICE SharedAddress buffer() const { return buffers_ + turn_ * Tile::kBytes; }

  JAXGEMM_DEVICE void sync() const {
    if constexpr (Piece::kWarps == 1) {
      ptx::sync_warp();
    } else {
      ptx::barrier_sync(barrier_, Piece::kThreads);
    }
  }

  JAXGEMM_DEVICE void issue_boxes(const Position& at, int lines, int line_width) const {
#pragma unroll
    for (int outer = 0; outer < Tile::kOuter; outer += kBoxOuter) {
#pragma unroll
      for (int inner = 0; inner < Tile::kInner; inner += kBoxInner) {
        if (outer >= lines || inner >= line_width) continue;
        ptx::tma_store(output_.map, output_.coordinates(at, outer, inner).at,
                       buffer() + Tile::moved(0, outer, inner));
      }
    }
    ptx::tma_store_commit();
  }

  const Output& output_;
  const SharedAddress buffers_;
  const int barrier_;
  uint32_t turn_ = 0;
};

}  // namespace jaxgemm
