// Loads and stores of eight bytes, which must be aligned to their size.
#pragma once

#include "jaxgemm/ptx/memory.cuh"

namespace jaxgemm::ptx {

struct HalfChunk {
  uint32_t word[2];
};

JAXGEMM_DEVICE void load_shared(HalfChunk& value, SharedAddress address) {
  asm volatile("ld.shared.v2.b32 {%0, %1}, [%2];"
               : "=r"(value.word[0]), "=r"(value.word[1])
               : "r"(address)
               : "memory");
}
JAXGEMM_DEVICE void store_shared(SharedAddress address, const HalfChunk& value) {
  store_shared(address, value.word[0], value.word[1]);
}
JAXGEMM_DEVICE void store_global(void* address, const HalfChunk& value) {
  asm volatile("st.global.v2.b32 [%0], {%1, %2};" ::"l"(address), "r"(value.word[0]),
               "r"(value.word[1]));
}

}  // namespace jaxgemm::ptx
