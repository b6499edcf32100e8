// The multiplying half of Hopper's K loop: warpgroups empty the ring into their accumulators. This
// is the base of WgmmaConsumer, PromotingConsumer, RegisterConsumer and MmaConsumer.
//
// Their `run` sets `acc` to a work's product, and calls `on_issued` once the last MMA is issued.
#pragma once

#include "jaxgemm/block/sm90/ring.cuh"
#include "jaxgemm/ptx/thread.cuh"
#include "jaxgemm/ptx/wgmma.cuh"
#include "jaxgemm/tile/accumulator.cuh"
#include "jaxgemm/tile/descriptor.cuh"

namespace jaxgemm {

constexpr int kWgmmaRows = kWarpgroupWarps * kStripRows;
constexpr int kWidestWgmma = 256;
// A wider tile takes two instructions. The first has this many columns, in whole panels of B.
constexpr int kLeftColumns = 192;

// kWarpgroups warpgroups share a tile, each taking a run of its rows.
template <class A, class B, class Cluster, int kWarpgroups_, class Sum>
struct Consumer {
  static constexpr int kWarpgroups = kWarpgroups_;
  static constexpr int kRows = A::kRows / kWarpgroups;
  static constexpr int kArrivalsPerStage = Cluster::kSize * kWarpgroups * kWarpgroupWarps;
  using Acc = Accumulator<kRows / kWgmmaRows, B::kRows, kWgmmaRows, B::kMatrices, Sum>;
  static_assert(kRows % kWgmmaRows == 0, "a warpgroup's rows must be a multiple of 64");

  const GlobalOperands<A, B>& operands;
  const int first_row;  // The warpgroup's first row within the tile.
  const WarpOrigin origin;

  // This uses `&`, because a signed `%` would cost the widest fused tiles a register too many.
  JAXGEMM_DEVICE Consumer(const GlobalOperands<A, B>& operands, int warp)
      : operands(operands),
        first_row(warp / kWarpgroupWarps % kWarpgroups * kRows),
        origin{first_row + (warp & (kWarpgroupWarps - 1)) * kStripRows, 0} {}

  static JAXGEMM_DEVICE int lane() { return ptx::thread_index() % kWarpSize; }

  // Multiplies one step of K from shared memory. A tile too wide for one instruction takes two.
  template <class Value, int kCount>
  JAXGEMM_DEVICE void multiply(Value (&values)[kCount], SharedAddress a, SharedAddress b, int strip,
                               int k, bool add) const {
    if constexpr (2 * kCount > kWidestWgmma) {
      using Left = Value[kLeftColumns / 2];
      using Right = Value[kCount - kLeftColumns / 2];
      multiply(reinterpret_cast<Left&>(values), a, b, strip, k, add);
      multiply(reinterpret_cast<Right&>(values[kLeftColumns / 2]), a,
               b + B::moved(0, kLeftColumns, 0), strip, k, add);
    } else {
      ptx::wgmma<typename A::T, typename B::T, A::kColumnMajor, B::kColumnMajor>(
          values, descriptor<A>(a + A::moved(0, first_row, 0), strip * kWgmmaRows, k),
          descriptor<B>(b, 0, k), add);
    }
  }

  // Waits for a stage that wgmma will read. Gathered rows were written through the generic proxy.
  static JAXGEMM_DEVICE void acquire(const Ring& place) {
    place.wait_full();
    if constexpr (kIsGathered<A> || kIsGathered<B>) ptx::fence_proxy_async();
  }

  // A consumer may skip a work that has nothing for this warpgroup, and then returns true.
  static JAXGEMM_DEVICE bool skip(const Work&, Ring&) { return false; }

  // Frees a stage. Any block of the cluster may write to it next, so each warp tells them all.
  static JAXGEMM_DEVICE void release(const Ring& place) {
    if constexpr (Cluster::kSize == 1) {
      if (lane() == 0) ptx::mbarrier_arrive(place.empty());
    } else {
      if (lane() < Cluster::kSize) ptx::mbarrier_arrive_at(place.empty(), lane());
    }
  }
};

// Applies ptx::pin to an array of any rank.
template <class T, int kCount>
JAXGEMM_DEVICE void pin(T (&registers)[kCount]) {
#pragma unroll
  for (T& x : registers) {
    if constexpr (sizeof(T) > sizeof(uint32_t)) {
      jaxgemm::pin(x);
    } else {
      ptx::pin(x);
    }
  }
}

}  // namespace jaxgemm
