// Single elements of an output.
#pragma once

#include "jaxgemm/ptx/convert.cuh"
#include "jaxgemm/ptx/memory.cuh"

namespace jaxgemm {

template <class T>
JAXGEMM_DEVICE void store_rounded(T* address, float value) {
  if constexpr (sizeof(T) == 2) {
    ptx::store_global(address, static_cast<uint16_t>(ptx::pack<T>(value, 0.0f)));
  } else {
    ptx::store_global(address, ptx::float_to_bits(value));
  }
}

}  // namespace jaxgemm
