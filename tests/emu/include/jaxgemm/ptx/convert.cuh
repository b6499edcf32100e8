// Emulates the header of this name. The instructions are modelled in core/format.cc.
#pragma once

#include "emu/format.h"
#include "jaxgemm/types.cuh"

namespace jaxgemm::ptx {

inline uint32_t float_to_bits(float value) { return __builtin_bit_cast(uint32_t, value); }
inline float bits_to_float(uint32_t bits) { return __builtin_bit_cast(float, bits); }

template <class T>
uint32_t pack(float low, float high) {
  return emu::narrow(emu::kFormat<T>, low) | uint32_t{emu::narrow(emu::kFormat<T>, high)} << 16;
}

inline float widen_f16(uint16_t bits) { return emu::values_of(emu::kFormat<f16>)[bits]; }

// The driver defines JAXGEMM_WIDENS_E4M3 for the architectures that have this.
inline uint32_t widen_e4m3_pair(uint32_t bytes) {
  const float* const values = emu::values_of(emu::kFormat<f8e4m3>);
  return pack<f16>(values[bytes & 0xff], values[bytes >> 8 & 0xff]);
}

template <bool kToEven>
uint32_t round_to_tf32(uint32_t bits) {
  return emu::round_to_tf32(bits, kToEven);
}

// __byte_perm ignores the top bit of each nibble, with which prmt would spread a sign.
inline uint32_t permute_bytes(uint32_t low, uint32_t high, uint32_t selector) {
  const uint64_t bytes = uint64_t{high} << 32 | low;
  uint32_t result = 0;
  for (int i = 0; i < 4; ++i, selector >>= 4) {
    const uint32_t byte = bytes >> 8 * (selector & 7) & 0xff;
    result |= (selector & 8 ? byte / 0x80 * 0xff : byte) << 8 * i;
  }
  return result;
}

inline uint32_t mask_and_flip(uint32_t word, uint32_t mask, uint32_t flips) {
  return (word & mask) ^ flips;
}

inline uint32_t funnel_shift_right(uint32_t low, uint32_t high, int bits) {
  return static_cast<uint32_t>((uint64_t{high} << 32 | low) >> (bits & 31));
}

inline uint32_t opaque(uint32_t value) { return value; }
template <class T>
T* opaque(T* pointer) {
  return pointer;
}

}  // namespace jaxgemm::ptx
