// Emulates the header of this name.
#pragma once

#include "jaxgemm/ptx/math.cuh"

namespace jaxgemm::ptx {

template <class T>
uint32_t max_magnitudes(uint32_t x, uint32_t y) {
  constexpr uint32_t kSigns = 0x80008000;
  return max_pairs<T>(x & ~kSigns, y & ~kSigns) | ((x ^ y) & kSigns);
}

// The driver defines JAXGEMM_PACKS_FLOAT8 for the architectures that have this.
template <class T>
uint32_t pack_float8(const float (&x)[4]) {
  uint32_t word = 0;
  for (int i = 0; i < 4; ++i) word |= uint32_t{emu::saturate_to_8(emu::kFormat<T>, x[i])} << 8 * i;
  return word;
}

}  // namespace jaxgemm::ptx
