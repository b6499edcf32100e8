// Emulates the header of this name. The instructions are modelled in core/mbarrier.cc.
#pragma once

#include "emu/site.h"
#include "jaxgemm/types.cuh"

namespace jaxgemm::ptx {

constexpr int kMbarrierBytes = 8;

void mbarrier_init(SharedAddress barrier, int arrivals, Site = Site());
void mbarrier_fence_init();
void mbarrier_arrive(SharedAddress barrier, Site = Site());
void mbarrier_arrive_at(SharedAddress barrier, int rank, Site = Site());
void store_and_arrive_at(SharedAddress address, uint32_t word, SharedAddress barrier, int rank,
                         Site = Site());
SharedAddress in_block(SharedAddress address, int rank);
void send_chunk(SharedAddress address, const void* values, SharedAddress barrier, Site = Site());
void mbarrier_arrive_expecting(SharedAddress barrier, int bytes, Site = Site());
void mbarrier_wait(SharedAddress barrier, int parity, Site = Site());

}  // namespace jaxgemm::ptx
