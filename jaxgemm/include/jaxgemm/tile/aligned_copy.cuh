// Fills an operand's tiles with cp.async, block after block of K, from lines that start on chunks.
#pragma once

#include "jaxgemm/ptx/convert.cuh"
#include "jaxgemm/ptx/cp_async.cuh"
#include "jaxgemm/tile/chunk_walk.cuh"
#include "jaxgemm/tile/global_tensor.cuh"

namespace jaxgemm {

// With kEdges, whatever lies outside the matrix becomes zero. Both operands need that along K,
// since zero times a stray NaN is NaN.
template <class Operand, int kThreads, bool kEdges>
class AlignedCopy {
  using T = typename Operand::Shared::Element;
  using Walk = ChunkWalk<typename Operand::Shared, kThreads>;

 public:
  JAXGEMM_DEVICE AlignedCopy(int thread, const Window<const T>& first_block)
      : walk_(thread), source_(first_block.moved(walk_.line, walk_.inner())) {}

  // Issues one of `parts` equal shares, so that a mainloop can spread them among its MMAs.
  // Unless `wanted` it reads nothing, but may write zeros.
  JAXGEMM_DEVICE void issue(bool wanted, SharedAddress tile, int part, int parts) const {
    // Otherwise each step's edge test is computed once a kernel, and holds a register for good.
    Window<const T> source = source_;
    if constexpr (kEdges) source.outer_left = ptx::opaque(wanted ? source.outer_left : 0);
#pragma unroll
    for (int step = 0; step < Walk::kSteps; ++step) {
      if (step * parts / Walk::kSteps != part || !walk_.has(step)) continue;
      const Window<const T> from = source.moved(Walk::outer_of(step), Walk::inner_of(step));
      if constexpr (kEdges) {
        const int bytes = clamp(from.inner_left, kChunkElements<T>) * sizeof(T);
        ptx::cp_async(tile + walk_.offset(step), from.origin, from.outer_left > 0 ? bytes : 0);
      } else {
        ptx::cp_async_if(wanted, tile + walk_.offset(step), from.origin);
      }
    }
  }

  // Moves some blocks along K, forwards or back, and by `jump` elements to another layer.
  JAXGEMM_DEVICE void move(int blocks, int64_t jump) {
    const int k = blocks * Operand::kDepth;
    source_ = Operand::kColumnMajor ? source_.moved(k, 0) : source_.moved(0, k);
    source_.origin += jump;
  }

 private:
  const Walk walk_;
  Window<const T> source_;  // From this thread's first chunk.
};

}  // namespace jaxgemm
