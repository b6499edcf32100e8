// Fills an operand's tiles with cp.async, block after block of K, from rows that start on chunks.
#pragma once

#include "jaxgemm/ptx/convert.cuh"
#include "jaxgemm/ptx/cp_async.cuh"
#include "jaxgemm/tile/copy/chunk_walk.cuh"
#include "jaxgemm/tile/global_tensor.cuh"

namespace jaxgemm {

// Where a matrix may end within a tile. A chunk that is cut takes several instructions to copy.
enum class Edges { kNowhere, kBetweenChunks, kAnywhere };

// Whatever lies past an edge becomes zero. Both operands need that along K, since zero times a
// stray NaN is NaN.
template <class Operand, int kThreads, Edges kEdges>
class AlignedCopy {
  using T = typename Operand::Shared::Element;
  using Walk = ChunkWalk<typename Operand::Shared, kThreads>;
  static constexpr int kCopies = Operand::kMatrices * Walk::kSteps;

 public:
  JAXGEMM_DEVICE AlignedCopy(int thread, const Window<const T>& first_block,
                             int64_t second_b_distance = 0)
      : walk_(thread),
        second_b_distance_(second_b_distance),
        source_(first_block.moved(walk_.outer, walk_.inner())) {}

  // Issues one of `shares` equal shares, so that a mainloop can spread them among its MMAs.
  // Unless `wanted` it reads nothing, but may write zeros.
  JAXGEMM_DEVICE void issue(bool wanted, SharedAddress tile, int share, int shares) const {
    // `opaque` keeps each step's edge test inside the K loop. Outside, each would hold a register.
    Window<const T> source = source_;
    if constexpr (kEdges != Edges::kNowhere) {
      source.outer_left = ptx::opaque(wanted ? source.outer_left : 0);
    }
    if constexpr (kEdges == Edges::kBetweenChunks)
      source.inner_left = ptx::opaque(source.inner_left);
#pragma unroll
    for (int copy = 0; copy < kCopies; ++copy) {
      const int matrix = copy / Walk::kSteps;
      const int step = copy % Walk::kSteps;
      if (copy * shares / kCopies != share || !walk_.has(step)) continue;
      const SharedAddress to = tile + matrix * Operand::Shared::kBytes + walk_.offset(step);
      Window<const T> from = source.moved(Walk::outer_of(step), Walk::inner_of(step));
      from.origin += matrix * second_b_distance_;
      if constexpr (kEdges == Edges::kAnywhere) {
        const int bytes = clamp(from.inner_left, kChunkElements<T>) * sizeof(T);
        ptx::cp_async(to, from.origin, from.outer_left > 0 ? bytes : 0);
      } else if constexpr (kEdges == Edges::kBetweenChunks) {
        const bool is_outside = from.outer_left <= 0 || from.inner_left <= 0;
        ptx::cp_async_unit<kChunkBytes>(true, to, from.origin, is_outside);
      } else {
        ptx::cp_async_if(wanted, to, from.origin);
      }
    }
  }

  // Moves some blocks along K, forwards or back, and by `jump` elements to another slab.
  JAXGEMM_DEVICE void move(int blocks, int64_t jump) {
    const int k = blocks * Operand::kStoredK;
    source_ = Operand::kColumnMajor ? source_.moved(k, 0) : source_.moved(0, k);
    source_.origin += jump;
  }

 private:
  const Walk walk_;
  const int64_t second_b_distance_;
  Window<const T> source_;  // The window at this thread's first chunk.
};

}  // namespace jaxgemm
