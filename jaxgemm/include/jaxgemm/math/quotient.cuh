// Division and square roots. The compiler's own call a subroutine for extreme arguments.
#pragma once

#include "jaxgemm/math/arithmetic.cuh"

namespace jaxgemm::math {

// Factors that bring a divisor to where it and its reciprocal are normal.
constexpr float kGrowDivisor = 0x1p24f;
constexpr float kShrinkDivisor = 0.25f;

// x / y, if x is finite and both y and 1 / y are normal. Almost always correctly rounded.
JAXGEMM_DEVICE float div_in_range(float x, float y) {
  const float reciprocal = ptx::approximate_reciprocal(y);
  const float estimate = mul(x, reciprocal);
  return fma(fma(-y, estimate, x), reciprocal, estimate);
}

JAXGEMM_DEVICE float div(float x, float y) {
  const float shrink = select(abs(y) > 1 / kSmallestNormal, kShrinkDivisor, 1.0f);
  const float scale = select(abs(y) < kSmallestNormal, kGrowDivisor, shrink);
  x = mul(x, scale);
  y = mul(y, scale);
  const float estimate = mul(x, ptx::approximate_reciprocal(y));
  // Refining would turn an infinity into NaN, and lose the sign of a zero.
  return select(estimate != 0 && is_finite(estimate), div_in_range(x, y), estimate);
}

// One Newton step makes it exact for squares.
JAXGEMM_DEVICE float sqrt(float x) {
  const float reciprocal = ptx::approximate_rsqrt(x);
  const float estimate = mul(x, reciprocal);
  const float root = fma(fma(-estimate, estimate, x), mul(0.5f, reciprocal), estimate);
  return select(x == 0 || x > kLargest, x, root);
}

JAXGEMM_DEVICE float rsqrt(float x) { return ptx::approximate_rsqrt(x); }

namespace fast {

JAXGEMM_DEVICE float div(float x, float y) {
  constexpr float kSmallDivisor = 0x1p-100f;  // If growing x overflows, so does the quotient.
  const float scale = select(abs(y) < kSmallDivisor, kGrowDivisor, kShrinkDivisor);
  return mul(mul(x, scale), ptx::approximate_reciprocal(mul(y, scale)));
}

JAXGEMM_DEVICE float sqrt(float x) { return ptx::approximate_sqrt(x); }

}  // namespace fast
}  // namespace jaxgemm::math
