// The CUDA built-ins that a user's kernel has and the generated ones do without.
#pragma once

#include "jaxgemm/ptx/launch.cuh"
#include "jaxgemm/ptx/thread.cuh"

namespace jaxgemm::emu {
struct Index {
  int x;
};
}  // namespace jaxgemm::emu

EMU_EXPORT int emu_static_shared_bytes() { return jaxgemm::emu::static_shared_bytes(); }

#define threadIdx (jaxgemm::emu::Index{jaxgemm::ptx::thread_index()})
#define blockIdx (jaxgemm::emu::Index{jaxgemm::ptx::block_index()})
#define __syncthreads jaxgemm::ptx::sync_block
// One copy serves all blocks, because the emulator runs one at a time.
#define __shared__ static

#define expf __builtin_expf
#define fmaxf __builtin_fmaxf
