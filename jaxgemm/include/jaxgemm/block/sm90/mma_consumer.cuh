// The consumer for quantized weights that meet only a few rows, where the instructions that expand
// them set the pace. It uses mma.sync, which takes B from registers too. That frees the order of K,
// so lanes can load whole runs of weights.
#pragma once

#include "jaxgemm/block/sm90/consumer.cuh"
#include "jaxgemm/ptx/mma.cuh"
#include "jaxgemm/tile/fragment/run_expansion.cuh"
#include "jaxgemm/tile/fragment/run_reader.cuh"

namespace jaxgemm {

template <class A, class B, class Cluster, int kWarpgroups>
struct MmaConsumer : Consumer<A, B, Cluster, kWarpgroups, float> {
  using Base = Consumer<A, B, Cluster, kWarpgroups, float>;
  using Acc = typename Base::Acc;
  using Base::Base;

  // The expansion waits while the tensor cores multiply, so it pays to skip an MMA's empty columns.
  template <class Memory, class Callback>
  JAXGEMM_DEVICE void run(Acc& acc, const Work& work, Memory stages, Ring& ring,
                          Callback on_issued) const {
    const int end = B::kRagged ? work.outer_limit : this->operands.b.outer;
    acc = {};
    if (end - work.column <= kPairPitch) {
      multiply<kPairPitch>(acc, work, stages, ring);
    } else {
      multiply<B::kRows>(acc, work, stages, ring);
    }
    on_issued();
  }

 private:
  using T = typename B::T;
  using BySums = ScalingSums<T, A>;
  using Folding = FoldingScales<T, A>;
  using Usual = Choose<BySums::applies(), BySums, ScalingWeights<T, A>>;
  static constexpr int kOwnRows = 2 * Acc::kStrips;
  using Scales = ScaleReader<A, kOwnRows>;

  // How far a lane's rows lie below its first.
  static JAXGEMM_CONSTEXPR int row_of(int own) {
    return own / 2 * kWgmmaRows + own % 2 * kQuarterRows;
  }
  JAXGEMM_DEVICE RunReader<A> row_reader() const { return {this->origin.row, this->lane()}; }

  template <int kColumns, class Memory>
  JAXGEMM_DEVICE void multiply(Acc& acc, const Work& work, Memory stages, Ring& ring) const {
    Scales scales(this->operands.a_scales, work, [&](int own) {
      return work.row + this->origin.row + lane_row(this->lane()) + row_of(own);
    });
    const auto multiply_block = [&](int, int slot) {
      const auto entries = scales.of_slot(slot);
      const SharedAddress a = stages.a(ring.stage), b = stages.b(ring.stage);
      ring.wait_full();
      if (can_fold(entries)) {
        add_block<Choose<Folding::applies(), Folding, Usual>, kColumns>(acc, a, b, entries);
      } else {
        add_block<Usual, kColumns>(acc, a, b, entries);
      }
      ptx::fence_proxy_async();  // Without it, TMA can refill the stage under a pending load.
      ptx::sync_warp();
      this->release(ring);
      ring.advance();
    };
    for_each_block(work, multiply_block, scales);
    if constexpr (Usual::kSumUnit != 0) {
      each_value<kColumns>([&](int strip, int i) { acc.values[strip][i] *= 1 / Usual::kSumUnit; });
    }
  }

  // Such scales are positive, so their bits are in their order, with NaN's last.
  JAXGEMM_DEVICE bool can_fold(const typename Scales::Values& entries) const {
    if constexpr (!Folding::applies()) return false;
    int most = 0;
#pragma unroll
    for (int i = 0; i < kOwnRows * A::kK / kStretchK; ++i) {
      const Scaling by = row_reader().scaling(entries, i % kOwnRows, i / kOwnRows * kStretchK);
      most = max_of(most, ptx::float_to_bits(by.scale));
    }
    return ptx::warp_max(most) < ptx::float_to_bits(Folding::kLimit);
  }

  template <class Expansion, int kColumns>
  JAXGEMM_DEVICE void add_block(Acc& acc, SharedAddress a, SharedAddress b,
                                const typename Scales::Values& entries) const {
    constexpr bool kScalesSums = Expansion::kSumUnit != 0;
#pragma unroll
    for (int first = 0; first < A::kK; first += BySums::kSumK) {
      Acc sums = {};
#pragma unroll
      for (int k = first; k < first + BySums::kSumK; k += kStretchK) {
        add_stretch<Expansion, kColumns>(kScalesSums ? sums : acc, a, b, entries, k);
      }
      if constexpr (kScalesSums) {
        each_value<kColumns>([&](int strip, int i) {
          const float scale = entries.at(2 * strip + own_row(i), first).scale;
          acc.values[strip][i] += scale * sums.values[strip][i];
        });
      }
    }
  }

  template <class Expansion, int kColumns>
  JAXGEMM_DEVICE void add_stretch(Acc& acc, SharedAddress a, SharedAddress b,
                                  const typename Scales::Values& entries, int k) const {
    typename RunReader<A>::Run rows[kOwnRows];
    typename RunReader<B>::Run columns[kColumns / kPairPitch];
#pragma unroll
    for (int own = 0; own < kOwnRows; ++own) rows[own] = row_reader().load(a, row_of(own), k);
#pragma unroll
    for (int i = 0; i < kColumns / kPairPitch; ++i) {
      columns[i] = RunReader<B>(0, this->lane()).load(b, i * kPairPitch, k);
    }
#pragma unroll
    for (int pair = 0; pair < kRunElements / 2; pair += 2) {
#pragma unroll
      for (int strip = 0; strip < Acc::kStrips; ++strip) {
        Fragment weights;
#pragma unroll
        for (int i = 0; i < 4; ++i) {
          const int own = 2 * strip + Quarters<false>::down(i);
          const int left = 2 * (pair + Quarters<false>::along(i));
          weights.word[i] = Expansion::pair(rows[own].weight(left), rows[own].weight(left + 1),
                                            row_reader().scaling(entries, own, k));
        }
#pragma unroll
        for (int i = 0; i < kColumns / kPairPitch; ++i) {
          ptx::mma<T>(acc.at(strip, i * kPairPitch), weights.word, columns[i].word(pair),
                      columns[i].word(pair + 1));
        }
      }
    }
  }

  // Calls visit(strip, index) for the lane's values in the first kColumns columns.
  template <int kColumns, class Visit>
  static JAXGEMM_DEVICE void each_value(Visit visit) {
    constexpr int kValues = kColumns * kStripRows / kWarpSize;
#pragma unroll
    for (int i = 0; i < Acc::kStrips * kValues; ++i) visit(i / kValues, i % kValues);
  }
};

}  // namespace jaxgemm
