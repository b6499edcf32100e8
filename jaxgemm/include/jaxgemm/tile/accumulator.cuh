// A warp's share of an output tile, in registers. mma.sync and wgmma lay it out alike.
#pragma once

#include "jaxgemm/types.cuh"

namespace jaxgemm {

constexpr int kStripRows = 16;
constexpr int kMmaDepth = 16;  // Elements of K that one tensor-core instruction consumes.

// In each 8 columns of a strip of 16 rows, a lane holds four values: a pair of neighbours, and the
// pair 8 rows below it.
constexpr int kPairPitch = 8;
JAXGEMM_CONSTEXPR int lane_row(int lane) { return lane / 4; }
JAXGEMM_CONSTEXPR int lane_column(int lane) { return lane % 4 * 2; }
// How far the value with this index lies from the lane's first.
JAXGEMM_CONSTEXPR int value_row(int index) { return index / 2 % 2 * (kStripRows / 2); }
JAXGEMM_CONSTEXPR int value_column(int index) { return index / 4 * kPairPitch + index % 2; }

// One element of each product.
template <int kCount, class T = float>
struct Products {
  T values[kCount];
};

// kStrips strips, kStripPitch rows apart. Several products lie side by side, as one wide MMA leaves
// them.
template <int kStrips_, int kColumns_, int kStripPitch_, int kProducts_ = 1>
struct Accumulator {
  static constexpr int kStrips = kStrips_;
  static constexpr int kColumns = kColumns_;
  static constexpr int kStripPitch = kStripPitch_;
  static constexpr int kProducts = kProducts_;
  static constexpr int kValuesPerStrip = kProducts * kColumns * kStripRows / kWarpSize;

  float values[kStrips][kValuesPerStrip];

  // This lane's values from `column` on, which is a multiple of 8.
  JAXGEMM_DEVICE float* at(int strip, int column) { return &values[strip][column / 2]; }

  // Those with this index, counted likewise.
  JAXGEMM_DEVICE Products<kProducts> products(int strip, int column, int index) const {
    Products<kProducts> result;
#pragma unroll
    for (int product = 0; product < kProducts; ++product) {
      result.values[product] = values[strip][(product * kColumns + column) / 2 + index];
    }
    return result;
  }
};

// Where a warp's first strip starts within the block's tile.
struct WarpOrigin {
  int row;
  int column;
};

}  // namespace jaxgemm
