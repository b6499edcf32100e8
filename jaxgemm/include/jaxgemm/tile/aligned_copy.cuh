// Fills a shared tile with cp.async, from a matrix whose lines start on chunks.
#pragma once

#include "jaxgemm/ptx/cp_async.cuh"
#include "jaxgemm/tile/chunk_walk.cuh"
#include "jaxgemm/tile/global_tensor.cuh"

namespace jaxgemm {

// With kEdges, whatever lies outside the matrix becomes zero. Both operands need that along K,
// since zero times a stray NaN is NaN.
template <class Tile, int kThreads, bool kEdges>
struct AlignedCopy {
  using T = typename Tile::Element;
  using Walk = ChunkWalk<Tile, kThreads>;

  const Walk walk;

  JAXGEMM_DEVICE explicit AlignedCopy(int thread) : walk(thread) {}

  // Issues one of `parts` equal shares, so that a mainloop can spread them among its MMAs.
  JAXGEMM_DEVICE void issue(SharedAddress tile, const Window<const T>& source, int part,
                            int parts) const {
    const Window<const T> mine = source.moved(walk.line, walk.inner());
#pragma unroll
    for (int step = 0; step < Walk::kSteps; ++step) {
      if (step * parts / Walk::kSteps != part || !walk.has(step)) continue;
      const Window<const T> from = mine.moved(Walk::outer_of(step), Walk::inner_of(step));
      if constexpr (kEdges) {
        const int elements = from.outer_left > 0 ? clamp(from.inner_left, kChunkElements<T>) : 0;
        ptx::cp_async(tile + walk.offset(step), from.origin, elements * sizeof(T));
      } else {
        ptx::cp_async(tile + walk.offset(step), from.origin);
      }
    }
  }
};

}  // namespace jaxgemm
