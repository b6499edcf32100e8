// Split-K's second pass: adds the float32 partial sums in a fixed order, and rounds once.
#pragma once

#include "jaxgemm/kernel/chunk_grid.cuh"
#include "jaxgemm/ptx/convert.cuh"
#include "jaxgemm/ptx/memory.cuh"
#include "jaxgemm/ptx/thread.cuh"
#include "jaxgemm/tile/element.cuh"

namespace jaxgemm {

// A thread sums one chunk of every layer of `partials`, whose lines are padded to whole chunks.
// It has kBatch loads in flight.
template <class T, int kThreads_, int kBatch>
class Reduce {
  static constexpr int kElements = kChunkElements<float>;

 public:
  static constexpr int kThreads = kThreads_;
  static constexpr int kSharedBytes = 0;

  static JAXGEMM_DEVICE void run(const ChunkGrid& grid, const GlobalTensor<const float>& partials,
                                 int splits, const GlobalTensor<T>& output) {
    const int index = ptx::block_index() * kThreads + ptx::thread_index();
    if (index >= grid.count) return;
    const Position at = grid.position(index, kElements);
    const float* const first = partials.window(at).origin;

    float sums[kElements] = {};
#pragma unroll 1
    for (int split = 0; split < splits; split += kBatch) {
      Chunk parts[kBatch] = {};
#pragma unroll
      for (int i = 0; i < kBatch; ++i) {
        if (split + i >= splits) continue;
        ptx::load_global(parts[i], first + (split + i) * partials.stack_stride[0]);
      }
#pragma unroll
      for (const Chunk& part : parts) {
#pragma unroll
        for (int i = 0; i < kElements; ++i) sums[i] += ptx::bits_to_float(part.word[i]);
      }
    }
    store(output.window(at), sums);
  }

 private:
  static JAXGEMM_DEVICE void store(const Window<T>& to, const float (&sums)[kElements]) {
    if constexpr (sizeof(T) == 2) {
      if (to.inner_left >= kElements && bytes_past_chunk(to.origin) % sizeof(uint32_t) == 0) {
        ptx::store_global(to.origin, ptx::pack<T>(sums[0], sums[1]));
        ptx::store_global(to.origin + 2, ptx::pack<T>(sums[2], sums[3]));
        return;
      }
    }
#pragma unroll
    for (int i = 0; i < kElements; ++i) {
      if (i < to.inner_left) store_rounded(to.origin + i, sums[i]);
    }
  }
};

}  // namespace jaxgemm
