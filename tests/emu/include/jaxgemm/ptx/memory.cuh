// Emulates the header of this name. The instructions are modelled in core/memory.cc.
#pragma once

#include "emu/site.h"
#include "jaxgemm/types.cuh"

namespace jaxgemm::emu {
void load_global(void* value, const void* address, int bytes, Site site);
void store_global(void* address, const void* value, int bytes, Site site);
void load_shared(void* value, SharedAddress address, int bytes, Site site,
                 bool may_be_unwritten = false);
void store_shared(SharedAddress address, const void* value, int bytes, Site site);
}  // namespace jaxgemm::emu

namespace jaxgemm::ptx {

SharedAddress shared_memory();

template <class Value>
void load_global(Value& value, const void* address, Site site = Site()) {
  emu::load_global(&value, address, sizeof(value), site);
}

inline void load_volatile(Chunk& value, const void* address, Site site = Site()) {
  load_global(value, address, site);
}

template <int kBytes>
auto load_global_if(bool wanted, const void* address, Site site = Site()) {
  Choose<kBytes == 8, uint64_t, uint32_t> value = 0;
  if (wanted) emu::load_global(&value, address, kBytes, site);
  return value;
}

inline void load_global_if(bool wanted, Chunk& value, const void* address, Site site = Site()) {
  if (wanted) load_global(value, address, site);
}

// A prefetch of an address that is not mapped may fault, as a load would.
inline void prefetch(const void* address, Site site = Site()) {
  uint8_t byte;
  load_global(byte, address, site);
}

// No other thread runs between the load and the store.
inline void atomic_max(uint32_t* address, uint32_t value, Site site = Site()) {
  uint32_t old;
  load_global(old, address, site);
  emu::store_global(address, value > old ? &value : &old, sizeof(value), site);
}

inline void atomic_add(uint32_t* address, uint32_t value, Site site = Site()) {
  uint32_t old;
  load_global(old, address, site);
  value += old;
  emu::store_global(address, &value, sizeof(value), site);
}

inline uint32_t atomic_increment(uint32_t* address, Site site = Site()) {
  uint32_t before;
  load_global(before, address, site);
  const uint32_t after = before + 1;
  emu::store_global(address, &after, sizeof(after), site);
  return before;
}

template <class Value>
void store_global(void* address, const Value& value, Site site = Site()) {
  emu::store_global(address, &value, sizeof(value), site);
}

template <class Word>
void store_global_if(bool wanted, void* address, Word value, Site site = Site()) {
  if (wanted) store_global(address, value, site);
}

template <class Value>
void load_shared(Value& value, SharedAddress address, Site site = Site()) {
  emu::load_shared(&value, address, sizeof(value), site);
}

// What was never written reads as poison, which shows if it reaches a result.
template <int kBytes>
uint32_t load_operand(SharedAddress address, Site site = Site()) {
  uint32_t word = 0;
  emu::load_shared(&word, address, kBytes, site, true);
  return word;
}
template <int kCount>
void load_operand(uint32_t (&words)[kCount], SharedAddress address, Site site = Site()) {
  emu::load_shared(words, address, sizeof(words), site, true);
}

template <class Value>
void store_shared(SharedAddress address, const Value& value, Site site = Site()) {
  emu::store_shared(address, &value, sizeof(value), site);
}

inline void store_shared(SharedAddress address, uint32_t first, uint32_t second,
                         Site site = Site()) {
  const uint32_t pair[] = {first, second};
  emu::store_shared(address, pair, sizeof(pair), site);
}

void fence_proxy_async();

}  // namespace jaxgemm::ptx
