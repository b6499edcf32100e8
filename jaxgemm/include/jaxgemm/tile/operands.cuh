// The operands of a GEMM: the type that describes a tile of one, the wrappers that add to that
// type, and where both lie in global memory.
#pragma once

#include "jaxgemm/tile/divisor.cuh"
#include "jaxgemm/tile/gather.cuh"
#include "jaxgemm/tile/scales.cuh"
#include "jaxgemm/tile/shared_tile.cuh"
#include "jaxgemm/tile/work.cuh"

namespace jaxgemm {

// A is M x K and B is N x K, so that the same code serves both: an operand has rows, and K. Its
// tile keeps the orientation that it has in global memory.
template <class T_, int kRows_, int kK_, bool kColumnMajor_,
          int kPanelWidth =
              min_of((kColumnMajor_ ? kRows_ : kK_) / kPacking<T_>, kBankRowBytes / sizeof(T_))>
struct OperandTile {
  using T = T_;
  using Scales = NoScales;
  using Gather = NoGather;
  static constexpr int kRows = kRows_;
  static constexpr int kK = kK_;
  static constexpr bool kColumnMajor = kColumnMajor_;
  static constexpr int kMatrices = 1;  // A stage holds this many such tiles: see Dual.
  static constexpr bool kRagged = false;
  using Shared = SharedTile<T, kColumnMajor ? kK : kRows, (kColumnMajor ? kRows : kK) / kPacking<T>,
                            kPanelWidth>;
  static constexpr int kStoredK = kColumnMajor ? Shared::kOuter : Shared::kInner;

  static JAXGEMM_CONSTEXPR uint32_t offset(int row, int k) {
    return kColumnMajor ? Shared::offset(k, stored(row)) : Shared::offset(row, stored(k));
  }
  static JAXGEMM_CONSTEXPR uint32_t moved(uint32_t start, int row, int k) {
    return kColumnMajor ? Shared::moved(start, k, stored(row))
                        : Shared::moved(start, row, stored(k));
  }

  // Where a slab of the sum lies in the stack.
  static JAXGEMM_CONSTEXPR int stored_slab(int slab) { return slab; }

  static JAXGEMM_DEVICE Position locate(const Work& work, int row, int block, int slab) {
    Position at = work.in_operand<kColumnMajor>(row, block * kK, slab);
    at.inner = stored(at.inner);
    return at;
  }

 private:
  static JAXGEMM_CONSTEXPR int stored(uint32_t inner) { return inner / kPacking<T>; }
};

// The same tile of two matrices of one layout, the second after the first in shared memory. As B,
// it gives two products that share every load of A.
template <class Tile>
struct Dual : Tile {
  static constexpr int kMatrices = 2;
};

// An operand whose stored rows are cut into groups, so that its tiles start at any row.
template <class Tile>
struct Ragged : Tile {
  static constexpr bool kRagged = true;
};

// A ragged operand whose stored rows are picked by indices (tile/gather.cuh). It reads no row of
// the next group.
template <class Tile, bool kHasFill>
struct Gathered : Tile {
  using Gather = jaxgemm::Gather<typename Tile::T, kHasFill>;

  static JAXGEMM_DEVICE Position locate(const Work& work, int row, int block, int slab) {
    Position at = Tile::locate(work, row, block, slab);
    if (!Tile::kColumnMajor) at.outer_limit = work.outer_limit;
    return at;
  }
};

// An operand with block scales (tile/scales.cuh).
template <class Tile, class Scales_>
struct Scaled : Tile {
  using Scales = Scales_;
};

// An operand whose stored slabs each serve several slabs of the sum, as the parts of a float32 do.
// From the lowest up, each two bits of kOrder name the stored slab for the next one.
template <class Tile, uint32_t kOrder>
struct Reordered : Tile {
  static JAXGEMM_CONSTEXPR int stored_slab(int slab) { return kOrder >> 2 * slab & 3; }
};

// The element type that the tensor cores see: the operand's own, or the other's if that is wider.
template <class Operand, class Other>
using MmaType = Choose<(sizeof(typename Operand::T) < sizeof(typename Other::T)), typename Other::T,
                       typename Operand::T>;

// Both operands in global memory, for threads to copy from.
template <class A, class B>
struct GlobalOperands {
  using ElementA = const typename A::T;
  using ElementB = const typename B::T;

  GlobalTensor<ElementA> a;
  GlobalTensor<ElementB> b;
  Divisor blocks_per_slab;
  ElementB* second_b = nullptr;  // The data of a second B.
  typename A::Scales a_scales = {};
  typename B::Scales b_scales = {};
  typename A::Gather a_gather = {};
  typename B::Gather b_gather = {};

  JAXGEMM_DEVICE bool is_a_aligned() const { return a.is_aligned() & a_gather.is_aligned(); }
  JAXGEMM_DEVICE bool is_b_aligned() const {
    return b.is_aligned() & (bytes_past_chunk(second_b) == 0) & b_gather.is_aligned();
  }
  JAXGEMM_DEVICE bool is_aligned() const { return is_a_aligned() & is_b_aligned(); }

  // The elements from the first B to the second.
  JAXGEMM_DEVICE int64_t second_b_distance() const {
    return B::kMatrices > 1 ? second_b - b.data : 0;
  }

  JAXGEMM_DEVICE Position a_position(const Work& work, int block) const {
    const auto [slab, within] = blocks_per_slab.divide(block);
    return A::locate(work, work.row, within, A::stored_slab(slab));
  }
  JAXGEMM_DEVICE Position b_position(const Work& work, int block) const {
    const auto [slab, within] = blocks_per_slab.divide(block);
    return B::locate(work, work.column, within, B::stored_slab(slab));
  }
  JAXGEMM_DEVICE auto a_block(const Work& work, int block) const {
    return a_gather.window(a, a_position(work, block));
  }
  JAXGEMM_DEVICE auto b_block(const Work& work, int block, int matrix = 0) const {
    auto window = b_gather.window(b, b_position(work, block));
    if constexpr (B::kMatrices > 1) window.origin += matrix * second_b_distance();
    return window;
  }
};

}  // namespace jaxgemm
