// The consumer for sums that the tensor cores cannot make alone. They truncate, and keep only about
// 14 bits of a sum of fp8 products. So they sum one block of K at a time, and the CUDA cores add
// that, times any scales, to the accumulators. Meanwhile the other warpgroup has the tensor cores.
#pragma once

#include "jaxgemm/block/sm90/consumer.cuh"
#include "jaxgemm/block/sm90/turns.cuh"

namespace jaxgemm {

template <class A, class B, class Cluster, int kWarpgroups>
struct PromotingConsumer : Consumer<A, B, Cluster, kWarpgroups, float> {
  using Base = Consumer<A, B, Cluster, kWarpgroups, float>;
  using Acc = typename Base::Acc;
  using Base::Base;

  template <class Memory, class Callback>
  JAXGEMM_DEVICE void run(Acc& acc, const Work& work, Memory stages, Ring& ring,
                          Callback on_issued) const {
    ScaleReader<A, 2 * Acc::kStrips> row_scales(this->operands.a_scales, work, [&](int own) {
      const int down = own / 2 * kWgmmaRows + value_row(2 * own);
      return work.row + this->origin.row + lane_row(this->lane()) + down;
    });
    ScaleReader<B, B::kRows / kLanesPerRow, kLanesPerRow> column_scales(
        this->operands.b_scales, work,
        [&](int own) { return work.column + column_of_own(this->lane(), own); });
    const Turns turns{this->first_row / Base::kRows};
    const bool is_second = kTakesTurns && turns.warpgroup == 1;

    const auto add_block = [&](int block, int slot) {
      const auto rows = row_scales.of_slot(slot);
      const auto columns = column_scales.of_slot(slot);
#pragma unroll
      for (int strip = 0; strip < Acc::kStrips; ++strip) {
        const bool ends_block = strip + 1 == Acc::kStrips;
        const bool ends_work = ends_block && block + 1 == work.k_end;
        Partial partial;
        if (kTakesTurns) turns.wait();
        multiply_block(partial, stages.a(ring.stage), stages.b(ring.stage), strip);
        if (kTakesTurns && !(is_second && ends_work)) turns.pass();
        // Even a wait that passes at once takes time, so it is done while the MMAs run.
        if (ends_block && !ends_work) this->acquire(ring.next());
        ptx::wgmma_wait<0>();
        pin(partial);
        if (ends_block) this->release(ring);
#pragma unroll
        for (int i = 0; i < Acc::kValuesPerStrip; ++i) {
          const float scale =
              rows.at(2 * strip + own_row(i), 0).scale * columns.at(own_column(i), 0).scale;
          acc.values[strip][i] += scale * static_cast<float>(partial[i]);
        }
        // Keeps the next strip's MMAs behind these additions. Ahead, they need more registers.
        pin(acc.values[strip]);
      }
      ring.advance();
    };
    acc = {};
    this->acquire(ring);
    if (is_second) turns.pass();
    for_each_block(work, add_block, row_scales, column_scales);
    on_issued();
  }

 private:
  // Left alone, the two warpgroups multiply at the same time, and then both add while the tensor
  // cores idle, which costs an eighth. With 8-bit operands they fall out of step by themselves, and
  // taking turns only slows them.
  static constexpr bool kTakesTurns = kWarpgroups > 1 && sizeof(typename A::T) > 1;
  using Partial = MmaSum<typename A::T>[Acc::kValuesPerStrip];

  JAXGEMM_DEVICE void multiply_block(Partial& partial, SharedAddress a, SharedAddress b,
                                     int strip) const {
    pin(partial);
    ptx::wgmma_fence();
#pragma unroll
    for (int k = 0; k < A::kK; k += kMmaK<typename A::T>) {
      this->multiply(partial, a, b, strip, k, k > 0);
    }
    ptx::wgmma_commit();
  }
};

}  // namespace jaxgemm
