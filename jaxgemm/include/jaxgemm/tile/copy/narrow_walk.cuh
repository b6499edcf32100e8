// How a group of threads shares a tile, in units that are narrower than a chunk.
#pragma once

#include "jaxgemm/tile/global_tensor.cuh"
#include "jaxgemm/tile/shared_tile.cuh"

namespace jaxgemm {

// Neighbouring threads take neighbouring units of a line. Unlike ChunkWalk's, a step may be too few
// lines to keep the swizzle's phase.
template <class Tile, int kThreads, int kUnitBytes>
class NarrowWalk {
  using T = typename Tile::Element;

 public:
  static constexpr int kUnit = kUnitBytes / sizeof(T);
  static constexpr int kUnitsPerLine = Tile::kInner / kUnit;
  static constexpr int kLinesPerStep = kThreads / kUnitsPerLine;
  static constexpr int kSteps = Tile::kOuter / kLinesPerStep;
  static_assert(kSteps * kThreads == Tile::kOuter * kUnitsPerLine);

  JAXGEMM_DEVICE explicit NarrowWalk(uint32_t thread)
      : line_(thread / kUnitsPerLine), inner_(thread % kUnitsPerLine * kUnit) {}

  // Calls visit(step, from) for each of the thread's units. One outside has no lines left.
  template <class Visit>
  JAXGEMM_DEVICE void for_each(const Window<const T>& source, Visit visit) const {
    Window<const T> from = source.moved(line_, inner_);
    if (from.inner_left <= 0) from.outer_left = 0;
#pragma unroll
    for (int step = 0; step < kSteps; ++step, from = from.moved(kLinesPerStep, 0)) {
      visit(step, from);
    }
  }

  JAXGEMM_DEVICE uint32_t offset(int step) const {
    const int line = step * kLinesPerStep;
    const int phase = line % kSwizzleLines;
    return Tile::moved(Tile::offset(line_, inner_) ^ Tile::offset(phase, 0), line - phase, 0);
  }

 private:
  const int line_;
  const int inner_;
};

}  // namespace jaxgemm
