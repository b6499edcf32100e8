// Expands two quantized weights, with their scale and zero point, to a pair of 16-bit floats.
#pragma once

#include "jaxgemm/tile/fragment/weights.cuh"
#include "jaxgemm/tile/scales.cuh"

namespace jaxgemm {

// Whether `scaled_pair` takes the scale. f16 lacks the range for most others.
template <class T, class Scale>
constexpr bool kScalesPairs =
    kIsSame<T, bf16> || kIsSame<Scale, void> || kIsSame<Scale, f16> || kIsFloat8<Scale>;

// A scale that is no bf16 is taken as a sum of two. That moves a product by 1/256 of its last place
// at most, which changes how it is rounded only if it is that close to a tie.
template <class Scale, class T>
JAXGEMM_DEVICE uint32_t scaled_pair(Pair<T> values, float scale) {
  if constexpr (kIsSame<Scale, void>) return values.bits;
  const Pair<T> head{pair_to_bits<T>(scale, scale)};
  if constexpr (kIsSame<T, f16> || (!kIsSame<Scale, float> && !kIsSame<Scale, f16>)) {
    return math::packed::mul(values, head).bits;
  }
  const float rest = scale - head[0];
  const Pair<T> tail{pair_to_bits<T>(rest, rest)};
  return ptx::fma_pairs<T>(values.bits, head.bits, math::packed::mul(values, tail).bits);
}

// Computes in float32 and rounds once. Instructions limit the speed more than bytes do, so where it
// can, it uses 16-bit arithmetic instead, which does two weights in each instruction.
template <class T, class Scales, class W>
JAXGEMM_DEVICE uint32_t expand(Weight<W> left, Weight<W> right, Scaling by) {
  using Scale = typename Scales::Stored;
  using Zero = typename Scales::Zero;
  // Splitting a scale pays only for 4 bits.
  constexpr bool kSplits = kIsSame<T, bf16> && (kIsSame<Scale, float> || kIsSame<Scale, f16>);
  constexpr bool kInPairs = kScalesPairs<T, Scale> && (kPacking<W> == 2 || !kSplits);
  if constexpr (kInPairs && kIsInteger<W> && kHasIntegerPair<T, W, Zero>) {
    return scaled_pair<Scale>(integer_pair<T, Zero>(left, right, by.zero_point), by.scale);
  } else if constexpr (kIsInteger<W>) {
    return pair_to_bits<T>(integer_value<Zero>(left, by.zero_point) * by.scale,
                           integer_value<Zero>(right, by.zero_point) * by.scale);
  } else if constexpr (kInPairs && kIsSame<Zero, void> && (kPacking<W> == 2 || kIsSame<T, f16>)) {
    return scaled_pair<Scale>(float_pair<T>(left, right), by.scale);
  } else {
    const Pair<f16> values = float_pair<f16>(left, right);
    return pair_to_bits<T>((values[0] - by.zero_point) * by.scale,
                           (values[1] - by.zero_point) * by.scale);
  }
}

}  // namespace jaxgemm
