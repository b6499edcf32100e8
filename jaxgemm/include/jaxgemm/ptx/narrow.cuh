// What quantizing needs: magnitudes of packed floats, and rounding to 8 bits.
#pragma once

#include "jaxgemm/types.cuh"

namespace jaxgemm::ptx {

// Returns the greater magnitude in each half of two words of bf16 or f16, or NaN if either is NaN.
// The results' signs may be anything.
template <class T>
JAXGEMM_DEVICE uint32_t max_magnitudes(uint32_t x, uint32_t y) {
#if __CUDA_ARCH__ >= 860
#define JAXGEMM_MAX(type) "max.NaN.xorsign.abs." type " %0, %1, %2;"
#else
#define JAXGEMM_MAX(type) \
  "{ .reg .b32 x, y; abs." type " x, %1; abs." type " y, %2; max.NaN." type " %0, x, y; }"
#endif
  uint32_t result;
  if constexpr (kIsSame<T, bf16>) {
    asm(JAXGEMM_MAX("bf16x2") : "=r"(result) : "r"(x), "r"(y));
  } else {
    asm(JAXGEMM_MAX("f16x2") : "=r"(result) : "r"(x), "r"(y));
  }
  return result;
#undef JAXGEMM_MAX
}

#if __CUDA_ARCH__ >= 890
#define JAXGEMM_PACKS_FLOAT8
// Rounds four floats to the 8-bit float T, to nearest even. What is too large saturates.
template <class T>
JAXGEMM_DEVICE uint32_t pack_float8(const float (&x)[4]) {
  uint32_t word;
#define JAXGEMM_PACK(type)                                                       \
  asm("{ .reg .b16 low, high; cvt.rn.satfinite." type                            \
      ".f32 low, %2, %1;"                                                        \
      "  cvt.rn.satfinite." type ".f32 high, %4, %3; mov.b32 %0, {low, high}; }" \
      : "=r"(word)                                                               \
      : "f"(x[0]), "f"(x[1]), "f"(x[2]), "f"(x[3]))
  if constexpr (kIsSame<T, f8e4m3>) JAXGEMM_PACK("e4m3x2");
  if constexpr (kIsSame<T, f8e5m2>) JAXGEMM_PACK("e5m2x2");
#undef JAXGEMM_PACK
  return word;
}
#endif

}  // namespace jaxgemm::ptx
