// The exact values of quantized weights, as floats or as pairs of 16-bit floats.
//
// The GPU converts integers slowly. So a weight, made unsigned by flipping its sign bit, is put
// into the fraction of a float whose exponent makes those bits count whole numbers. That float is
// the weight plus a constant, which one subtraction removes. A narrow float's fields are put where
// a wider one has its own, and one multiplication mends the exponent's bias.
#pragma once

#include "jaxgemm/math/packed.cuh"

namespace jaxgemm {

template <class W>
constexpr bool kIsSigned = kIsSame<W, i8> || kIsSame<W, i4x2>;
template <class W>
constexpr bool kIsInteger = kIsSigned<W> || kIsSame<W, uint8_t> || kIsSame<W, u4x2>;

constexpr uint32_t kBothHalves = 0x10001;

// One of the weights in a word. Two neighbours have one word and places in a row, or else one place
// in two words.
template <class W>
struct Weight {
  static constexpr int kBits = 8 / kPacking<W>;
  static constexpr uint32_t kMask = (1 << kBits) - 1;
  static constexpr uint32_t kSign = kIsSigned<W> ? 1 << (kBits - 1) : 0;

  uint32_t word;
  int place;
  bool is_word_full = false;  // Otherwise the word has two weights, and zeros above them.

  JAXGEMM_DEVICE int byte() const { return place / kPacking<W>; }
};

// Returns an integer less its zero point, which was stored as a Zero, if there is one.
template <class Zero, class W>
JAXGEMM_DEVICE float integer_value(Weight<W> x, float zero_point) {
  const int shift = x.kBits * x.place % 16;  // The fraction is too short for a word's upper half.
  const uint32_t half = x.word >> (x.kBits * x.place - shift);
  const uint32_t exponent = math::kExponentBias + math::kFractionBits - shift;
  const uint32_t zero = exponent << math::kFractionBits | x.kSign << shift;
  const float biased = ptx::bits_to_float(ptx::mask_and_flip(half, x.kMask << shift, zero));
  if constexpr (kIsInteger<Zero>) return biased - (ptx::bits_to_float(zero) + zero_point);
  const float value = biased - ptx::bits_to_float(zero);
  return kIsSame<Zero, void> ? value : value - zero_point;
}

// Returns two weights in the low bits of a word's halves. The other bits may be anything.
template <class W>
JAXGEMM_DEVICE uint32_t side_by_side(Weight<W> left, Weight<W> right) {
  const uint32_t selector = 0x4400 + 0x1100 * right.byte() + 0x11 * left.byte();
  if constexpr (Weight<W>::kBits == 8) return ptx::permute_bytes(left.word, right.word, selector);
  if (left.is_word_full) return ptx::permute_bytes(left.word, left.word >> 4, selector);
  return left.place == right.place ? (left.word + (right.word << 16)) >> 4 * left.place
                                   : left.word * 0x1001;
}

// Whether `integer_pair` is exact. f16 has the integers up to 2048, but bf16 only those up to 256.
template <class T, class W, class Zero>
constexpr bool kHasIntegerPair =
    (kIsSame<Zero, void> || kIsInteger<Zero>) &&
    (kIsSame<T, f16> || !(kIsSame<W, uint8_t> || (kIsSigned<W> && kIsSame<Zero, uint8_t>)));

// Returns two integers less their zero point.
template <class T, class Zero, class W>
JAXGEMM_DEVICE Pair<T> integer_pair(Weight<W> left, Weight<W> right, float zero_point) {
  // From kBias on, the fraction counts whole numbers.
  constexpr uint32_t kBias = kIsSame<T, bf16> ? 128 : 1024;
  constexpr uint32_t kBiasBits = (kIsSame<T, bf16> ? 0x4300 : 0x6400) * kBothHalves;
  constexpr uint32_t kMask = Weight<W>::kMask, kSign = Weight<W>::kSign;
  const auto less = [](uint32_t pair, float x) {
    return math::packed::add<T>({pair}, {pair_to_bits<T>(-x, -x)});
  };
  const uint32_t both = side_by_side(left, right);
  const uint32_t biased = ptx::mask_and_flip(both, kMask % kBias * kBothHalves,
                                             kBiasBits | kSign % kBias * kBothHalves);
  Pair<T> values{};
  if constexpr (kMask >= kBias) {
    // The sign does not fit. It stands for -128, so it doubles the bias that is subtracted.
    values =
        math::packed::sub<T>({biased}, {ptx::mask_and_flip(both, kSign * kBothHalves, kBiasBits)});
  } else if constexpr (kIsSame<T, f16> || (kIsSame<Zero, i8> && !kSign)) {
    return less(biased, kBias + kSign + zero_point);  // This sum is a T too.
  } else {
    values = less(biased, kBias + kSign);
  }
  return kIsSame<Zero, void> ? values : less(values.bits, zero_point);
}

// Returns the fields of two e2m1 in the places of a T's. That is too small by kFloat4Factor, and
// makes their subnormal value, 0.5, a subnormal T.
template <class T>
JAXGEMM_DEVICE Pair<T> unbiased_pair(Weight<f4x2> left, Weight<f4x2> right) {
  constexpr int kShift = kIsSame<T, bf16> ? 6 : 9;  // T has so many more fraction bits.
  const auto on_top = [](Weight<f4x2> x) { return x.place % 2 ? x.word : x.word << 4; };
  // Each half gets a weight in the top of its lower byte, and copies of the sign above that.
  const uint32_t selector = 0xc480 + 0x1100 * right.byte() + 0x11 * left.byte();
  const uint32_t both = ptx::permute_bytes(on_top(left), on_top(right), selector);
  return {both << (kShift - 4) & (math::packed::kSigns | 7 * kBothHalves << kShift)};
}
template <class T>
constexpr float kFloat4Factor = kIsSame<T, bf16> ? 0x1p126f : 0x1p14f;

template <class T>
JAXGEMM_DEVICE Pair<T> float_pair(Weight<f4x2> left, Weight<f4x2> right) {
  const Pair<T> factor{pair_to_bits<T>(kFloat4Factor<T>, kFloat4Factor<T>)};
  return math::packed::mul(unbiased_pair<T>(left, right), factor);
}

// Returns two float8 as f16, whose upper byte is an e5m2.
template <class T, class W>
  requires(kIsSame<T, f16> && kIsFloat8<W>)
JAXGEMM_DEVICE Pair<f16> float_pair(Weight<W> left, Weight<W> right) {
  const uint32_t bytes = left.place == right.place
                             ? ptx::permute_bytes(left.word, right.word, 0x40 + 0x11 * left.place)
                             : left.word >> 8 * left.place;
  const uint32_t upper = ptx::permute_bytes(bytes, 0, 0x1404);
  if constexpr (kIsSame<W, f8e5m2>) return {upper};
#ifdef JAXGEMM_WIDENS_E4M3
  return {ptx::widen_e4m3_pair(bytes)};
#else
  // Only NaN has all 7 bits set. Adding 1 to them then carries into the exponent's fifth bit.
  const uint32_t fields = upper >> 1 & 0x3f80 * kBothHalves;
  const uint32_t fifth = (fields + 0x80 * kBothHalves) & 0x4000 * kBothHalves;
  const uint32_t small = (upper & math::packed::kSigns) | fifth | fields;
  return math::packed::mul<f16>({small}, {0x5c00 * kBothHalves});  // This is 2^8.
#endif
}

}  // namespace jaxgemm
