// Ampere's tensor-core instruction: a warp adds a 16x16 by 16x8 product to d[0..3].
#pragma once

#include "jaxgemm/types.cuh"

namespace jaxgemm::ptx {

#define JAXGEMM_MMA(type)                                                             \
  asm volatile("mma.sync.aligned.m16n8k16.row.col.f32." type "." type                 \
               ".f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};" \
               : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3])                       \
               : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1))

template <class T>
JAXGEMM_DEVICE void mma(float* d, const uint32_t (&a)[4], uint32_t b0, uint32_t b1) {
  if constexpr (kIsSame<T, bf16>) {
    JAXGEMM_MMA("bf16");
  } else {
    JAXGEMM_MMA("f16");
  }
}

#undef JAXGEMM_MMA

}  // namespace jaxgemm::ptx
