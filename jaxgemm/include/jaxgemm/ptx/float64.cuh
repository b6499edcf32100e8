// The few instructions that kernels need for float64.
#pragma once

#include "jaxgemm/types.cuh"

namespace jaxgemm::ptx {

JAXGEMM_DEVICE double fma(double x, double y, double z) { return __fma_rn(x, y, z); }

JAXGEMM_DEVICE double words_to_double(uint32_t low, uint32_t high) {
  return __hiloint2double(high, low);
}
JAXGEMM_DEVICE uint32_t low_word(double value) { return __double2loint(value); }
JAXGEMM_DEVICE uint32_t high_word(double value) { return __double2hiint(value); }

JAXGEMM_DEVICE void store_double(double* address, double value) {
  asm volatile("st.global.f64 [%0], %1;" ::"l"(address), "d"(value));
}

}  // namespace jaxgemm::ptx
