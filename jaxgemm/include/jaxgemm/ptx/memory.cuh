// Ordinary loads and stores. Each must be aligned to its own size.
#pragma once

#include "jaxgemm/types.cuh"

namespace jaxgemm::ptx {

// The start of the block's dynamic shared memory, aligned to the period of the widest swizzle.
JAXGEMM_DEVICE SharedAddress shared_memory() {
  extern __shared__ __align__(1024) unsigned char dynamic_shared_memory[];
  return static_cast<SharedAddress>(__cvta_generic_to_shared(dynamic_shared_memory));
}

// Global loads take the read-only path: no kernel uses what it has written. Where a result
// overwrites an input, each element is stored only after its own load.
JAXGEMM_DEVICE void load_global(uint16_t& value, const void* address) {
  asm volatile("ld.global.nc.b16 %0, [%1];" : "=h"(value) : "l"(address));
}
JAXGEMM_DEVICE void load_global(Chunk& value, const void* address) {
  asm volatile("ld.global.nc.v4.b32 {%0, %1, %2, %3}, [%4];"
               : "=r"(value.word[0]), "=r"(value.word[1]), "=r"(value.word[2]), "=r"(value.word[3])
               : "l"(address));
}

// Loads what other blocks of the same kernel change, of which L1 could hold an old copy.
JAXGEMM_DEVICE void load_volatile(Chunk& value, const void* address) {
  asm volatile("ld.volatile.global.v4.b32 {%0, %1, %2, %3}, [%4];"
               : "=r"(value.word[0]), "=r"(value.word[1]), "=r"(value.word[2]), "=r"(value.word[3])
               : "l"(address)
               : "memory");
}

// Loads kBytes if `wanted`, or returns 0. With a branch, each load would compute its own address.
template <int kBytes>
JAXGEMM_DEVICE auto load_global_if(bool wanted, const void* address) {
#define JAXGEMM_LOAD_IF(type, constraint)                                                   \
  asm volatile("{ .reg .pred p; setp.ne.b32 p, %2, 0; @p ld.global.nc." type " %0, [%1]; }" \
               : constraint(value)                                                          \
               : "l"(address), "r"(int{wanted}))
  Choose<kBytes == 8, uint64_t, uint32_t> value = 0;
  if constexpr (kBytes == 1) JAXGEMM_LOAD_IF("u8", "+r");
  if constexpr (kBytes == 2) JAXGEMM_LOAD_IF("u16", "+r");
  if constexpr (kBytes == 4) JAXGEMM_LOAD_IF("u32", "+r");
  if constexpr (kBytes == 8) JAXGEMM_LOAD_IF("u64", "+l");
  return value;
#undef JAXGEMM_LOAD_IF
}

// Loads a chunk if `wanted`, or leaves `value` as it is.
JAXGEMM_DEVICE void load_global_if(bool wanted, Chunk& value, const void* address) {
  asm volatile(
      "{ .reg .pred p; setp.ne.b32 p, %5, 0; @p ld.global.nc.v4.b32 {%0, %1, %2, %3}, [%4]; }"
      : "+r"(value.word[0]), "+r"(value.word[1]), "+r"(value.word[2]), "+r"(value.word[3])
      : "l"(address), "r"(int{wanted}));
}

JAXGEMM_DEVICE void prefetch(const void* address) {
  asm volatile("prefetch.global.L1 [%0];" ::"l"(address));
}

// The outcome of these two does not depend on the order in which threads arrive.
JAXGEMM_DEVICE void atomic_add(uint32_t* address, uint32_t value) {
  asm volatile("red.global.add.u32 [%0], %1;" ::"l"(address), "r"(value) : "memory");
}
JAXGEMM_DEVICE void atomic_max(uint32_t* address, uint32_t value) {
  asm volatile("red.global.max.u32 [%0], %1;" ::"l"(address), "r"(value) : "memory");
}

// Returns the count before. The thread waits for that only where it uses it, which it would not
// with `atom.add`: ptxas merges a warp's additions, and shuffles the answer at once.
JAXGEMM_DEVICE uint32_t atomic_increment(uint32_t* address) {
  uint32_t before;
  asm volatile("atom.global.inc.u32 %0, [%1], 0x7fffffff;" : "=r"(before) : "l"(address));
  return before;
}

// These clobber no memory: a barrier must come before any plain access to what they wrote.
JAXGEMM_DEVICE void store_global(void* address, uint8_t value) {
  asm volatile("st.global.b8 [%0], %1;" ::"l"(address), "r"(uint32_t{value}));
}
JAXGEMM_DEVICE void store_global(void* address, uint16_t value) {
  asm volatile("st.global.b16 [%0], %1;" ::"l"(address), "h"(value));
}
JAXGEMM_DEVICE void store_global(void* address, uint32_t value) {
  asm volatile("st.global.b32 [%0], %1;" ::"l"(address), "r"(value));
}
JAXGEMM_DEVICE void store_global(void* address, const Chunk& value) {
  asm volatile("st.global.v4.b32 [%0], {%1, %2, %3, %4};" ::"l"(address), "r"(value.word[0]),
               "r"(value.word[1]), "r"(value.word[2]), "r"(value.word[3]));
}

// Stores up to a word if `wanted`. With a branch, each store would compute its own address.
template <class Word>
JAXGEMM_DEVICE void store_global_if(bool wanted, void* address, Word value) {
  static_assert(sizeof(Word) <= sizeof(uint32_t));
  asm volatile("{ .reg .pred p; setp.ne.b32 p, %2, 0; @p st.global.b%3 [%0], %1; }" ::"l"(address),
               "r"(uint32_t{value}), "r"(int{wanted}), "n"(8 * sizeof(Word)));
}

// These load from a shared tile into whole registers. Rows past an edge may hold anything.
template <int kBytes>
JAXGEMM_DEVICE uint32_t load_operand(SharedAddress address) {
  uint32_t word;
  asm volatile("ld.shared.u%2 %0, [%1];" : "=r"(word) : "r"(address), "n"(8 * kBytes) : "memory");
  return word;
}
JAXGEMM_DEVICE void load_operand(uint32_t (&words)[2], SharedAddress address) {
  asm volatile("ld.shared.v2.b32 {%0, %1}, [%2];"
               : "=r"(words[0]), "=r"(words[1])
               : "r"(address)
               : "memory");
}
JAXGEMM_DEVICE void load_operand(uint32_t (&words)[4], SharedAddress address) {
  asm volatile("ld.shared.v4.b32 {%0, %1, %2, %3}, [%4];"
               : "=r"(words[0]), "=r"(words[1]), "=r"(words[2]), "=r"(words[3])
               : "r"(address)
               : "memory");
}

JAXGEMM_DEVICE void load_shared(uint8_t& value, SharedAddress address) {
  value = load_operand<1>(address);
}
JAXGEMM_DEVICE void load_shared(uint16_t& value, SharedAddress address) {
  asm volatile("ld.shared.b16 %0, [%1];" : "=h"(value) : "r"(address) : "memory");
}
JAXGEMM_DEVICE void load_shared(uint32_t& value, SharedAddress address) {
  asm volatile("ld.shared.b32 %0, [%1];" : "=r"(value) : "r"(address) : "memory");
}
JAXGEMM_DEVICE void load_shared(Chunk& value, SharedAddress address) {
  load_operand(value.word, address);
}

JAXGEMM_DEVICE void store_shared(SharedAddress address, uint8_t value) {
  asm volatile("st.shared.b8 [%0], %1;" ::"r"(address), "r"(uint32_t{value}) : "memory");
}
JAXGEMM_DEVICE void store_shared(SharedAddress address, uint16_t value) {
  asm volatile("st.shared.b16 [%0], %1;" ::"r"(address), "h"(value) : "memory");
}
JAXGEMM_DEVICE void store_shared(SharedAddress address, uint32_t value) {
  asm volatile("st.shared.b32 [%0], %1;" ::"r"(address), "r"(value) : "memory");
}
JAXGEMM_DEVICE void store_shared(SharedAddress address, uint32_t first, uint32_t second) {
  asm volatile("st.shared.v2.b32 [%0], {%1, %2};" ::"r"(address), "r"(first), "r"(second)
               : "memory");
}
JAXGEMM_DEVICE void store_shared(SharedAddress address, const Chunk& value) {
  asm volatile("st.shared.v4.b32 [%0], {%1, %2, %3, %4};" ::"r"(address), "r"(value.word[0]),
               "r"(value.word[1]), "r"(value.word[2]), "r"(value.word[3])
               : "memory");
}

// Makes this thread's earlier writes to shared memory visible to TMA and wgmma. It needs Hopper.
JAXGEMM_DEVICE void fence_proxy_async() {
  asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
}

}  // namespace jaxgemm::ptx
