// How the warps of a block share an output tile.
#pragma once

#include "jaxgemm/tile/accumulator.cuh"

namespace jaxgemm {

template <int kTileRows, int kTileColumns, int kWarpsM, int kWarpsN, int kProducts = 1,
          class Sum = float>
struct WarpGrid {
  static constexpr int kThreads = kWarpsM * kWarpsN * kWarpSize;
  static constexpr int kRows = kTileRows / kWarpsM;
  static constexpr int kColumns = kTileColumns / kWarpsN;
  static_assert(kRows * kWarpsM == kTileRows && is_power_of_two(kRows) && kRows >= 16 &&
                    kColumns * kWarpsN == kTileColumns && is_power_of_two(kColumns) &&
                    kColumns >= 16,
                "each warp's share must measure a power of two each way, and at least 16");

  using Acc = Accumulator<kRows / kStripRows, kColumns, kStripRows, kProducts, Sum>;

  static JAXGEMM_DEVICE WarpOrigin origin(int warp) {
    return {warp % kWarpsM * kRows, warp / kWarpsM * kColumns};
  }
};

}  // namespace jaxgemm
