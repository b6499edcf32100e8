// Fills a shared tile from any matrix, element by element through registers. That takes many more
// accesses than UnalignedCopy, but few instructions and one trip to memory.
#pragma once

#include "jaxgemm/ptx/memory.cuh"
#include "jaxgemm/tile/global_tensor.cuh"

namespace jaxgemm {

template <class Tile, int kThreads>
class ElementCopy {
  using T = typename Tile::Element;
  static constexpr int kLinesPerStep = kThreads / Tile::kInner;
  static constexpr int kSteps = Tile::kOuter / kLinesPerStep;
  static_assert(kSteps * kThreads == Tile::kOuter * Tile::kInner);

 public:
  JAXGEMM_DEVICE explicit ElementCopy(uint32_t thread)
      : line_(thread / Tile::kInner), inner_(thread % Tile::kInner) {}

  // Whatever lies outside the matrix becomes zero.
  JAXGEMM_DEVICE void load(const Window<const T>& source) {
    Window<const T> from = source.moved(line_, inner_);
    if (from.inner_left <= 0) from.outer_left = 0;
#pragma unroll
    for (int step = 0; step < kSteps; ++step, from = from.moved(kLinesPerStep, 0)) {
      bits_[step] = ptx::load_global_if<sizeof(T)>(from.outer_left > 0, from.origin);
    }
  }

  JAXGEMM_DEVICE void store(SharedAddress tile) const {
    const uint32_t start = Tile::offset(line_, inner_);
#pragma unroll
    for (int step = 0; step < kSteps; ++step) {
      const int line = step * kLinesPerStep;
      const int phase = line % kSwizzleLines;
      ptx::store_shared(tile + Tile::moved(start ^ Tile::offset(phase, 0), line - phase, 0),
                        static_cast<Bits<T>>(bits_[step]));
    }
  }

 private:
  const int line_;
  const int inner_;
  uint32_t bits_[kSteps];
};

}  // namespace jaxgemm
