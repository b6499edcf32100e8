// Ways to expand a pair of a run's weights. The cheaper ones suit only some formats and scales.
//
// Each has `pair`, which makes the two 16-bit floats. If its kSumUnit is not 0, those lack the
// scale and count in that unit, and the caller must scale their sums.
#pragma once

#include "jaxgemm/tile/fragment/expansion.cuh"

namespace jaxgemm {

// This way takes any format.
template <class T, class Operand>
struct ScalingWeights {
  static constexpr float kSumUnit = 0;

  template <class W>
  static JAXGEMM_DEVICE uint32_t pair(Weight<W> left, Weight<W> right, Scaling by) {
    return expand<T, typename Operand::Scales>(left, right, by);
  }
};

// A few columns have fewer sums than weights, so it pays to leave integers unscaled if their scale
// lasts for kSumK. Made unsigned, they are subnormal floats as they are.
template <class T, class Operand>
struct ScalingSums {
  using W = typename Operand::T;
  using Zero = typename Operand::Scales::Zero;
  static constexpr int kSumK = 128;
  static constexpr float kSumUnit = 0x1p-15f;  // No sum of so many terms can then overflow.

  static JAXGEMM_CONSTEXPR bool applies() {
    constexpr bool kAreUnsignedBytes =
        kIsSame<W, uint8_t> && (kIsSame<Zero, void> || kIsSame<Zero, uint8_t>);
    if constexpr (kIsScaled<Operand>) {
      if (Operand::Scales::kK % kSumK) return false;
    }
    return kIsInteger<W> && (kHasIntegerPair<T, W, Zero> || kAreUnsignedBytes);
  }

  static JAXGEMM_DEVICE uint32_t pair(Weight<W> left, Weight<W>, Scaling by) {
    constexpr float kFactor = kIsSame<T, bf16> ? 0x1p118f : 0x1p9f;
    constexpr uint32_t kEachByte = 0x1010101, kOdd = kPacking<W> == 2 ? 16 : 1;
    const auto only = [&](uint32_t places) {
      return ptx::mask_and_flip(left.word, Weight<W>::kMask * places, Weight<W>::kSign * places);
    };
    // An odd nibble stays in its byte's upper half. The top bit of an even one's byte gives zeros.
    const uint32_t even = only(kEachByte), bytes = 0x101 * left.byte();
    const uint32_t codes = kOdd > 1
                               ? ptx::permute_bytes(even, only(kOdd * kEachByte), 0x8480 + bytes)
                               : ptx::permute_bytes(even, 0, 0x4140 + bytes);
    const float addend = by.zero_point * -kSumUnit - Weight<W>::kSign * kSumUnit;
    return ptx::fma_pairs<T>(codes, pair_to_bits<T>(kFactor, kFactor / kOdd),
                             pair_to_bits<T>(addend, addend));
  }
};

// One multiplication both scales an e2m1 and mends its exponent, if the power of two that scales it
// is below kLimit. Those of real weights are.
template <class T, class Operand>
struct FoldingScales {
  using Scales = typename Operand::Scales;
  static constexpr float kSumUnit = 0;
  static constexpr float kLimit = 4;

  static JAXGEMM_CONSTEXPR bool applies() {
    return kIsSame<T, bf16> && kIsSame<typename Operand::T, f4x2> &&
           kIsSame<typename Scales::Stored, f8e8m0> && kIsSame<typename Scales::Zero, void>;
  }

  static JAXGEMM_DEVICE uint32_t pair(Weight<f4x2> left, Weight<f4x2> right, Scaling by) {
    return scaled_pair<bf16>(unbiased_pair<T>(left, right), by.scale * kFloat4Factor<T>);
  }
};

}  // namespace jaxgemm
