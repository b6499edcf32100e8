// The multiplying half of Hopper's K loop: warpgroups empty the ring into their accumulators.
#pragma once

#include "jaxgemm/block/ring.cuh"
#include "jaxgemm/ptx/thread.cuh"
#include "jaxgemm/ptx/wgmma.cuh"
#include "jaxgemm/tile/accumulator.cuh"
#include "jaxgemm/tile/descriptor.cuh"

namespace jaxgemm {

constexpr int kWgmmaRows = kWarpsPerGroup * kStripRows;

// kGroups warpgroups share a tile, each taking a run of its rows.
template <class A, class B, class Cluster, int kGroups_>
struct WgmmaConsumer {
  using T = typename A::Shared::Element;
  static constexpr int kGroups = kGroups_;
  static constexpr int kRows = A::kRows / kGroups;
  static constexpr int kArrivalsPerStage = Cluster::kSize * kGroups * kWarpsPerGroup;
  using Acc = Accumulator<kRows / kWgmmaRows, B::kRows, kWgmmaRows, B::kParts>;
  static_assert(kRows % kWgmmaRows == 0, "a warpgroup's rows must be a multiple of 64");

  const int first_row;

  JAXGEMM_DEVICE explicit WgmmaConsumer(int group) : first_row(group * kRows) {}

  JAXGEMM_DEVICE WarpOrigin origin(int warp) const {
    return {first_row + warp % kWarpsPerGroup * kStripRows, 0};
  }

  // Sets `acc` to the work's product. `on_issued` runs as soon as the last MMA is on its way.
  template <class Memory, class Callback>
  JAXGEMM_DEVICE void run(Acc& acc, const Work& work, Memory stages, Ring& ring,
                          Callback on_issued) const {
    // One block's MMAs are always queued behind another's, so the tensor cores never drain.
    Ring previous = ring;
#pragma unroll 1
    for (int block = work.k_begin; block < work.k_end; ++block) {
      ring.wait_full();
      multiply(acc, stages.a(ring.stage), stages.b(ring.stage), block > work.k_begin);
      ptx::wgmma_wait<1>();
      if (block > work.k_begin) release(previous);
      previous = ring;
      ring.advance();
    }
    on_issued();
    ptx::wgmma_wait<0>();
    pin(acc);
    release(previous);
  }

 private:
  // A tile's first MMA overwrites the accumulators, which saves clearing them.
  JAXGEMM_DEVICE void multiply(Acc& acc, SharedAddress a, SharedAddress b, bool add) const {
    pin(acc);
    ptx::wgmma_fence();
#pragma unroll
    for (int k = 0; k < A::kDepth; k += kMmaDepth) {
#pragma unroll
      for (int strip = 0; strip < Acc::kStrips; ++strip) {
        ptx::wgmma<T, T, A::kColumnMajor, B::kColumnMajor>(
            acc.values[strip], descriptor<A>(a + A::moved(0, first_row, 0), strip * kWgmmaRows, k),
            descriptor<B>(b, 0, k), add || k > 0);
      }
    }
    ptx::wgmma_commit();
  }

  // Any block of the cluster may write to this stage next, so each warp tells them all.
  static JAXGEMM_DEVICE void release(const Ring& place) {
    const int lane = ptx::thread_index() % kWarpSize;
    if constexpr (Cluster::kSize == 1) {
      if (lane == 0) ptx::mbarrier_arrive(place.empty());
    } else {
      if (lane < Cluster::kSize) ptx::mbarrier_arrive_at(place.empty(), lane);
    }
  }

  static JAXGEMM_DEVICE void pin(Acc& acc) {
#pragma unroll
    for (auto& strip : acc.values) {
#pragma unroll
      for (float& value : strip) ptx::pin(value);
    }
  }
};

}  // namespace jaxgemm
