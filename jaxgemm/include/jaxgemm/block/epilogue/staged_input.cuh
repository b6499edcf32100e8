// A fused function's input that is laid out as the result is, such as a residual. Each subtile of
// it comes through a buffer in shared memory, in whole rows: fetched pair by pair, it would take L2
// as many requests as both operands of a short K.
#pragma once

#include "jaxgemm/block/epilogue/subtile.cuh"
#include "jaxgemm/tile/copy/aligned.cuh"
#include "jaxgemm/tile/copy/spare.cuh"
#include "jaxgemm/tile/input.cuh"

namespace jaxgemm {

// The input's strides must be whole chunks. kSlot numbers the staged inputs.
template <class Subtile, int kSlot>
struct StagedInput {
  using T = typename Subtile::T;
  using Tile = typename Subtile::Tile;
  using Writers = typename Subtile::Writers;
  static constexpr int kBuffers = 1;

  GlobalTensor<const T> tensor;

  template <int kWidth>
  struct Fragment {
    Pair<T> pairs[Subtile::kPairs];

    JAXGEMM_DEVICE Pair<T> pair(int index) const { return pairs[index / 2]; }
  };

  // Starts to fetch a subtile. All writers call this, once they have read the subtile before.
  JAXGEMM_DEVICE void request(const Place<Writers>& place) const {
    const Window<const T> from = Subtile::clip(tensor.window(place.position), place.width);
    const SharedAddress buffer = place.writers.input_buffer(kSlot);
    const int rank = ptx::opaque(Writers::rank());
    if (tensor.is_aligned()) {
      AlignedCopy<AsOperand, Writers::kThreads, Edges::kAnywhere>(rank, from)
          .issue(true, buffer, 0, 1);
    } else {
      spare_copy<Tile, Writers::kThreads, 1>(rank, buffer, from);
    }
  }

  template <int kWidth>
  JAXGEMM_DEVICE Fragment<kWidth> fragment(const Place<Writers>& place) const {
    Fragment<kWidth> result;
    Subtile::read(place.writers.input_buffer(kSlot), place.width, result.pairs);
    return result;
  }

 private:
  // The buffer, described as AlignedCopy expects an operand to be.
  struct AsOperand {
    using Shared = Tile;
    static constexpr int kMatrices = 1;
  };
};

}  // namespace jaxgemm
