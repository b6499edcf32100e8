// A block multiplies two shared tiles with ldmatrix and mma.sync.
#pragma once

#include "jaxgemm/block/warp_grid.cuh"
#include "jaxgemm/ptx/matrix.cuh"
#include "jaxgemm/ptx/mma.cuh"
#include "jaxgemm/tile/operands.cuh"

namespace jaxgemm {

template <class A_, class B_, int kWarpsM, int kWarpsN>
class WarpMma {
 public:
  using A = A_;
  using B = B_;
  using T = typename A::Shared::Element;
  using Grid = WarpGrid<A::kRows, B::kRows, kWarpsM, kWarpsN, B::kParts>;
  using Acc = typename Grid::Acc;
  static constexpr int kThreads = Grid::kThreads;
  static constexpr int kRows = Grid::kRows;
  static constexpr int kColumns = Grid::kColumns;
  static constexpr int kSteps = A::kDepth / kMmaDepth;
  static constexpr int kFragmentRows = 16;  // One ldmatrix fetches 16 rows by 16 of K.

  // This warp's operands for one step of 16 along K.
  struct Fragments {
    uint32_t a[kRows / kFragmentRows][4];
    uint32_t b[B::kParts][kColumns / kFragmentRows][4];
  };

  const WarpOrigin origin;

  JAXGEMM_DEVICE WarpMma(int warp, int lane)
      : origin(Grid::origin(warp)),
        // mma wants A's four 8x8 matrices rows first, and B's K first.
        a_start_(lane_offset<A>(origin.row + (lane & 8), lane / 16 * 8, lane)),
        b_start_(lane_offset<B>(origin.column + lane / 16 * 8, lane & 8, lane)) {}

  JAXGEMM_DEVICE void load(Fragments& fragments, SharedAddress a, SharedAddress b, int step) const {
    load_operand<A>(fragments.a, a, a_start_, step);
#pragma unroll
    for (int part = 0; part < B::kParts; ++part) {
      load_operand<B>(fragments.b[part], b + part * B::Shared::kBytes, b_start_, step);
    }
  }

  static JAXGEMM_DEVICE void multiply(Acc& acc, const Fragments& fragments) {
#pragma unroll
    for (int column = 0; column < B::kParts * kColumns; column += 8) {
      const uint32_t* b =
          &fragments.b[column / kColumns][column % kColumns / kFragmentRows][column / 8 % 2 * 2];
#pragma unroll
      for (int i = 0; i < Acc::kStrips; ++i) {
        // Snaking through the strips lets each MMA reuse an operand of the one before.
        const int strip = column / 8 % 2 ? Acc::kStrips - 1 - i : i;
        ptx::mma<T>(acc.at(strip, column), fragments.a[strip], b[0], b[1]);
      }
    }
  }

  // acc += a b for whole tiles, with the code for kUnroll steps.
  template <int kUnroll>
  JAXGEMM_DEVICE void multiply(Acc& acc, SharedAddress a, SharedAddress b) const {
#pragma unroll kUnroll
    for (int step = 0; step < kSteps; ++step) {
      Fragments fragments;
      load(fragments, a, b, step);
      multiply(acc, fragments);
    }
  }

 private:
  // A lane points ldmatrix at one stored line of the 8x8 matrix that starts at (row, k).
  template <class Operand>
  static JAXGEMM_DEVICE uint32_t lane_offset(int row, int k, int lane) {
    return Operand::kColumnMajor ? Operand::offset(row, k + lane % 8)
                                 : Operand::offset(row + lane % 8, k);
  }

  template <class Operand, int kCount>
  static JAXGEMM_DEVICE void load_operand(uint32_t (&fragments)[kCount][4], SharedAddress tile,
                                          uint32_t start, int step) {
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      const uint32_t offset = Operand::moved(start, i * kFragmentRows, step * kMmaDepth);
      ptx::ldmatrix<Operand::kColumnMajor>(fragments[i], tile + offset);
    }
  }

  const uint32_t a_start_;
  const uint32_t b_start_;
};

}  // namespace jaxgemm
