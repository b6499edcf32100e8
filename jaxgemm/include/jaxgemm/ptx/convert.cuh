// Rounding and bit moves within registers.
#pragma once

#include "jaxgemm/types.cuh"

namespace jaxgemm::ptx {

JAXGEMM_DEVICE uint32_t float_to_bits(float value) { return __float_as_uint(value); }
JAXGEMM_DEVICE float bits_to_float(uint32_t bits) { return __uint_as_float(bits); }

// Rounds two floats to the 16-bit type T, to nearest even. `low` comes first in memory.
template <class T>
JAXGEMM_DEVICE uint32_t pack(float low, float high) {
  uint32_t pair;
  if constexpr (kIsSame<T, bf16>) {
    asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  } else {
    asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  }
  return pair;
}

JAXGEMM_DEVICE float widen_f16(uint16_t bits) {
  float value;
  asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(bits));
  return value;
}

#if __CUDA_ARCH__ >= 890
#define JAXGEMM_WIDENS_E4M3
// Converts a word's two low bytes from e4m3 to a pair of f16.
JAXGEMM_DEVICE uint32_t widen_e4m3_pair(uint32_t bytes) {
  uint32_t pair;
  asm("cvt.rn.f16x2.e4m3x2 %0, %1;" : "=r"(pair) : "h"(static_cast<uint16_t>(bytes)));
  return pair;
}
#endif

// Rounds a float's bits to TF32. Ties go away from zero, or on Hopper with kToEven as TMA's do.
template <bool kToEven>
JAXGEMM_DEVICE uint32_t round_to_tf32(uint32_t bits) {
  if constexpr (kToEven) {
    asm("cvt.rn.tf32.f32 %0, %1;" : "=r"(bits) : "f"(bits_to_float(bits)));
  } else {
    asm("cvt.rna.tf32.f32 %0, %1;" : "=r"(bits) : "f"(bits_to_float(bits)));
  }
  return bits;
}

// Each of the selector's four low nibbles picks one of the eight bytes of high:low. If the
// nibble's top bit is set, the byte's top bit fills the whole byte.
JAXGEMM_DEVICE uint32_t permute_bytes(uint32_t low, uint32_t high, uint32_t selector) {
  uint32_t word;
  asm("prmt.b32 %0, %1, %2, %3;" : "=r"(word) : "r"(low), "r"(high), "r"(selector));
  return word;
}

// Returns (word & mask) ^ flips. With two constants, the compiler would take two instructions.
JAXGEMM_DEVICE uint32_t mask_and_flip(uint32_t word, uint32_t mask, uint32_t flips) {
  asm("lop3.b32 %0, %1, %2, %3, 0x6a;" : "=r"(word) : "r"(word), "r"(mask), "r"(flips));
  return word;
}

// Returns the same value, of which the optimiser then knows nothing.
JAXGEMM_DEVICE uint32_t opaque(uint32_t value) {
  asm volatile("" : "+r"(value));
  return value;
}
template <class T>
JAXGEMM_DEVICE T* opaque(T* pointer) {
  asm volatile("" : "+l"(pointer));
  return pointer;
}

// The low word of high:low shifted right by `bits` modulo 32.
JAXGEMM_DEVICE uint32_t funnel_shift_right(uint32_t low, uint32_t high, int bits) {
  return __funnelshift_r(low, high, bits);
}

}  // namespace jaxgemm::ptx
