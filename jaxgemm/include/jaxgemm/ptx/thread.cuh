// Who a thread is, and how threads wait for each other.
#pragma once

#include "jaxgemm/types.cuh"

namespace jaxgemm::ptx {

JAXGEMM_DEVICE int thread_index() {
  __builtin_assume(threadIdx.x < 1024);  // Spares every division the handling of a sign.
  return threadIdx.x;
}
JAXGEMM_DEVICE int block_index() { return blockIdx.x; }
JAXGEMM_DEVICE int block_count() { return gridDim.x; }

// Returns lane 0's value, which the compiler then keeps in a uniform register.
JAXGEMM_DEVICE int broadcast(int value) { return __shfl_sync(0xffffffff, value, 0); }

// The shuffles return that lane's value, warp_max the greatest, and warp_all whether all are true.
// All lanes must call them.
JAXGEMM_DEVICE uint32_t shuffle(uint32_t value, int lane) {
  return __shfl_sync(0xffffffff, value, lane);
}
// To shuffle a float's bits, the compiler would convert wgmma's accumulators while in flight.
JAXGEMM_DEVICE float shuffle_float(float value, int lane) {
  asm volatile("shfl.sync.idx.b32 %0, %0, %1, 31, -1;" : "+f"(value) : "r"(lane));
  return value;
}
JAXGEMM_DEVICE uint32_t warp_max(uint32_t value) { return __reduce_max_sync(0xffffffff, value); }
JAXGEMM_DEVICE bool warp_all(bool holds) { return __all_sync(0xffffffff, holds); }

JAXGEMM_DEVICE void sync_warp() { __syncwarp(); }
JAXGEMM_DEVICE void sync_block() { __syncthreads(); }

// Named barriers. `threads` counts those that sync and those that only arrive. sync_block is id 0.
// All lanes of a warp must reach the same call.
JAXGEMM_DEVICE void barrier_sync(int id, int threads) {
  asm volatile("bar.sync %0, %1;" ::"r"(id), "r"(threads) : "memory");
}
JAXGEMM_DEVICE void barrier_arrive(int id, int threads) {
  asm volatile("bar.arrive %0, %1;" ::"r"(id), "r"(threads) : "memory");
}

// The rest needs Hopper.

// Returns true in one lane of the warp. All lanes must call it.
JAXGEMM_DEVICE bool elect_one() {
  uint32_t elected;
  asm volatile("{ .reg .pred p; elect.sync _|p, 0xffffffff; selp.b32 %0, 1, 0, p; }"
               : "=r"(elected));
  return elected;
}

// The arrival orders no memory: publish mbarriers with mbarrier_fence_init first.
JAXGEMM_DEVICE void cluster_arrive() {
  asm volatile("barrier.cluster.arrive.relaxed;" ::: "memory");
}
JAXGEMM_DEVICE void cluster_wait() { asm volatile("barrier.cluster.wait;" ::: "memory"); }

// These move registers between warpgroups. Every thread of the warpgroup must call these. Growing
// waits, for ever if need be, until others in the block have given up enough.
template <int kRegisters>
JAXGEMM_DEVICE void shrink_registers() {
  asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(kRegisters));
}
template <int kRegisters>
JAXGEMM_DEVICE void grow_registers() {
  asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(kRegisters));
}

}  // namespace jaxgemm::ptx
