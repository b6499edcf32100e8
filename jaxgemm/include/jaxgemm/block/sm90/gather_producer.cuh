// Hopper's producer for gathered operands, which TMA cannot load.
#pragma once

#include "jaxgemm/block/sm90/tma_producer.cuh"
#include "jaxgemm/tile/copy/gathered.cuh"

namespace jaxgemm {

// The whole warpgroup copies a gathered tile with cp.async, and one thread drives TMA for any other
// tile. A thread never waits for its copies: they arrive at the stage's barrier as they land, and
// the consumers fence them. Each block of a cluster gathers for itself.
template <class A, class B, class Cluster, int kStageCount, int kBatch>
struct GatherProducer : TmaProducer<A, B, Cluster, kStageCount, kBatch> {
  using Base = TmaProducer<A, B, Cluster, kStageCount, kBatch>;
  using Memory = typename Base::Memory;

  JAXGEMM_DEVICE int arrivals_per_stage() const {
    return Base::arrivals_per_stage() + (this->operands.is_aligned() ? kWarpgroupSize : 0);
  }

  static JAXGEMM_DEVICE bool loads_aligned(int) { return true; }
  static JAXGEMM_DEVICE bool leads_aligned(int) { return ptx::thread_index() == 0; }

  JAXGEMM_DEVICE void load_aligned(int warp, const Work& work, Memory stages, Ring& ring) const {
    const int matrix = warp % B::kMatrices;
    auto copy_a = start_a(work);
    auto copy_b = start_b(work, matrix);
#pragma unroll 1
    for (int block = work.k_begin; block < work.k_end; ++block, ring.advance()) {
      ring.wait_empty();
      const SharedAddress a = stages.a(ring.stage), b = stages.b(ring.stage, matrix);
      if constexpr (!kIsGathered<A>) {
        if (warp == 0 && ptx::elect_one()) copy_a.issue(a, ring.full());
      } else if constexpr (!kIsGathered<B>) {
        if (warp < B::kMatrices && ptx::elect_one()) copy_b.issue(b, ring.full());
      }
      if constexpr (kIsGathered<A>) copy_a.issue(true, a);
      if constexpr (kIsGathered<B>) copy_b.issue(true, b);
      ptx::cp_async_arrive(ring.full());
      copy_a.next_block();
      copy_b.next_block();
    }
  }

 private:
  // Along K, a thread loads the indices of so many blocks at a time. Two operands share registers.
  static constexpr int kIndexBatch = kIsGathered<A> && kIsGathered<B> ? 2 : 4;
  template <class Operand>
  using Copy = GatheredCopy<Operand, kWarpgroupSize, kIndexBatch, true>;

  static JAXGEMM_DEVICE int thread() { return ptx::thread_index() % kWarpgroupSize; }

  JAXGEMM_DEVICE auto start_a(const Work& work) const {
    if constexpr (kIsGathered<A>) {
      return Copy<A>(thread(), this->operands.a_block(work, work.k_begin));
    } else {
      return this->a_copy(work, work.k_begin);
    }
  }
  JAXGEMM_DEVICE auto start_b(const Work& work, int matrix) const {
    if constexpr (kIsGathered<B>) {
      return Copy<B>(thread(), this->operands.b_block(work, work.k_begin));
    } else {
      return this->b_copy(work, work.k_begin, matrix);
    }
  }
};

}  // namespace jaxgemm
