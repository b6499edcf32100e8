// How threads share a tile, in units of up to a chunk.
#pragma once

#include "jaxgemm/tile/global_tensor.cuh"
#include "jaxgemm/tile/shared_tile.cuh"

namespace jaxgemm {

// Neighbouring threads take neighbouring units of a stored row. Unlike ChunkWalk's, a step may be
// too few rows to keep the swizzle's phase, or only a part of one row.
template <class Tile, int kThreads, int kUnitBytes>
class UnitWalk {
  using T = typename Tile::Element;
  static constexpr int kUnit = kUnitBytes / sizeof(T);
  static constexpr int kUnitsPerRow = Tile::kInner / kUnit;
  static constexpr int kUnits = Tile::kOuter * kUnitsPerRow;
  static_assert(is_power_of_two(kUnits) && is_power_of_two(kThreads));

 public:
  static constexpr int kSteps = ceil_div(kUnits, kThreads);

  JAXGEMM_DEVICE explicit UnitWalk(uint32_t thread)
      : outer_(outer_of(thread)), inner_(inner_of(thread)) {}

  // Whether the thread has any unit. A small tile has fewer units than there are threads.
  JAXGEMM_DEVICE bool takes_part() const { return kUnits >= kThreads || outer_ < Tile::kOuter; }

  // Calls visit(step, address, is_inside) for each of the thread's units.
  template <class Visit>
  JAXGEMM_DEVICE void for_each(const Window<const T>& source, Visit visit) const {
    Window<const T> row = source.moved(outer_, inner_);
#pragma unroll
    for (int step = 0; step < kSteps; ++step) {
      const int inner = inner_of(step * kThreads);
      if (step > 0 && inner == 0) row = row.moved(ceil_div(kThreads, kUnitsPerRow), 0);
      visit(step, row.origin + inner, row.outer_left > 0 && row.inner_left > inner);
    }
  }

  JAXGEMM_DEVICE uint32_t offset(int step) const {
    const int outer = outer_of(step * kThreads);
    const int phase = outer % kSwizzleRows;
    return Tile::moved(Tile::offset(outer_, inner_) ^ Tile::offset(phase, 0), outer - phase,
                       inner_of(step * kThreads));
  }

 private:
  static JAXGEMM_CONSTEXPR int outer_of(uint32_t unit) { return unit / kUnitsPerRow; }
  static JAXGEMM_CONSTEXPR int inner_of(uint32_t unit) { return unit % kUnitsPerRow * kUnit; }

  const int outer_;
  const int inner_;
};

}  // namespace jaxgemm
