// The consumer for an A that wgmma cannot read as it is: weights, or column-major floats. Each warp
// makes its fragments in registers, half a block at a time, while the half before is multiplied.
#pragma once

#include "jaxgemm/block/consumer.cuh"
#include "jaxgemm/tile/weight_reader.cuh"

namespace jaxgemm {

template <class A, class B, class Cluster, int kGroups>
struct RegisterConsumer : Consumer<A, B, Cluster, kGroups, float> {
  using Base = Consumer<A, B, Cluster, kGroups, float>;
  using Acc = typename Base::Acc;
  using Base::Base;

  template <class Memory, class Callback>
  JAXGEMM_DEVICE void run(Acc& acc, const Work& work, Memory stages, Ring& ring,
                          Callback on_issued) const {
    const int lane = this->lane();
    const ScaleReader<A, 2 * Acc::kStrips> scales(this->operands.a_scales, work, [&](int i) {
      return work.row + this->origin.row + i / 2 * kWgmmaRows + Weights::row_of(lane, i % 2);
    });
    auto next_scales = scales.load(work.k_begin);

    Half halves[2];
    Ring previous = ring;
#pragma unroll 1
    for (int block = work.k_begin; block < work.k_end; ++block) {
      const auto block_scales = next_scales;
      next_scales = scales.load(block + 1);
      ring.wait_full();
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        read(halves[half], stages.a(ring.stage), half * kHalfDepth, block_scales);
        multiply_half(acc, halves[half], stages.b(ring.stage), half * kHalfDepth,
                      block > work.k_begin);
        ptx::wgmma_wait<1>();  // The other half's registers are free.
        if (half == 0 && block > work.k_begin) this->release(previous);
      }
      previous = ring;
      ring.advance();
    }
    on_issued();
    ptx::wgmma_wait<0>();
    pin(acc.values);
    this->release(previous);
    if constexpr (kInterleaved) undo_interleaving(acc, lane);
  }

 private:
  using T = typename B::T;
#ifdef NO_INTERLEAVE
  static constexpr bool kInterleaved = false;
#else
  static constexpr bool kInterleaved = A::kColumnMajor && !kIsSame<typename A::T, T>;
#endif
  using Weights = WeightReader<A, T, false, kInterleaved>;
  using Reader = FragmentReader<A, T, false, kInterleaved>;
  static constexpr int kHalfDepth = A::kDepth / 2;
  static constexpr int kSteps = kHalfDepth / kMmaDepth<T>;
  using Half = Fragment[Acc::kStrips][kSteps];

  template <class Scales>
  JAXGEMM_DEVICE void read(Half& half, SharedAddress a, int first_k, const Scales& scales) const {
    typename Reader::Loaded loaded[Acc::kStrips][kSteps];
#pragma unroll
    for (int strip = 0; strip < Acc::kStrips; ++strip) {
#pragma unroll
      for (int step = 0; step < kSteps; ++step) {
        loaded[strip][step] = reader(strip).load(a, 0, first_k + step * kMmaDepth<T>);
      }
    }
#pragma unroll
    for (int strip = 0; strip < Acc::kStrips; ++strip) {
#pragma unroll
      for (int step = 0; step < kSteps; ++step) {
        const int k = first_k + step * kMmaDepth<T>;
        half[strip][step] = reader(strip).finish(
            loaded[strip][step], {scales.at(2 * strip, k), scales.at(2 * strip + 1, k)});
        pin(half[strip][step].word);
      }
    }
  }

  JAXGEMM_DEVICE Reader reader(int strip) const {
    return {this->origin.row + strip * kWgmmaRows, this->lane()};
  }

  static JAXGEMM_DEVICE void multiply_half(Acc& acc, const Half& half, SharedAddress b, int first_k,
                                           bool add) {
    ptx::wgmma_fence();
#pragma unroll
    for (int step = 0; step < kSteps; ++step) {
      const int k = first_k + step * kMmaDepth<T>;
#pragma unroll
      for (int strip = 0; strip < Acc::kStrips; ++strip) {
        ptx::wgmma<T, B::kColumnMajor>(acc.values[strip], half[strip][step].word,
                                       descriptor<B>(b, 0, k), add || k > 0);
      }
    }
    ptx::wgmma_commit();
  }
};

}  // namespace jaxgemm
