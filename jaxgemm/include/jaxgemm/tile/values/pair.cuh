// Two neighbours in a row, still packed as in memory, since registers are scarce.
#pragma once

#include "jaxgemm/math/number.cuh"

namespace jaxgemm {

template <class T>
struct Pair {
  using Word = Choose<sizeof(T) == 4, uint64_t, uint32_t>;
  static constexpr int kBits = 8 * sizeof(T);

  Word bits;

  static JAXGEMM_DEVICE Pair of(uint32_t left, uint32_t right) {
    return {left | Word{right} << kBits};
  }
  JAXGEMM_DEVICE Value<T> operator[](int index) const {
    return from_bits<T>(bits >> index * kBits);
  }
};

}  // namespace jaxgemm
