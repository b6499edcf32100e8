// Kahan's summation, for a chain of FMAs whose error must not grow with its length.
#pragma once

#include "jaxgemm/math/arithmetic.cuh"

namespace jaxgemm {

// Adds `part` to `total`, and leaves in `part` what the rounding lost, for the chain to go on from.
// A total that is not finite has lost nothing, and subtracting it would give NaN.
JAXGEMM_DEVICE void carry(float& total, float& part) {
  const float before = total;
  total += part;
  part = math::is_finite(total) ? part - (total - before) : 0;
}

}  // namespace jaxgemm
