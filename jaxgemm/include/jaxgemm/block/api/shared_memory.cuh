// Shared memory that the user declares, and block::dynamic_shared.
#pragma once

#include "jaxgemm/ptx/launch.cuh"

namespace jaxgemm {

// Room for a Tile or a Pipeline. Swizzles count from its start, so any chunk boundary will do.
template <int kBytes>
class SharedStorage {
 public:
  SharedStorage() = default;
  SharedStorage(const SharedStorage&) = delete;  // A copy would not be in shared memory.
  SharedStorage& operator=(const SharedStorage&) = delete;

 private:
  Chunk chunks_[kBytes / kChunkBytes];
};

template <int kBytes>
JAXGEMM_DEVICE SharedAddress address_of(const SharedStorage<kBytes>& storage) {
  ptx::require(ptx::is_shared(&storage), "a Tile or a Pipeline lies in shared memory");
  return ptx::shared_address(&storage);
}

namespace block {

// The start of dynamic shared memory as a T: a Tile, a Pipeline, or a struct or union of several.
// Launch the kernel with sizeof(T) bytes of it or more.
template <class T>
JAXGEMM_DEVICE T& dynamic_shared() {
  ptx::require(ptx::dynamic_shared_bytes() >= sizeof(T),
               "the launch has sizeof(T) bytes of dynamic shared memory");
  return *static_cast<T*>(ptx::dynamic_shared_pointer());
}

}  // namespace block
}  // namespace jaxgemm
