// The consumer for sums that the tensor cores cannot make alone. They truncate, and keep only about
// 14 bits of a sum of fp8 products. So they sum one block of K at a time, and the CUDA cores add
// that, times any scales, to the accumulators. Meanwhile the other warpgroup has the tensor cores.
#pragma once

#include "jaxgemm/block/consumer.cuh"

namespace jaxgemm {

template <class A, class B, class Cluster, int kGroups>
struct PromotingConsumer : Consumer<A, B, Cluster, kGroups, float> {
  using Base = Consumer<A, B, Cluster, kGroups, float>;
  using Acc = typename Base::Acc;
  using Base::Base;

  template <class Memory, class Callback>
  JAXGEMM_DEVICE void run(Acc& acc, const Work& work, Memory stages, Ring& ring,
                          Callback on_issued) const {
    const ScaleReader<A, 2 * Acc::kStrips> row_scales(this->operands.a_scales, work, [&](int i) {
      const int down = i / 2 * kWgmmaRows + value_row(2 * i);
      return work.row + this->origin.row + lane_row(this->lane()) + down;
    });
    const ScaleReader<B, B::kRows / 4> column_scales(this->operands.b_scales, work, [&](int i) {
      return work.column + lane_column(this->lane()) + i / 2 * kPairPitch + i % 2;
    });
    auto next_rows = row_scales.load(work.k_begin);
    auto next_columns = column_scales.load(work.k_begin);

    acc = {};
#pragma unroll 1
    for (int block = work.k_begin; block < work.k_end; ++block, ring.advance()) {
      const auto rows = next_rows;
      const auto columns = next_columns;
      ring.wait_full();
#pragma unroll
      for (int strip = 0; strip < Acc::kStrips; ++strip) {
        Part part;
        multiply_block(part, stages.a(ring.stage), stages.b(ring.stage), strip);
        if (strip == 0) {
          next_rows = row_scales.load(block + 1);
          next_columns = column_scales.load(block + 1);
        }
        ptx::wgmma_wait<0>();
        pin(part);
        if (strip + 1 == Acc::kStrips) this->release(ring);
#pragma unroll
        for (int i = 0; i < Acc::kValuesPerStrip; ++i) {
          const float scale = rows.at(2 * strip + own_row(i), 0) * columns.at(own_column(i), 0);
          acc.values[strip][i] += scale * static_cast<float>(part[i]);
        }
        pin(acc.values[strip]);  // Or the next strip's MMAs would start first, in more registers.
      }
    }
    on_issued();
  }

 private:
  using Part = MmaSum<typename A::T>[Acc::kValuesPerStrip];

  JAXGEMM_DEVICE void multiply_block(Part& part, SharedAddress a, SharedAddress b,
                                     int strip) const {
    pin(part);
    ptx::wgmma_fence();
#pragma unroll
    for (int k = 0; k < A::kDepth; k += kMmaDepth<typename A::T>) {
      this->multiply(part, a, b, strip, k, k > 0);
    }
    ptx::wgmma_commit();
  }
};

}  // namespace jaxgemm
