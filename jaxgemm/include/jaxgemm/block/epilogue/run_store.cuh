// Hopper's sink for a result of 16 bits whose rows are not aligned, and no longer than a tile's.
//
// A warp's strip is then one run of memory. The warp gathers it in shared memory, as far past a
// chunk as it lies in the result, and one bulk copy moves all of it but the two ends.
#pragma once

#include "jaxgemm/block/epilogue/subtile.cuh"
#include "jaxgemm/ptx/tma.cuh"
#include "jaxgemm/tile/input.cuh"

namespace jaxgemm {

// A tile has kColumns. The result must be row-major, with no gaps between its rows.
template <class T_, int kWidth, int kColumns>
struct RunStore {
  using T = T_;
  using Subtile = SubtileShape<kWidth>;
  using Writers = typename Subtile::Writers;
  struct Carry {};
  static_assert(sizeof(T) == 2);
  // The run starts anywhere within the first chunk.
  static constexpr int kBuffers =
      ceil_div(kStripRows * kColumns * sizeof(T) + kChunkBytes, kBufferBytesPerWarp);

  GlobalTensor<T> tensor;

  static JAXGEMM_DEVICE void start() {}
  // Waits until the last copy has read the buffers.
  static JAXGEMM_DEVICE void finish() { ptx::tma_store_wait_read<0>(); }

  template <class Cut, class Values>
  JAXGEMM_DEVICE void put(Carry&, Writers& writers, const Cut& cut, int subtile,
                          const Place<Writers>& place, Values neighbours) const {
    const int column = cut.column(subtile);
    const Window<T> to = tensor.window(place.position).moved(0, -column);
    const SharedAddress run = writers.buffer() + bytes_past_chunk(to.origin);
    uint32_t pairs[Subtile::kPairs];
#pragma unroll
    for (int i = 0; i < Subtile::kPairs; ++i) {
      if (value_column(2 * i) < place.width) pairs[i] = to_pair<T>(neighbours(2 * i)).bits;
    }
    if (column == 0) {
      finish();
      writers.sync();
    }
    if (tensor.is_aligned(sizeof(uint32_t))) {
      write<true>(run, column, place.width, pairs);
    } else {
      write<false>(run, column, place.width, pairs);
    }
    if (!cut.ends_strip(subtile)) return;
    ptx::fence_proxy_async();
    writers.sync();
    // In a cluster, a block's tile may lie past the last column.
    if (to.outer_left <= 0 || to.inner_left <= 0) return;
    send(to.origin, run, min_of(to.outer_left, kStripRows) * tensor.inner);
  }

 private:
  // `opaque` keeps addresses inside the loop over tiles, where they hold no registers.
  static JAXGEMM_DEVICE int lane() { return ptx::opaque(ptx::thread_index()) % kWarpSize; }

  template <bool kInPairs>
  JAXGEMM_DEVICE void write(SharedAddress run, int column, int width,
                            const uint32_t (&pairs)[Subtile::kPairs]) const {
    const int own = lane();
    const int first = column + lane_column(own);
    const int left = tensor.inner - first;
    const SharedAddress start = run + (lane_row(own) * tensor.inner + first) * sizeof(T);
#pragma unroll
    for (int i = 0; i < Subtile::kPairs; ++i) {
      const int across = value_column(2 * i);
      if (across >= width) continue;
      const SharedAddress at = start + (value_row(2 * i) * tensor.inner + across) * sizeof(T);
      if constexpr (kInPairs) {
        if (across < left) ptx::store_shared(at, pairs[i]);
      } else {
        if (across < left) ptx::store_shared(at, static_cast<uint16_t>(pairs[i]));
        if (across + 1 < left) ptx::store_shared(at + 2, static_cast<uint16_t>(pairs[i] >> 16));
      }
    }
  }

  // The elements from `head` to `tail` are whole chunks. The first lanes store those before them,
  // and the next lanes those after.
  static JAXGEMM_DEVICE void send(T* to, SharedAddress run, int length) {
    constexpr int kElements = kChunkElements<T>;
    const int own = lane();
    const int head = min_of(-run % kChunkBytes / sizeof(T), length);
    const int tail = head + ((length - head) & -kElements);
    if (own == 0 && head < tail) {
      ptx::bulk_store(to + head, run + head * sizeof(T), (tail - head) * sizeof(T));
      ptx::tma_store_commit();
    }
    const int at = own < kElements ? own : tail + own - kElements;
    if (at >= (own < kElements ? head : length)) return;
    uint16_t bits;
    ptx::load_shared(bits, run + at * sizeof(T));
    ptx::store_global(to + at, bits);
  }
};

}  // namespace jaxgemm
