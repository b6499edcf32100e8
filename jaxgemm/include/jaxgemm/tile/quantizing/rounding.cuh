// The arithmetic of quantizing to Q, which is i8, f8e4m3 or f8e5m2. It gives the bits of
// primitive/rounding.py.
#pragma once

#include "jaxgemm/math/number.cuh"
#include "jaxgemm/math/quotient.cuh"
#include "jaxgemm/ptx/narrow.cuh"

namespace jaxgemm {

template <class Q>
constexpr double kLimit = kIsSame<Q, i8>       ? 127
                          : kIsSame<Q, f8e4m3> ? 448
                                               : 57344;

// The scale that maps a block's largest magnitude to Q's. NaN and infinity stay what they are.
template <class Q>
JAXGEMM_DEVICE float scale_for(float largest) {
  const float scale = math::mul(largest, static_cast<float>(1 / kLimit<Q>));
  return math::select(largest == 0, 1.0f, math::max(scale, math::kSmallestNormal));
}

// Divides a block's elements by its scale, and rounds them. No quotient needs clipping, since none
// passes Q's limit by more than a few ulp of a float.
template <class Q>
class Rounding {
 public:
  JAXGEMM_DEVICE explicit Rounding(float scale) : is_finite_(math::is_finite(scale)) {
    const float rough = ptx::approximate_reciprocal(scale);
    reciprocal_ = math::select(is_finite_, math::refined_reciprocal(scale, rough), rough);
  }

  // Returns the bytes of four neighbours.
  JAXGEMM_DEVICE uint32_t operator()(float a, float b, float c, float d) const {
    const float x[] = {scaled(a), scaled(b), scaled(c), scaled(d)};
    if constexpr (kIsSame<Q, i8>) {
      // Where the scale is not finite, each quotient is 0 or NaN, which both become 0.
      return math::select(is_finite_, low_bytes(x), 0u);
    } else {
#ifdef JAXGEMM_PACKS_FLOAT8
      return ptx::pack_float8<Q>(x);
#else
      return low_bytes(x);
#endif
    }
  }

 private:
  JAXGEMM_DEVICE float scaled(float x) const { return math::mul(x, reciprocal_); }

  // Returns a word whose low byte is the nearest Q.
  static JAXGEMM_DEVICE uint32_t nearest(float x) {
    if constexpr (kIsSame<Q, i8>) {
      return ptx::float_to_bits(math::add(x, 0x1.8p23f));  // Around this, floats are 1 apart.
    } else {
      return to_bits<Q>(x);
    }
  }

  static JAXGEMM_DEVICE uint32_t low_bytes(const float (&x)[4]) {
    return ptx::permute_bytes(ptx::permute_bytes(nearest(x[0]), nearest(x[1]), 0x40),
                              ptx::permute_bytes(nearest(x[2]), nearest(x[3]), 0x40), 0x5410);
  }

  bool is_finite_;
  float reciprocal_;
};

}  // namespace jaxgemm
