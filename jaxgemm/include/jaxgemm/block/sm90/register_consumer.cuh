// The consumer for an A that wgmma cannot read as it is: weights, or column-major floats. Each warp
// makes A's fragments in registers. A block of K is four batches of them, and one batch is made
// while the two before it are multiplied.
#pragma once

#include "jaxgemm/block/sm90/consumer.cuh"
#include "jaxgemm/tile/fragment/reader.cuh"

namespace jaxgemm {

template <class A, class B, class Cluster, int kWarpgroups>
struct RegisterConsumer : Consumer<A, B, Cluster, kWarpgroups, float> {
  using Base = Consumer<A, B, Cluster, kWarpgroups, float>;
  static constexpr bool kInterleaved = A::kColumnMajor && !kIsSame<typename A::T, typename B::T>;
  using Acc = Choose<kInterleaved, InterleavedAccumulator<typename Base::Acc>, typename Base::Acc>;
  using Base::Base;

  template <class Memory, class Callback>
  JAXGEMM_DEVICE void run(Acc& acc, const Work& work, Memory stages, Ring& ring,
                          Callback on_issued) const {
    const int lane = this->lane();
    ScaleReader<A, 2 * Acc::kStrips> scales(this->operands.a_scales, work, [&](int i) {
      return work.row + this->origin.row + i / 2 * kWgmmaRows + Weights::row_of(lane, i % 2);
    });

    Batch batches[kBatches];
    Ring previous = ring;
    const auto multiply_block = [&](int block, int slot) {
      const auto block_scales = scales.of_slot(slot);
      this->acquire(ring);
      Loaded loaded[kBatches];
#pragma unroll
      for (int i = 0; i < kBatches; ++i) load(loaded[i], stages.a(ring.stage), i);
#pragma unroll
      for (int i = 0; i < kBatches; ++i) {
        finish(batches[i], loaded[i], block_scales, i);
        multiply_batch(acc, batches[i], stages.b(ring.stage), i, block > work.k_begin);
        ptx::wgmma_wait<kBatchesInFlight>();
        if (i + 1 == kBatchesInFlight && block > work.k_begin) this->release(previous);
      }
      previous = ring;
      ring.advance();
    };
    for_each_block(work, multiply_block, scales);
    on_issued();
    ptx::wgmma_wait<0>();
    pin(acc.values);
    this->release(previous);
  }

 private:
  using T = typename B::T;
  using Weights = WeightReader<A, T, false, kInterleaved>;
  using Reader = FragmentReader<A, T, false, kInterleaved>;

  // A batch of fragments is issued together. They are numbered strip by strip within each step.
  static constexpr int kBatches = 4;
  static constexpr int kBatchesInFlight = 2;
  static constexpr int kBatchK = A::kK / kBatches;
  static constexpr int kFragments = kBatchK / kMmaK<T> * Acc::kStrips;
  using Batch = Fragment[kFragments];
  using Loaded = typename Reader::Loaded[kFragments];

  static JAXGEMM_CONSTEXPR int strip_of(int i) { return i % Acc::kStrips; }
  static JAXGEMM_CONSTEXPR int k_of(int batch, int i) {
    return batch * kBatchK + i / Acc::kStrips * kMmaK<T>;
  }
  JAXGEMM_DEVICE Reader reader(int i) const {
    return {this->origin.row + strip_of(i) * kWgmmaRows, this->lane()};
  }

  JAXGEMM_DEVICE void load(Loaded& loaded, SharedAddress a, int batch) const {
#pragma unroll
    for (int i = 0; i < kFragments; ++i) loaded[i] = reader(i).load(a, 0, k_of(batch, i));
  }

  template <class Scales>
  JAXGEMM_DEVICE void finish(Batch& fragments, const Loaded& loaded, const Scales& scales,
                             int batch) const {
#pragma unroll
    for (int i = 0; i < kFragments; ++i) {
      const int row = 2 * strip_of(i), k = k_of(batch, i);
      fragments[i] = reader(i).finish(loaded[i], {scales.at(row, k), scales.at(row + 1, k)});
      pin(fragments[i].word);
    }
  }

  static JAXGEMM_DEVICE void multiply_batch(Acc& acc, const Batch& fragments, SharedAddress b,
                                            int batch, bool add) {
    ptx::wgmma_fence();
#pragma unroll
    for (int i = 0; i < kFragments; ++i) {
      const int k = k_of(batch, i);
      ptx::wgmma<T, B::kColumnMajor>(acc.values[strip_of(i)], fragments[i].word,
                                     descriptor<B>(b, 0, k), add || k > 0);
    }
    ptx::wgmma_commit();
  }
};

}  // namespace jaxgemm
