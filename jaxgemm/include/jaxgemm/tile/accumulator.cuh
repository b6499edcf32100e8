// A warp's share of an output tile, in registers. mma.sync and wgmma lay it out alike.
#pragma once

#include "jaxgemm/types.cuh"

namespace jaxgemm {

constexpr int kStripRows = 16;
constexpr int kMmaDepth = 16;  // Elements of K that one tensor-core instruction consumes.

// kStrips strips of 16 rows, kStripPitch rows apart. In each 8 columns of a strip, a lane holds
// four values: columns 2 * (lane % 4) and the next, of row lane / 4 and of the row 8 below it.
template <int kStrips_, int kColumns_, int kStripPitch_>
struct Accumulator {
  static constexpr int kStrips = kStrips_;
  static constexpr int kColumns = kColumns_;
  static constexpr int kStripPitch = kStripPitch_;
  static constexpr int kValuesPerStrip = kStripRows * kColumns / kWarpSize;

  float values[kStrips][kValuesPerStrip];

  // This lane's values from `column` on, which is a multiple of 8.
  JAXGEMM_DEVICE float* at(int strip, int column) { return &values[strip][column / 2]; }
};

// Where a warp's first strip starts within the block's tile.
struct WarpOrigin {
  int row;
  int column;
};

}  // namespace jaxgemm
