// Elements of any size, float64 included, as they lie in the words of registers.
#pragma once

#include "jaxgemm/math/number.cuh"
#include "jaxgemm/ptx/float64.cuh"

namespace jaxgemm {

constexpr int kWordBytes = sizeof(uint32_t);

template <class T>
JAXGEMM_DEVICE Value<T> element_in(const uint32_t* words, int index) {
  if constexpr (kIsSame<T, double>) {
    return ptx::words_to_double(words[2 * index], words[2 * index + 1]);
  } else {
    const int byte = index * sizeof(T);
    return from_bits<T>(words[byte / kWordBytes] >> 8 * (byte % kWordBytes));
  }
}

}  // namespace jaxgemm
