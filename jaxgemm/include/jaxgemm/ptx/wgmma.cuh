// Hopper's tensor-core instruction: a warpgroup multiplies 64x16 by 16xN from shared memory into
// registers, asynchronously.
#pragma once

#include "jaxgemm/types.cuh"

namespace jaxgemm::ptx {

// Orders earlier accesses to the accumulators before the next wgmma.
JAXGEMM_DEVICE void wgmma_fence() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }

JAXGEMM_DEVICE void wgmma_commit() {
  asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory");
}

// Waits until at most kPending of the newest groups are still running.
template <int kPending>
JAXGEMM_DEVICE void wgmma_wait() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(kPending) : "memory");
}

// Keeps the compiler from moving a use of this register across a fence or a wait.
JAXGEMM_DEVICE void pin(float& accumulator) { asm volatile("" : "+f"(accumulator)::"memory"); }

// The instruction names each of its N / 2 accumulators, and inline assembly cannot loop. So
// JAXGEMM_D<N> lists their indices, once as the instruction's text and once as its operands.
// clang-format off
#define JAXGEMM_D16(F, S) F(0, 1, 2, 3, 4, 5, 6, 7)
#define JAXGEMM_D32(F, S) JAXGEMM_D16(F, S) S() F(8, 9, 10, 11, 12, 13, 14, 15)
#define JAXGEMM_D48(F, S) JAXGEMM_D32(F, S) S() F(16, 17, 18, 19, 20, 21, 22, 23)
#define JAXGEMM_D64(F, S) JAXGEMM_D48(F, S) S() F(24, 25, 26, 27, 28, 29, 30, 31)
#define JAXGEMM_D80(F, S) JAXGEMM_D64(F, S) S() F(32, 33, 34, 35, 36, 37, 38, 39)
#define JAXGEMM_D96(F, S) JAXGEMM_D80(F, S) S() F(40, 41, 42, 43, 44, 45, 46, 47)
#define JAXGEMM_D112(F, S) JAXGEMM_D96(F, S) S() F(48, 49, 50, 51, 52, 53, 54, 55)
#define JAXGEMM_D128(F, S) JAXGEMM_D112(F, S) S() F(56, 57, 58, 59, 60, 61, 62, 63)
#define JAXGEMM_D144(F, S) JAXGEMM_D128(F, S) S() F(64, 65, 66, 67, 68, 69, 70, 71)
#define JAXGEMM_D160(F, S) JAXGEMM_D144(F, S) S() F(72, 73, 74, 75, 76, 77, 78, 79)
#define JAXGEMM_D176(F, S) JAXGEMM_D160(F, S) S() F(80, 81, 82, 83, 84, 85, 86, 87)
#define JAXGEMM_D192(F, S) JAXGEMM_D176(F, S) S() F(88, 89, 90, 91, 92, 93, 94, 95)
#define JAXGEMM_D208(F, S) JAXGEMM_D192(F, S) S() F(96, 97, 98, 99, 100, 101, 102, 103)
#define JAXGEMM_D224(F, S) JAXGEMM_D208(F, S) S() F(104, 105, 106, 107, 108, 109, 110, 111)
#define JAXGEMM_D240(F, S) JAXGEMM_D224(F, S) S() F(112, 113, 114, 115, 116, 117, 118, 119)
#define JAXGEMM_D256(F, S) JAXGEMM_D240(F, S) S() F(120, 121, 122, 123, 124, 125, 126, 127)

#define JAXGEMM_TEXT(a, b, c, d, e, f, g, h) \
  "%" #a ", %" #b ", %" #c ", %" #d ", %" #e ", %" #f ", %" #g ", %" #h
#define JAXGEMM_TEXT_COMMA() ", "
#define JAXGEMM_OPERANDS(i0, i1, i2, i3, i4, i5, i6, i7) \
  "+f"(d[i0]), "+f"(d[i1]), "+f"(d[i2]), "+f"(d[i3]), "+f"(d[i4]), "+f"(d[i5]), "+f"(d[i6]), "+f"(d[i7])
#define JAXGEMM_COMMA() ,

// The last five arguments are the operand numbers of the inputs, which follow the accumulators.
#define JAXGEMM_WGMMA(type, N, A, B, ADD, TRANSPOSE_A, TRANSPOSE_B)                    \
  asm volatile("{ .reg .pred add; setp.ne.b32 add, %" #ADD ", 0;"                      \
               "  wgmma.mma_async.sync.aligned.m64n" #N "k16.f32." type "." type       \
               "  {" JAXGEMM_D##N(JAXGEMM_TEXT, JAXGEMM_TEXT_COMMA) "},"               \
               "  %" #A ", %" #B ", add, 1, 1, %" #TRANSPOSE_A ", %" #TRANSPOSE_B "; }" \
               : JAXGEMM_D##N(JAXGEMM_OPERANDS, JAXGEMM_COMMA)                         \
               : "l"(a), "l"(b), "r"(int{add}), "n"(int{kTransposeA}), "n"(int{kTransposeB}))
#define JAXGEMM_WGMMA_WIDTH(N, ...)                                                          \
  if constexpr (2 * kCount == N && kIsSame<T, bf16>) JAXGEMM_WGMMA("bf16", N, __VA_ARGS__);  \
  if constexpr (2 * kCount == N && kIsSame<T, f16>) JAXGEMM_WGMMA("f16", N, __VA_ARGS__);

// d = a b, or d += a b if `add`. `a` and `b` are shared-memory descriptors; an operand is
// "transposed" if K is not its contiguous axis.
template <class T, bool kTransposeA, bool kTransposeB, int kCount>
JAXGEMM_DEVICE void wgmma(float (&d)[kCount], uint64_t a, uint64_t b, bool add) {
  static_assert(kCount % 8 == 0 && kCount <= 128, "N must be a multiple of 16, up to 256");
  JAXGEMM_WGMMA_WIDTH(16, 8, 9, 10, 11, 12)
  JAXGEMM_WGMMA_WIDTH(32, 16, 17, 18, 19, 20)
  JAXGEMM_WGMMA_WIDTH(48, 24, 25, 26, 27, 28)
  JAXGEMM_WGMMA_WIDTH(64, 32, 33, 34, 35, 36)
  JAXGEMM_WGMMA_WIDTH(80, 40, 41, 42, 43, 44)
  JAXGEMM_WGMMA_WIDTH(96, 48, 49, 50, 51, 52)
  JAXGEMM_WGMMA_WIDTH(112, 56, 57, 58, 59, 60)
  JAXGEMM_WGMMA_WIDTH(128, 64, 65, 66, 67, 68)
  JAXGEMM_WGMMA_WIDTH(144, 72, 73, 74, 75, 76)
  JAXGEMM_WGMMA_WIDTH(160, 80, 81, 82, 83, 84)
  JAXGEMM_WGMMA_WIDTH(176, 88, 89, 90, 91, 92)
  JAXGEMM_WGMMA_WIDTH(192, 96, 97, 98, 99, 100)
  JAXGEMM_WGMMA_WIDTH(208, 104, 105, 106, 107, 108)
  JAXGEMM_WGMMA_WIDTH(224, 112, 113, 114, 115, 116)
  JAXGEMM_WGMMA_WIDTH(240, 120, 121, 122, 123, 124)
  JAXGEMM_WGMMA_WIDTH(256, 128, 129, 130, 131, 132)
}
// clang-format on

}  // namespace jaxgemm::ptx
