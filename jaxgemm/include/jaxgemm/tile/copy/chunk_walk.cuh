// How a group of threads shares the chunks of a tile.
#pragma once

#include "jaxgemm/tile/shared_tile.cuh"

namespace jaxgemm {

// Neighbouring threads take neighbouring chunks of a line, so global accesses coalesce and a line
// stays within one warp. A thread's chunks are numbered in steps, panel by panel.
template <class Tile, int kThreads>
struct ChunkWalk {
  static constexpr int kChunksPerLine = Tile::kLineBytes / kChunkBytes;
  static constexpr int kLinesPerStep = kThreads / kChunksPerLine;
  static constexpr int kStepsPerPanel = ceil_div(Tile::kOuter, kLinesPerStep);
  static constexpr int kSteps = Tile::kPanels * kStepsPerPanel;
  static_assert(kLinesPerStep % kSwizzleLines == 0, "a step must keep the swizzle's phase");

  int line;   // Of the thread's first chunk.
  int chunk;  // Within the line.

  JAXGEMM_DEVICE explicit ChunkWalk(uint32_t thread)
      : line(thread / kChunksPerLine), chunk(thread % kChunksPerLine) {}

  // How far a step lies from the thread's first.
  static JAXGEMM_CONSTEXPR int outer_of(uint32_t step) {
    return step % kStepsPerPanel * kLinesPerStep;
  }
  static JAXGEMM_CONSTEXPR int inner_of(uint32_t step) {
    return step / kStepsPerPanel * Tile::kPanelWidth;
  }

  JAXGEMM_DEVICE int inner() const { return chunk * kChunkElements<typename Tile::Element>; }

  // False where the tile has fewer lines left than a step covers.
  JAXGEMM_DEVICE bool has(int step) const {
    return Tile::kOuter % kLinesPerStep == 0 || line + outer_of(step) < Tile::kOuter;
  }

  JAXGEMM_DEVICE uint32_t offset(int step) const {
    return Tile::moved(Tile::offset(line, inner()), outer_of(step), inner_of(step));
  }
};

}  // namespace jaxgemm
