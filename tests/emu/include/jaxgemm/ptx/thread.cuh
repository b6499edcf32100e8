// Emulates the header of this name. The instructions are modelled in core/thread.cc.
#pragma once

#include "emu/site.h"
#include "jaxgemm/types.cuh"

namespace jaxgemm::emu {
void set_registers(int count, bool grow, Site site);
}

namespace jaxgemm::ptx {

int thread_index();
int block_index();
int block_count();

uint32_t shuffle(uint32_t value, int lane, Site = Site());
inline float shuffle_float(float value, int lane, Site site = Site()) {
  return __builtin_bit_cast(float, shuffle(__builtin_bit_cast(uint32_t, value), lane, site));
}
inline int broadcast(int value, Site site = Site()) { return shuffle(value, 0, site); }
uint32_t warp_max(uint32_t value, Site = Site());
inline bool warp_all(bool holds, Site site = Site()) { return !warp_max(!holds, site); }
bool elect_one(Site = Site());

void sync_warp(Site = Site());
void sync_block(Site = Site());
void barrier_sync(int id, int threads, Site = Site());
void barrier_arrive(int id, int threads, Site = Site());
void cluster_arrive(Site = Site());
void cluster_wait(Site = Site());

template <int kRegisters>
void shrink_registers(Site site = Site()) {
  emu::set_registers(kRegisters, false, site);
}

template <int kRegisters>
void grow_registers(Site site = Site()) {
  emu::set_registers(kRegisters, true, site);
}

}  // namespace jaxgemm::ptx
