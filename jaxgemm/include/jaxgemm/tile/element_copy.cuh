// Fills a shared tile from any matrix, element by element through registers. That takes many more
// accesses than UnalignedCopy, but few instructions and one trip to memory.
#pragma once

#include "jaxgemm/ptx/memory.cuh"
#include "jaxgemm/tile/global_tensor.cuh"

namespace jaxgemm {

template <class Tile, int kThreads>
class ElementCopy {
  static constexpr int kLinesPerStep = kThreads / Tile::kInner;
  static constexpr int kSteps = Tile::kOuter / kLinesPerStep;

 public:
  JAXGEMM_DEVICE explicit ElementCopy(uint32_t thread)
      : line_(thread / Tile::kInner), inner_(thread % Tile::kInner) {}

  // Whatever lies outside the matrix becomes zero.
  template <class T>
  JAXGEMM_DEVICE void load(const Window<const T>& source) {
    Window<const T> from = source.moved(line_, inner_);
    if (from.inner_left <= 0) from.outer_left = 0;
#pragma unroll
    for (int step = 0; step < kSteps; ++step, from = from.moved(kLinesPerStep, 0)) {
      bits_[step] = 0;
      if (from.outer_left > 0) ptx::load_global(bits_[step], from.origin);
    }
  }

  JAXGEMM_DEVICE void store(SharedAddress tile) const {
    const uint32_t start = Tile::offset(line_, inner_);
#pragma unroll
    for (int step = 0; step < kSteps; ++step) {
      const int line = step * kLinesPerStep;
      const int phase = line % kSwizzleLines;
      ptx::store_shared(tile + Tile::moved(start ^ Tile::offset(phase, 0), line - phase, 0),
                        bits_[step]);
    }
  }

 private:
  const int line_;
  const int inner_;
  uint16_t bits_[kSteps];
};

}  // namespace jaxgemm
