// Hopper's copy engine moves boxes of a five-dimensional tensor. Coordinates run innermost first.
// What lies outside the tensor loads as zero and is not stored.
#pragma once

#include "jaxgemm/types.cuh"

namespace jaxgemm::ptx {

// The driver's opaque description of a tensor, its box and its swizzle.
struct alignas(64) TensorMap {
  uint64_t opaque[16];
};

JAXGEMM_DEVICE void tma_prefetch_map(const TensorMap* map) {
  asm volatile("prefetch.tensormap [%0];" ::"l"(map) : "memory");
}

// When L2 should drop what a copy touches. It is a hint, and changes no value.
using CachePolicy = uint64_t;

// The whole box's bytes count towards `barrier`, also where the box is clipped.
JAXGEMM_DEVICE void tma_load(SharedAddress destination, const TensorMap* map, const int (&at)[5],
                             SharedAddress barrier, CachePolicy policy) {
  asm volatile(
      "cp.async.bulk.tensor.5d.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint"
      " [%0], [%1, {%2, %3, %4, %5, %6}], [%7], %8;" ::"r"(destination),
      "l"(map), "r"(at[0]), "r"(at[1]), "r"(at[2]), "r"(at[3]), "r"(at[4]), "r"(barrier),
      "l"(policy)
      : "memory");
}

// Loads a box into every block of the cluster whose bit is set, at the same addresses in each.
JAXGEMM_DEVICE void tma_multicast(SharedAddress destination, const TensorMap* map,
                                  const int (&at)[5], SharedAddress barrier, uint16_t blocks,
                                  CachePolicy policy) {
  asm volatile(
      "cp.async.bulk.tensor.5d.shared::cluster.global.mbarrier::complete_tx::bytes"
      ".multicast::cluster.L2::cache_hint"
      " [%0], [%1, {%2, %3, %4, %5, %6}], [%7], %8, %9;" ::"r"(destination),
      "l"(map), "r"(at[0]), "r"(at[1]), "r"(at[2]), "r"(at[3]), "r"(at[4]), "r"(barrier),
      "h"(blocks), "l"(policy)
      : "memory");
}

JAXGEMM_DEVICE void tma_store(const TensorMap* map, const int (&at)[5], SharedAddress source,
                              CachePolicy policy) {
  asm volatile(
      "cp.async.bulk.tensor.5d.global.shared::cta.bulk_group.L2::cache_hint"
      " [%0, {%1, %2, %3, %4, %5}], [%6], %7;" ::"l"(map),
      "r"(at[0]), "r"(at[1]), "r"(at[2]), "r"(at[3]), "r"(at[4]), "r"(source), "l"(policy)
      : "memory");
}

// Stores consecutive, aligned chunks, for which it needs no map. It joins a group as tma_store
// does.
JAXGEMM_DEVICE void bulk_store(void* destination, SharedAddress source, int bytes) {
  asm volatile("cp.async.bulk.global.shared::cta.bulk_group [%0], [%1], %2;" ::"l"(destination),
               "r"(source), "r"(bytes)
               : "memory");
}

JAXGEMM_DEVICE void tma_store_commit() { asm volatile("cp.async.bulk.commit_group;" ::: "memory"); }

// Waits until at most kPending of this thread's newest store groups still read shared memory.
template <int kPending>
JAXGEMM_DEVICE void tma_store_wait_read() {
  asm volatile("cp.async.bulk.wait_group.read %0;" ::"n"(kPending) : "memory");
}

}  // namespace jaxgemm::ptx
