// The plain consumer: wgmma reads both operands from shared memory, and makes the whole sum.
#pragma once

#include "jaxgemm/block/sm90/consumer.cuh"

namespace jaxgemm {

template <class A, class B, class Cluster, int kWarpgroups>
struct WgmmaConsumer : Consumer<A, B, Cluster, kWarpgroups, MmaSum<typename A::T>> {
  using Base = Consumer<A, B, Cluster, kWarpgroups, MmaSum<typename A::T>>;
  using Acc = typename Base::Acc;
  using Base::Base;

  template <class Memory, class Callback>
  JAXGEMM_DEVICE void run(Acc& acc, const Work& work, Memory stages, Ring& ring,
                          Callback on_issued) const {
    // One block's MMAs are always queued behind another's, so the tensor cores never drain.
    Ring previous = ring;
#pragma unroll 1
    for (int block = work.k_begin; block < work.k_end; ++block) {
      this->acquire(ring);
      multiply_block(acc, stages.a(ring.stage), stages.b(ring.stage), block > work.k_begin);
      ptx::wgmma_wait<1>();
      if (block > work.k_begin) this->release(previous);
      previous = ring;
      ring.advance();
    }
    on_issued();
    ptx::wgmma_wait<0>();
    pin(acc.values);
    this->release(previous);
  }

  // Where a ragged group ends above this warpgroup's rows, it leaves the tensor cores to the other.
  JAXGEMM_DEVICE bool skip(const Work& work, Ring& ring) const {
    if constexpr (!A::kRagged || A::kColumnMajor || kWarpgroups == 1) return false;
    if (ptx::broadcast(work.row + this->first_row < work.outer_limit)) return false;
#pragma unroll 1
    for (int block = work.k_begin; block < work.k_end; ++block, ring.advance()) {
      ring.wait_full();
      ptx::sync_warp();  // A lane that fell a lap behind would miss the barrier's phase.
      this->release(ring);
    }
    return true;
  }

 private:
  // A tile's first MMA overwrites the accumulators, which saves clearing them.
  JAXGEMM_DEVICE void multiply_block(Acc& acc, SharedAddress a, SharedAddress b, bool add) const {
    pin(acc.values);
    ptx::wgmma_fence();
#pragma unroll
    for (int k = 0; k < A::kK; k += kMmaK<typename A::T>) {
#pragma unroll
      for (int strip = 0; strip < Acc::kStrips; ++strip) {
        this->multiply(acc.values[strip], a, b, strip, k, add || k > 0);
      }
    }
    ptx::wgmma_commit();
  }
};

}  // namespace jaxgemm
