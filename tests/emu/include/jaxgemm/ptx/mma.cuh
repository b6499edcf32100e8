// Stands in for the header of this name. The instructions are modelled in core/matrix.cc.
#pragma once

#include "emu/format.h"
#include "emu/site.h"
#include "jaxgemm/types.cuh"

namespace jaxgemm::emu {
void mma(Format format, float* d, const uint32_t* a, uint32_t b0, uint32_t b1, Site site);
}

namespace jaxgemm::ptx {

template <class T>
void mma(float* d, const uint32_t (&a)[4], uint32_t b0, uint32_t b1, Site site = Site()) {
  emu::mma(emu::kFormat<T>, d, a, b0, b1, site);
}

}  // namespace jaxgemm::ptx
