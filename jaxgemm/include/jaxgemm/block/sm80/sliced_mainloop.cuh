// Sliced-K: the direct loop for a long sum into a small result. A block has several slices, each a
// grid of warps with a stage of its own. They take the blocks of K in turn, so that their waits for
// memory overlap. The first slice then adds the others' sums, always in the same order.
#pragma once

#include "jaxgemm/block/sm80/direct_mainloop.cuh"

namespace jaxgemm {

// The operands must have no block scales, which are read in the order of K.
template <class Direct, int kSlices>
struct SlicedMainloop {
  using Mma = typename Direct::Mma;
  using Acc = typename Direct::Acc;
  using Memory = Stages<typename Direct::A, typename Direct::B, kSlices>;
  static constexpr int kThreads = kSlices * Direct::kThreads;

  GlobalOperands<typename Direct::A, typename Direct::B> operands;

  // Leaves the work's product in the first slice's `acc`. That slice may still be reading `stages`
  // when some of its warps return.
  JAXGEMM_DEVICE void run(Acc& acc, const Work& work, const Mma& mma, Memory stages) const {
    const int slice = ptx::thread_index() / Direct::kThreads;
    const int thread = ptx::thread_index() % Direct::kThreads;
#pragma unroll 1
    for (int block = work.k_begin + slice; block < work.k_end; block += kSlices) {
      Direct{operands}.add_block(acc, work, block, mma, {stages.a(slice)}, thread,
                                 [&] { sync_slice(slice); });
    }
    if (slice > 0) put(acc, stages.a(slice) + thread * kChunkBytes);
    ptx::sync_block();
    if (slice > 0) return;
#pragma unroll
    for (int other = 1; other < kSlices; ++other) add(acc, stages.a(other) + thread * kChunkBytes);
  }

 private:
  using Sum = MmaSum<typename Mma::TA>;
  static constexpr int kPerChunk = kChunkElements<Sum>;
  static_assert(Acc::kStrips == 1 && sizeof(Acc) * Direct::kThreads <= Memory::kStageBytes);

  static JAXGEMM_DEVICE void sync_slice(int slice) {
    if constexpr (Direct::kThreads == kWarpSize) {
      ptx::sync_warp();
    } else {
      ptx::barrier_sync(1 + slice, Direct::kThreads);
    }
  }

  // A thread's sums pass through its slice's stage, in chunks that lie beside its neighbours'.
  static JAXGEMM_DEVICE void put(const Acc& acc, SharedAddress own) {
#pragma unroll
    for (int first = 0; first < Acc::kValuesPerStrip; first += kPerChunk) {
      Chunk chunk;
#pragma unroll
      for (int i = 0; i < kPerChunk; ++i) chunk.word[i] = to_bits<Sum>(acc.values[0][first + i]);
      ptx::store_shared(own + first * sizeof(Sum) * Direct::kThreads, chunk);
    }
  }

  static JAXGEMM_DEVICE void add(Acc& acc, SharedAddress other) {
#pragma unroll
    for (int first = 0; first < Acc::kValuesPerStrip; first += kPerChunk) {
      Chunk chunk;
      ptx::load_shared(chunk, other + first * sizeof(Sum) * Direct::kThreads);
#pragma unroll
      for (int i = 0; i < kPerChunk; ++i) acc.values[0][first + i] += from_bits<Sum>(chunk.word[i]);
    }
  }
};

}  // namespace jaxgemm
