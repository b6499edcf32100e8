// Ampere's asynchronous copies of up to one aligned chunk from global to shared memory.
#pragma once

#include "jaxgemm/types.cuh"

namespace jaxgemm::ptx {

// The copy is predicated, since a branch would keep the compiler from interleaving it with MMAs.
JAXGEMM_DEVICE void cp_async_if(bool wanted, SharedAddress destination, const void* source) {
  asm volatile(
      "{ .reg .pred wanted; setp.ne.b32 wanted, %2, 0;"
      "  @wanted cp.async.cg.shared.global.L2::128B [%0], [%1], 16; }" ::"r"(destination),
      "l"(source), "r"(int{wanted})
      : "memory");
}

// Reads only the first `bytes` (0 to 16) of the source and fills the rest of the chunk with zeros.
JAXGEMM_DEVICE void cp_async(SharedAddress destination, const void* source, int bytes) {
  asm volatile("cp.async.cg.shared.global.L2::128B [%0], [%1], 16, %2;" ::"r"(destination),
               "l"(source), "r"(bytes)
               : "memory");
}

// If `wanted`, copies 4, 8 or 16 bytes, or writes as many zeros and reads nothing. A count of bytes
// would cost several instructions more. Only whole chunks can bypass L1.
template <int kSize>
JAXGEMM_DEVICE void cp_async_unit(bool wanted, SharedAddress destination, const void* source,
                                  bool writes_zeros) {
#define JAXGEMM_COPY(level)                                                              \
  asm volatile(                                                                          \
      "{ .reg .pred wanted, zeros; setp.ne.b32 wanted, %2, 0; setp.ne.b32 zeros, %3, 0;" \
      "  @wanted cp.async." level                                                        \
      ".shared.global.L2::128B [%0], [%1], %4, zeros; }" ::"r"(destination),             \
      "l"(source), "r"(int{wanted}), "r"(int{writes_zeros}), "n"(kSize)                  \
      : "memory")
  if constexpr (kSize == kChunkBytes) JAXGEMM_COPY("cg");
  if constexpr (kSize != kChunkBytes) JAXGEMM_COPY("ca");
#undef JAXGEMM_COPY
}

// Arrives at an mbarrier once all of this thread's copies so far have landed. It does not wait.
JAXGEMM_DEVICE void cp_async_arrive(SharedAddress barrier) {
  asm volatile("cp.async.mbarrier.arrive.noinc.shared.b64 [%0];" ::"r"(barrier) : "memory");
}

JAXGEMM_DEVICE void cp_async_commit() { asm volatile("cp.async.commit_group;" ::: "memory"); }

// Waits until at most kPending of this thread's newest commit groups are still in flight.
template <int kPending>
JAXGEMM_DEVICE void cp_async_wait() {
  asm volatile("cp.async.wait_group %0;" ::"n"(kPending) : "memory");
}

}  // namespace jaxgemm::ptx
