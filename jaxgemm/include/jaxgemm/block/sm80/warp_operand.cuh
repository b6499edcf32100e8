// A warp's rows of one operand, as mma.sync takes them.
#pragma once

#include "jaxgemm/tile/fragment/reader.cuh"

namespace jaxgemm {

// Loads kRows rows as fragments of T. Quantized weights are multiplied by their scales as they are
// expanded. Any other operand's scales multiply the sums instead. For B, a lane then needs those of
// its columns of the accumulator, which are not the rows of B that it loads.
template <class Operand, class T, int kRows, bool kIsB, bool kLeanScales = false>
class WarpOperand {
  static constexpr bool kIsWeights = !kIsSame<typename Operand::T, T>;
  static constexpr bool kScalesColumns = kIsB && !kIsWeights;
  using Reader = FragmentReader<Operand, T, kIsB>;
  using Scales = ScaleReader<Operand, kRows / (kScalesColumns ? kLanesPerRow : kQuarterRows),
                             kScalesColumns ? kLanesPerRow : 1, kLeanScales>;

 public:
  static constexpr int kFragments = kRows / kStripRows;
  using Loaded = typename Reader::Loaded[Operand::kMatrices][kFragments];

  JAXGEMM_DEVICE WarpOperand(int first_row, int lane, const typename Operand::Scales& scales,
                             const Work& work)
      : reader_(first_row, lane), scales_(scales, work, [&](int i) {
          const int first = (kIsB ? work.column : work.row) + first_row;
          return first +
                 (kScalesColumns ? column_of_own(lane, i) : lane_row(lane) + i * kQuarterRows);
        }) {}

  JAXGEMM_DEVICE void start_block(int slot) {
    if (slot == 0) scales_.start_round();
    values_ = scales_.of_slot(slot);
    if (slot == kRoundBlocks - 1) scales_.end_round();
  }

  JAXGEMM_DEVICE void load(Loaded& loaded, SharedAddress tile, int k) const {
#pragma unroll
    for (int matrix = 0; matrix < Operand::kMatrices; ++matrix) {
#pragma unroll
      for (int i = 0; i < kFragments; ++i) {
        loaded[matrix][i] =
            reader_.load(tile + matrix * Operand::Shared::kBytes, i * kStripRows, k);
      }
    }
  }

  // Returns fragment i. The second B's fragments are numbered after the first's.
  JAXGEMM_DEVICE Fragment finish(const Loaded& loaded, int i, int k) const {
    Fragment fragment = reader_.finish(loaded[i / kFragments][i % kFragments],
                                       {values_.at(2 * i, k), values_.at(2 * i + 1, k)});
    if constexpr (kIsSame<T, float>) {
#pragma unroll
      for (uint32_t& word : fragment.word) word = ptx::round_to_tf32<false>(word);
    }
    return fragment;
  }

  // The scale for one of the lane's rows of the sums, or with kIsB for one of its columns.
  JAXGEMM_DEVICE float scale(int own, int k) const {
    return kIsWeights ? 1 : values_.at(own, k).scale;
  }

 private:
  const Reader reader_;
  Scales scales_;
  typename Scales::Values values_;
};

}  // namespace jaxgemm
