// Stands in for the header of this name. The instructions are modelled in core/wgmma.cc.
#pragma once

#include "emu/format.h"
#include "emu/site.h"
#include "jaxgemm/types.cuh"

namespace jaxgemm::emu {

// What all lanes of a warp must agree on.
struct Wgmma {
  Format format;
  int n;
  uint64_t a, b;
  bool transpose_a, transpose_b, add;

  bool operator==(const Wgmma&) const = default;
};

void wgmma(const Wgmma& instruction, float* d, Site site);
void wgmma_wait(int pending, Site site);

}  // namespace jaxgemm::emu

namespace jaxgemm::ptx {

void wgmma_fence(Site = Site());
void wgmma_commit(Site = Site());

template <int kPending>
void wgmma_wait(Site site = Site()) {
  static_assert(kPending >= 0);
  emu::wgmma_wait(kPending, site);
}

inline void pin(float&) {}

template <class T, class, bool kTransposeA, bool kTransposeB, int kCount>
void wgmma(float (&d)[kCount], uint64_t a, uint64_t b, bool add, Site site = Site()) {
  static_assert(kCount % 4 == 0 && kCount <= 128, "N must be a multiple of 8, up to 256");
  emu::wgmma({emu::kFormat<T>, 2 * kCount, a, b, kTransposeA, kTransposeB, add}, d, site);
}

}  // namespace jaxgemm::ptx
