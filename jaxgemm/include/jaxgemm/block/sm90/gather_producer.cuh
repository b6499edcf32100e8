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
  static constexpr bool kGathers = true;

  JAXGEMM_DEVICE int arrivals_per_stage() const {
    return Base::arrivals_per_stage() + (this->operands.is_aligned() ? kWarpgroupSize : 0);
  }

  // Loads all the works of a Lookahead. The whole warpgroup calls this.
  //
  // While it loads one work, the next one's indices are on their way, and the entry of the one
  // after. A wait for one such load is a wait for all, so `advance` uses the old before any is new.
  template <class Tiles>
  JAXGEMM_DEVICE void gather(int warp, Tiles& tiles, Memory stages, Ring& ring) const {
    const int matrix = warp % B::kMatrices;
    Indices indices = load_indices(tiles.work());
    while (!tiles.is_done()) {
      const Work work = tiles.work();
      tiles.advance();
      auto copy_a = start_a(work, indices);
      auto copy_b = start_b(work, indices, matrix);
      indices = load_indices(tiles.work());
#pragma unroll 1
      for (int block = work.k_begin; block < work.k_end; ++block, ring.advance()) {
        ring.wait_empty();
        const SharedAddress a = stages.a(ring.stage), b = stages.b(ring.stage, matrix);
        if constexpr (!kIsGathered<A>) {
          if (warp == 0 && ptx::elect_one()) copy_a.issue(a, ring.full());
        } else if constexpr (!kIsGathered<B>) {
          if (warp < B::kMatrices && ptx::elect_one()) copy_b.issue(b, ring.full());
        }
        if constexpr (kIsGathered<A>) copy_a.issue(a);
        if constexpr (kIsGathered<B>) copy_b.issue(b);
        ptx::cp_async_arrive(ring.full());
        copy_a.next_block();
        copy_b.next_block();
      }
    }
  }

 private:
  // Along K, a thread loads the indices of so many blocks at a time. Two operands share registers.
  static constexpr int kIndexBatch = kIsGathered<A> && kIsGathered<B> ? 2 : 4;
  template <class Operand>
  using Copy = GatheredCopy<Operand, kWarpgroupSize, kIndexBatch, true>;

  // The indices with which each copy starts a work.
  struct Indices {
    FirstIndices a;
    FirstIndices b;
  };

  static JAXGEMM_DEVICE int thread() { return ptx::thread_index() % kWarpgroupSize; }

  JAXGEMM_DEVICE Indices load_indices(const Work& work) const {
    Indices indices{};
    if constexpr (kIsGathered<A>) {
      indices.a = Copy<A>::load_first(thread(), this->operands.a_block(work, work.k_begin));
    }
    if constexpr (kIsGathered<B>) {
      indices.b = Copy<B>::load_first(thread(), this->operands.b_block(work, work.k_begin));
    }
    return indices;
  }

  JAXGEMM_DEVICE auto start_a(const Work& work, const Indices& indices) const {
    if constexpr (kIsGathered<A>) {
      return Copy<A>(thread(), this->operands.a_block(work, work.k_begin), indices.a);
    } else {
      return this->a_copy(work, work.k_begin);
    }
  }
  JAXGEMM_DEVICE auto start_b(const Work& work, const Indices& indices, int matrix) const {
    if constexpr (kIsGathered<B>) {
      return Copy<B>(thread(), this->operands.b_block(work, work.k_begin), indices.b);
    } else {
      return this->b_copy(work, work.k_begin, matrix);
    }
  }
};

}  // namespace jaxgemm
