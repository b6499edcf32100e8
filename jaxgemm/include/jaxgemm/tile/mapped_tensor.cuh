// A global tensor together with the tensor map through which TMA reaches it.
#pragma once

#include "jaxgemm/ptx/tma.cuh"
#include "jaxgemm/tile/global_tensor.cuh"

namespace jaxgemm {

struct TmaCoordinates {
  int at[2 + kStackAxes];
};

template <class T>
struct MappedTensor {
  GlobalTensor<T> tensor;
  const ptx::TensorMap* map;  // Blank unless tensor.is_aligned(): TMA cannot address other tensors.
  ptx::CachePolicy policy;

  JAXGEMM_DEVICE TmaCoordinates coordinates(const Position& at, int outer, int inner) const {
    TmaCoordinates result{{at.inner + inner, at.outer + outer}};
    // A tensor map has no stride 0, so it gives a shared axis the extent 1.
#pragma unroll
    for (int axis = 0; axis < kStackAxes; ++axis) {
      result.at[2 + axis] = tensor.stack_stride[axis] == 0 ? 0 : at.stack[axis];
    }
    return result;
  }
};

}  // namespace jaxgemm
