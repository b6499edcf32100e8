// One stage of a pipeline: a block of K of both operands.
#pragma once

#include "jaxgemm/tile/divisor.cuh"
#include "jaxgemm/tile/shared_tile.cuh"
#include "jaxgemm/tile/work.cuh"

namespace jaxgemm {

// A is M x K and B is N x K, so that one piece of code serves both: an operand has rows, and K.
// Its tile keeps the orientation that it has in global memory.
template <class T, int kRows_, int kDepth_, bool kColumnMajor_,
          int kPanelWidth = min_of(kColumnMajor_ ? kRows_ : kDepth_, kBankRowBytes / sizeof(T))>
struct OperandTile {
  static constexpr int kRows = kRows_;
  static constexpr int kDepth = kDepth_;
  static constexpr bool kColumnMajor = kColumnMajor_;
  static constexpr int kParts = 1;
  using Shared =
      SharedTile<T, kColumnMajor ? kDepth : kRows, kColumnMajor ? kRows : kDepth, kPanelWidth>;

  static JAXGEMM_CONSTEXPR uint32_t offset(int row, int k) {
    return kColumnMajor ? Shared::offset(k, row) : Shared::offset(row, k);
  }
  static JAXGEMM_CONSTEXPR uint32_t moved(uint32_t start, int row, int k) {
    return kColumnMajor ? Shared::moved(start, k, row) : Shared::moved(start, row, k);
  }

  // `block` is a block of K, divided by the number of blocks in a layer.
  static JAXGEMM_DEVICE Position locate(const Work& work, int row, Division block) {
    return work.locate<kColumnMajor>(row, block.remainder * kDepth, block.quotient);
  }
};

// The same tile of two matrices of one layout, the second after the first in shared memory. As B,
// it gives two products that share every load of A.
template <class Tile>
struct Twins : Tile {
  static constexpr int kParts = 2;
};

// Both operands in global memory, for threads to copy from.
template <class A, class B>
struct GlobalOperands {
  using T = const typename A::Shared::Element;

  GlobalTensor<T> a;
  GlobalTensor<T> b;
  Divisor blocks_per_layer;
  T* twin = nullptr;  // The data of a second B.

  JAXGEMM_DEVICE bool is_b_aligned() const {
    return b.is_aligned() & (bytes_past_chunk(twin) == 0);
  }
  JAXGEMM_DEVICE bool is_aligned() const { return a.is_aligned() & is_b_aligned(); }

  // The elements from the first B to the second.
  JAXGEMM_DEVICE int64_t twin_distance() const { return B::kParts > 1 ? twin - b.data : 0; }

  JAXGEMM_DEVICE Position a_position(const Work& work, int block) const {
    return A::locate(work, work.row, blocks_per_layer.divide(block));
  }
  JAXGEMM_DEVICE Position b_position(const Work& work, int block) const {
    return B::locate(work, work.column, blocks_per_layer.divide(block));
  }
  JAXGEMM_DEVICE Window<T> a_block(const Work& work, int block) const {
    return a.window(a_position(work, block));
  }
  JAXGEMM_DEVICE Window<T> b_block(const Work& work, int block, int part = 0) const {
    Window<T> window = b.window(b_position(work, block));
    window.origin += part * twin_distance();
    return window;
  }
};

}  // namespace jaxgemm
