// Global loads that leave their registers as they are unless `wanted`. To select afterwards would
// wait for the load, and around a branch the compiler computes each address anew.
#pragma once

#include "jaxgemm/types.cuh"

namespace jaxgemm::ptx {

JAXGEMM_DEVICE void reload_if(bool wanted, uint32_t& value, const void* address) {
  asm volatile("{ .reg .pred p; setp.ne.b32 p, %2, 0; @p ld.global.nc.b32 %0, [%1]; }"
               : "+r"(value)
               : "l"(address), "r"(int{wanted}));
}

JAXGEMM_DEVICE void reload_if(bool wanted, Chunk& value, const void* address) {
  asm volatile(
      "{ .reg .pred p; setp.ne.b32 p, %5, 0;"
      "  @p ld.global.nc.L2::128B.v4.b32 {%0, %1, %2, %3}, [%4]; }"
      : "+r"(value.word[0]), "+r"(value.word[1]), "+r"(value.word[2]), "+r"(value.word[3])
      : "l"(address), "r"(int{wanted}));
}

}  // namespace jaxgemm::ptx
