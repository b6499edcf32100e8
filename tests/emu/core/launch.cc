// A kernel's questions about its launch, and its failed assertions.
#include "jaxgemm/ptx/launch.cuh"

#include "machine.h"

namespace jaxgemm::emu {

alignas(kChunkBytes) char dynamic_shared[kMostSharedBytes];

int shared_bytes() { return launch().shared_bytes; }

}  // namespace jaxgemm::emu

namespace jaxgemm::ptx {

using namespace emu;

int thread_count() { return launch().threads; }

void require(bool holds, const char* rule, Site site) {
  if (holds) return;
  begin("assert", site);
  fail("failed assertion: %s", rule);
}

}  // namespace jaxgemm::ptx
