// Emulates the header of this name. The instructions are modelled in core/memory.cc.
#pragma once

#include "emu/site.h"
#include "jaxgemm/types.cuh"

namespace jaxgemm::emu {
void cp_async(int size, SharedAddress destination, const void* source, int bytes, Site site);
void cp_async_wait(int pending, Site site);
}  // namespace jaxgemm::emu

namespace jaxgemm::ptx {

inline void cp_async(SharedAddress destination, const void* source, int bytes, Site site = Site()) {
  emu::cp_async(kChunkBytes, destination, source, bytes, site);
}

template <int kSize>
void cp_async_unit(bool wanted, SharedAddress destination, const void* source, bool writes_zeros,
                   Site site = Site()) {
  static_assert(kSize == 4 || kSize == 8 || kSize == 16);
  if (wanted) emu::cp_async(kSize, destination, source, writes_zeros ? 0 : kSize, site);
}

inline void cp_async_if(bool wanted, SharedAddress destination, const void* source,
                        Site site = Site()) {
  if (wanted) cp_async(destination, source, kChunkBytes, site);
}

void cp_async_arrive(SharedAddress barrier, Site = Site());
void cp_async_commit();

template <int kPending>
void cp_async_wait(Site site = Site()) {
  static_assert(kPending >= 0);
  emu::cp_async_wait(kPending, site);
}

}  // namespace jaxgemm::ptx
