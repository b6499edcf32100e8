// Split-K within a cluster: blocks that each took a segment of a tile's K add up their
// accumulators.
//
// A segment is a block's last work, so its stages are free to receive the others' accumulators.
// Each consumer's share of the tile has one owner, which adds the segments in the order of K and
// goes on to the epilogue. That takes no scratch, no counter and no second kernel.
#pragma once

#include "jaxgemm/ptx/mbarrier.cuh"
#include "jaxgemm/ptx/memory.cuh"
#include "jaxgemm/ptx/thread.cuh"
#include "jaxgemm/tile/values/words.cuh"

namespace jaxgemm {

// The cluster has kSegments blocks, and a block's rank is the number of its segment. With one
// segment, no work is a segment.
template <class Consumer, int kSegments>
struct ClusterSum {
  using Acc = typename Consumer::Acc;
  static constexpr int kSharedBytes = kSegments > 1 ? ptx::kMbarrierBytes : 0;
  // A thread's values travel in chunks, and the same chunks of all threads lie side by side.
  static constexpr int kChunkValues = kChunkBytes / sizeof(uint32_t);
  static constexpr int kChunksPerStrip = Acc::kValuesPerStrip / kChunkValues;
  static constexpr int kChunks = Acc::kStrips * kChunksPerStrip;
  static constexpr int kPitch = kWarpgroupSize * kChunkBytes;
  static constexpr int kInboxBytes = (kSegments - 1) * kChunks * kPitch;

  SharedAddress inbox;
  SharedAddress barrier;  // It opens once the inbox is full.
  int owner;              // The first consumer's share goes to rank 0, and the second's to rank 1.

  // One thread calls this before the block synchronises.
  static JAXGEMM_DEVICE void set_up(SharedAddress barrier) {
    if constexpr (kSegments > 1) {
      ptx::mbarrier_init(barrier, 1);
      ptx::mbarrier_fence_init();
      ptx::mbarrier_arrive_expecting(barrier, kInboxBytes);
    }
  }

  JAXGEMM_DEVICE bool is_owner() const { return rank() == owner; }

  // Leaves the whole sum in the owner's `acc`. Every thread of the cluster calls this or exits.
  JAXGEMM_DEVICE void run(Acc& acc) const {
    ptx::cluster_arrive();
    ptx::cluster_wait();
    if (is_owner()) {
      receive(acc);
    } else {
      send(acc);
    }
  }

 private:
  static JAXGEMM_DEVICE int rank() { return uint32_t(ptx::block_index()) % kSegments; }

  static JAXGEMM_DEVICE auto* values(Acc& acc, int chunk) {
    return &acc.values[chunk / kChunksPerStrip][chunk % kChunksPerStrip * kChunkValues];
  }
  JAXGEMM_DEVICE SharedAddress place(int sender) const {
    return inbox + sender * kChunks * kPitch + ptx::thread_index() % kWarpgroupSize * kChunkBytes;
  }

  JAXGEMM_DEVICE void send(Acc& acc) const {
    const SharedAddress first = ptx::in_block(place(rank() - (rank() > owner)), owner);
    const SharedAddress full = ptx::in_block(barrier, owner);
#pragma unroll
    for (int chunk = 0; chunk < kChunks; ++chunk) {
      ptx::send_chunk(first + chunk * kPitch, values(acc, chunk), full);
    }
  }

  // The owner's own segment is the first or the second, and those two commute.
  JAXGEMM_DEVICE void receive(Acc& acc) const {
    ptx::mbarrier_wait(barrier, 0);
#pragma unroll
    for (int sender = 0; sender < kSegments - 1; ++sender) {
#pragma unroll
      for (int chunk = 0; chunk < kChunks; ++chunk) {
        Chunk theirs;
        ptx::load_shared(theirs, place(sender) + chunk * kPitch);
        add(values(acc, chunk), theirs);
      }
    }
  }

  template <class Sum>
  static JAXGEMM_DEVICE void add(Sum* sums, const Chunk& chunk) {
#pragma unroll
    for (int i = 0; i < kChunkValues; ++i) sums[i] += element_in<Sum>(chunk.word, i);
  }
};

}  // namespace jaxgemm
