// A fused function's input that is laid out as the result is, such as a residual. Each piece of it
// comes through a buffer in shared memory, in whole lines: fetched pair by pair, it would take L2
// as many requests as both operands of a short K.
#pragma once

#include "jaxgemm/block/epilogue/piece.cuh"
#include "jaxgemm/tile/copy/aligned.cuh"
#include "jaxgemm/tile/input.cuh"

namespace jaxgemm {

// Its strides must be whole chunks. kSlot numbers the staged inputs.
template <class Piece, int kSlot>
struct StagedInput {
  using T = typename Piece::T;
  using Tile = typename Piece::Tile;
  using Writers = typename Piece::Writers;
  static constexpr int kBuffers = 1;

  GlobalTensor<const T> tensor;

  template <int kWidth>
  struct Fragment {
    Pair<T> pairs[Piece::kPairs];

    JAXGEMM_DEVICE Value<T> operator[](int index) const { return pairs[index / 2][index % 2]; }
  };

  // Starts to fetch a piece. All writers call this, once they have read the piece before.
  JAXGEMM_DEVICE void request(const Place<Writers>& place) const {
    const Window<const T> from = Piece::clip(tensor.window(place.position), place.width);
    const SharedAddress buffer = place.writers.input_buffer(kSlot);
    const int rank = ptx::opaque(Writers::rank());
    if (tensor.is_aligned()) {
      AlignedCopy<AsOperand, Writers::kThreads, true>(rank, from).issue(true, buffer, 0, 1);
    } else {
      copy_elements(rank, from, buffer);
    }
  }

  template <int kWidth>
  JAXGEMM_DEVICE Fragment<kWidth> fragment(const Place<Writers>& place) const {
    Fragment<kWidth> result;
    Piece::read(place.writers.input_buffer(kSlot), place.width, result.pairs);
    return result;
  }

 private:
  // The buffer, described as AlignedCopy expects an operand to be.
  struct AsOperand {
    using Shared = Tile;
    static constexpr int kParts = 1;
  };

  // For a misaligned pointer from XLA. That is rare, so this aims for little code, not speed.
  static JAXGEMM_DEVICE void copy_elements(int rank, const Window<const T>& from,
                                           SharedAddress buffer) {
#pragma unroll 1
    for (uint32_t i = rank; i < Tile::kOuter * Tile::kInner; i += Writers::kThreads) {
      const int line = i / Tile::kInner;
      const int inner = i % Tile::kInner;
      const bool is_inside = line < from.outer_left && inner < from.inner_left;
      const Bits<T> bits =
          ptx::load_global_if<sizeof(T)>(is_inside, from.moved(line, inner).origin);
      ptx::store_shared(buffer + Tile::offset(line, inner), bits);
    }
  }
};

}  // namespace jaxgemm
