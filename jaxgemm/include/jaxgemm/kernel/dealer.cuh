// A dealer decides which of a scheduler's tiles each cluster of a persistent kernel takes.
//
// A dealer gives every thread of a cluster a Cursor, and all of those run through the same rising
// indices. The first that is past the scheduler's end is the last. One thread of each block, which
// must be one that fills the ring, is its leader. Producers `start` a cursor, and consumers
// `follow` with one, in whole warps.
#pragma once

#include "jaxgemm/block/cluster.cuh"
#include "jaxgemm/ptx/mbarrier.cuh"
#include "jaxgemm/ptx/memory.cuh"
#include "jaxgemm/ptx/thread.cuh"

namespace jaxgemm {

// Deals the tiles in advance, round and round. That costs nothing, but a cluster that has to wait
// for an SM still has its whole share to do when the others have finished.
template <class Cluster>
struct StaticDealer {
  static constexpr bool kIsDynamic = false;
  static constexpr int kSharedBytes = 0;

  struct Cursor {
    int index;

    JAXGEMM_DEVICE bool is_first() const { return index == Cluster::index(); }
    JAXGEMM_DEVICE int peek() const { return index + Cluster::count(); }
    JAXGEMM_DEVICE void advance() { index = peek(); }
  };

  static JAXGEMM_DEVICE void set_up(SharedAddress) {}
  static JAXGEMM_DEVICE Cursor start(SharedAddress, bool) { return {Cluster::index()}; }
  static JAXGEMM_DEVICE Cursor follow(SharedAddress) { return {Cluster::index()}; }
};

// Clusters claim tiles from a counter as they go, so those that run do the work of any that wait.
// The first block's leader claims, and posts each index to a queue in every block's shared memory.
// It claims one tile ahead, so that the counter's answer arrives while it loads.
template <class Cluster, int kStages>
struct DynamicDealer {
  static constexpr bool kIsDynamic = true;
  // No slot needs to be handed back. The ring keeps the leader within kStages tiles of the consumer
  // whose turn it is, the other consumer is at most one tile further behind, and a leader that
  // gathers is two further ahead.
  static constexpr uint32_t kSlots = 16;
  static_assert(kSlots >= kStages + 4);
  static constexpr int kSlotBytes = 2 * ptx::kMbarrierBytes;  // A slot is a barrier and an index.
  static constexpr int kSharedBytes = kSlots * kSlotBytes;

  uint32_t* counter;  // The count of claimed tiles, which starts at zero.

  class Cursor {
   public:
    int index;

    JAXGEMM_DEVICE Cursor(uint32_t* counter, SharedAddress queue, bool claims, bool follows)
        : counter_(counter), queue_(queue), claims_(claims), follows_(follows) {
      if (claims_) claimed_ = ptx::atomic_increment(counter_);
      advance();
    }

    JAXGEMM_DEVICE bool is_first() const { return taken_ == 1; }

    // Waits until the leader has started all loads of the present tile. In a consumer's warp, only
    // the lane that frees the leader's stages reads, as that is what precedes a slot's reuse.
    JAXGEMM_DEVICE int peek() const {
      uint32_t next = 0;
      ptx::mbarrier_wait(barrier(), taken_ / kSlots % 2);
      if (!follows_ || ptx::thread_index() % kWarpSize == 0) ptx::load_shared(next, word());
      return follows_ ? ptx::broadcast(next) : next;
    }

    JAXGEMM_DEVICE void advance() {
      if (claims_) {
        post(claimed_);
        claimed_ = ptx::atomic_increment(counter_);
      }
      index = peek();
      ++taken_;
    }

   private:
    JAXGEMM_DEVICE SharedAddress barrier() const { return queue_ + taken_ % kSlots * kSlotBytes; }
    JAXGEMM_DEVICE SharedAddress word() const { return barrier() + ptx::kMbarrierBytes; }

    JAXGEMM_DEVICE void post(uint32_t next) const {
      ptx::store_shared(word(), next);
      ptx::mbarrier_arrive(barrier());
#pragma unroll
      for (int rank = 1; rank < Cluster::kSize; ++rank) {
        ptx::store_and_arrive_at(word(), next, barrier(), rank);
      }
    }

    uint32_t* const counter_;
    const SharedAddress queue_;
    const bool claims_;
    const bool follows_;
    uint32_t claimed_ = 0;
    uint32_t taken_ = 0;
  };

  // Initialises the queue. The whole block calls this before the cluster synchronises.
  static JAXGEMM_DEVICE void set_up(SharedAddress queue) {
    if (const uint32_t slot = ptx::thread_index(); slot < kSlots) {
      ptx::mbarrier_init(queue + slot * kSlotBytes, 1);
      ptx::mbarrier_fence_init();
    }
  }

  JAXGEMM_DEVICE Cursor start(SharedAddress queue, bool is_leader) const {
    return {counter, queue, is_leader && Cluster::row() == 0 && Cluster::column() == 0, false};
  }
  JAXGEMM_DEVICE Cursor follow(SharedAddress queue) const { return {counter, queue, false, true}; }
};

}  // namespace jaxgemm
