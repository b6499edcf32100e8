// Hopper's barriers in shared memory. A phase ends once all arrivals and all expected bytes are in.
#pragma once

#include "jaxgemm/types.cuh"

namespace jaxgemm::ptx {

constexpr int kMbarrierBytes = 8;

JAXGEMM_DEVICE void mbarrier_init(SharedAddress barrier, int arrivals) {
  asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(barrier), "r"(arrivals) : "memory");
}

// Publishes this thread's mbarrier_init calls to the cluster and to TMA.
JAXGEMM_DEVICE void mbarrier_fence_init() {
  asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory");
}

JAXGEMM_DEVICE void mbarrier_arrive(SharedAddress barrier) {
  asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(barrier) : "memory");
}

// Arrives at the barrier that lies at this address in block `rank` of the cluster.
JAXGEMM_DEVICE void mbarrier_arrive_at(SharedAddress barrier, int rank) {
  asm volatile(
      "{ .reg .b32 remote; mapa.shared::cluster.u32 remote, %0, %1;"
      "  mbarrier.arrive.shared::cluster.b64 _, [remote]; }" ::"r"(barrier),
      "r"(rank)
      : "memory");
}

// Stores a word in block `rank`, and arrives there. The phase lasts until the word has landed.
JAXGEMM_DEVICE void store_and_arrive_at(SharedAddress address, uint32_t word, SharedAddress barrier,
                                        int rank) {
  asm volatile(
      "{ .reg .b32 place, remote;"
      "  mapa.shared::cluster.u32 place, %0, %3; mapa.shared::cluster.u32 remote, %2, %3;"
      "  mbarrier.arrive.expect_tx.shared::cluster.b64 _, [remote], 4;"
      "  st.async.shared::cluster.mbarrier::complete_tx::bytes.b32 [place], %1, [remote]; }" ::"r"(
          address),
      "r"(word), "r"(barrier), "r"(rank)
      : "memory");
}

// Returns the address of the same place in block `rank` of the cluster.
JAXGEMM_DEVICE SharedAddress in_block(SharedAddress address, int rank) {
  asm("mapa.shared::cluster.u32 %0, %0, %1;" : "+r"(address) : "r"(rank));
  return address;
}

// Stores four values in another block, whose barrier counts their bytes as they land.
#define JAXGEMM_SEND_CHUNK(T, type, constraint)                                              \
  JAXGEMM_DEVICE void send_chunk(SharedAddress address, const T* x, SharedAddress barrier) { \
    asm volatile("st.async.shared::cluster.mbarrier::complete_tx::bytes.v4." type            \
                 " [%0], {%1, %2, %3, %4}, [%5];" ::"r"(address),                            \
                 constraint(x[0]), constraint(x[1]), constraint(x[2]), constraint(x[3]),     \
                 "r"(barrier)                                                                \
                 : "memory");                                                                \
  }
JAXGEMM_SEND_CHUNK(float, "f32", "f")
JAXGEMM_SEND_CHUNK(int, "s32", "r")
#undef JAXGEMM_SEND_CHUNK

JAXGEMM_DEVICE void mbarrier_arrive_expecting(SharedAddress barrier, int bytes) {
  asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(barrier), "r"(bytes)
               : "memory");
}

// Waits for the end of the phase with this parity. On a new barrier, parity 1 passes at once.
JAXGEMM_DEVICE void mbarrier_wait(SharedAddress barrier, int parity) {
  asm volatile(
      "{ .reg .pred done; again:"
      "  mbarrier.try_wait.parity.shared::cta.b64 done, [%0], %1;"
      "  @!done bra again; }" ::"r"(barrier),
      "r"(parity)
      : "memory");
}

}  // namespace jaxgemm::ptx
