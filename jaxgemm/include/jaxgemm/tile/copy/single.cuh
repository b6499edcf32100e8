// Fills a shared tile once, with the widest accesses that the alignment of its rows allows. Narrow
// ones are many more than UnalignedCopy makes, but take few instructions and one trip to memory.
#pragma once

#include "jaxgemm/ptx/cp_async.cuh"
#include "jaxgemm/ptx/memory.cuh"
#include "jaxgemm/tile/copy/spare.cuh"
#include "jaxgemm/tile/copy/unit_walk.cuh"
#include "jaxgemm/tile/values/words.cuh"

namespace jaxgemm {

// Each copy here has the same steps, so that two operands can travel at once. It is complete after
// `finish`, once the thread's cp.async are. With kEdges, whatever lies outside the matrix becomes
// zero. Without, the tile must lie inside.

// The copy for stored rows that are whole, aligned units of 4, 8 or 16 bytes.
template <class Tile, int kThreads, int kBytes, bool kEdges, class T = typename Tile::Element>
struct UnitCopy {
  const int thread;
  const bool is_aligned;

  JAXGEMM_DEVICE UnitCopy(int thread, const GlobalTensor<const T>& tensor)
      : thread(thread), is_aligned(tensor.is_aligned(kBytes)) {}

  // Copies from a misaligned pointer, and `start` then does nothing. This branch comes first, since
  // the compiler fills the wait for memory only with instructions that no branch parts from it.
  JAXGEMM_DEVICE void rescue(SharedAddress tile, const Window<const T>& source) const {
    if (!is_aligned) spare_copy<Tile, kThreads, 1>(thread, tile, source);
  }
  JAXGEMM_DEVICE void start(SharedAddress tile, const Window<const T>& source) const {
    const UnitWalk<Tile, kThreads, kBytes> walk(thread);
    walk.for_each(source, [&](int step, const T* from, bool is_inside) {
      ptx::cp_async_unit<kBytes>(is_aligned && walk.takes_part(), tile + walk.offset(step), from,
                                 kEdges && !is_inside);
    });
  }
  JAXGEMM_DEVICE void finish(SharedAddress) const {}
};

// The copy for any alignment, which goes through registers.
template <class Tile, int kThreads, bool kEdges, class T = typename Tile::Element>
struct ElementCopy {
  using Walk = UnitWalk<Tile, kThreads, sizeof(T)>;
  static_assert(Tile::kOuter * Tile::kInner >= kThreads);

  const Walk walk;
  uint32_t bits[Walk::kSteps];

  JAXGEMM_DEVICE ElementCopy(int thread, const GlobalTensor<const T>&) : walk(thread) {}

  JAXGEMM_DEVICE void rescue(SharedAddress, const Window<const T>&) const {}
  JAXGEMM_DEVICE void start(SharedAddress, const Window<const T>& source) {
    walk.for_each(source, [&](int step, const T* from, bool is_inside) {
      bits[step] = ptx::load_global_if<sizeof(T)>(!kEdges || is_inside, from);
    });
  }
  JAXGEMM_DEVICE void finish(SharedAddress tile) const {
#pragma unroll
    for (int step = 0; step < Walk::kSteps; ++step) {
      ptx::store_shared(tile + walk.offset(step), static_cast<Bits<T>>(bits[step]));
    }
  }
};

// The copy for stored rows that start and end on multiples of kAlignment bytes.
template <class Tile, int kThreads, int kAlignment, bool kEdges>
using SingleCopy = Choose<kAlignment >= kWordBytes, UnitCopy<Tile, kThreads, kAlignment, kEdges>,
                          ElementCopy<Tile, kThreads, kEdges>>;

}  // namespace jaxgemm
