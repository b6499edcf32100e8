// Emulates the header of this name. The instructions are modelled in core/tma.cc.
#pragma once

#include "emu/site.h"
#include "jaxgemm/types.cuh"

namespace jaxgemm::emu {
void tma_store_wait_read(int pending, Site site);
}

namespace jaxgemm::ptx {

struct alignas(64) TensorMap {
  uint64_t opaque[16];
};

inline void tma_prefetch_map(const TensorMap*) {}

// There is no cache here, so the copies below ignore their policy.
using CachePolicy = uint64_t;

void tma_load(SharedAddress destination, const TensorMap* map, const int (&at)[5],
              SharedAddress barrier, CachePolicy = 0, Site = Site());
void tma_multicast(SharedAddress destination, const TensorMap* map, const int (&at)[5],
                   SharedAddress barrier, uint16_t blocks, CachePolicy = 0, Site = Site());
void tma_store(const TensorMap* map, const int (&at)[5], SharedAddress source, CachePolicy = 0,
               Site = Site());
void bulk_store(void* destination, SharedAddress source, int bytes, Site = Site());
void tma_store_commit();

template <int kPending>
void tma_store_wait_read(Site site = Site()) {
  static_assert(kPending >= 0);
  emu::tma_store_wait_read(kPending, site);
}

}  // namespace jaxgemm::ptx
