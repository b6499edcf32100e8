// Stands in for the header of this name.
#pragma once

#include "jaxgemm/ptx/memory.cuh"

namespace jaxgemm::ptx {

template <class Value>
void reload_if(bool wanted, Value& value, const void* address, Site site = Site()) {
  if (wanted) load_global(value, address, site);
}

}  // namespace jaxgemm::ptx
