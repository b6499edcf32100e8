// Fills a shared tile through registers, where float32 can be rounded to the tile's 16 bits.
#pragma once

#include "jaxgemm/tile/copy/chunk.cuh"
#include "jaxgemm/tile/shared_tile.cuh"

namespace jaxgemm {

// Neighbouring threads take neighbouring chunks of a stored row of Source. Whatever lies past an
// edge becomes zero.
template <class Source, class Tile, int kThreads>
class RoundingCopy {
  using T = typename Tile::Element;
  static constexpr int kElements = kChunkElements<Source>;
  static constexpr int kChunksPerRow = Tile::kInner / kElements;
  static constexpr int kRowsPerStep = kThreads / kChunksPerRow;
  static constexpr int kBatch = 8;  // A thread has so many loads in flight.
  static_assert(kIsSame<Source, T> || (kIsSame<Source, float> && kIsHalf<T>));
  static_assert(kRowsPerStep % kSwizzleRows == 0 && Tile::kOuter % (kBatch * kRowsPerStep) == 0);

 public:
  static JAXGEMM_DEVICE void run(SharedAddress tile, uint32_t thread,
                                 const GlobalTensor<const Source>& source, const Position& at) {
    const int outer = thread / kChunksPerRow, inner = thread % kChunksPerRow * kElements;
    const Window<const Source> from = source.window(at).moved(outer, inner);
    const SharedAddress to = tile + Tile::offset(outer, inner);
    if (source.is_aligned() && source.inner % kElements == 0) {
      copy_chunks(to, from);
    } else {
      copy_elements(to, from);
    }
  }

 private:
  static JAXGEMM_DEVICE void copy_chunks(SharedAddress to, Window<const Source> from) {
    if (from.inner_left <= 0) from.outer_left = 0;
#pragma unroll 1
    for (int first = 0; first < Tile::kOuter; first += kBatch * kRowsPerStep) {
      Chunk chunks[kBatch] = {};
#pragma unroll
      for (Chunk& chunk : chunks) {
        ptx::load_global_if(from.outer_left > 0, chunk, from.origin);
        from = from.moved(kRowsPerStep, 0);
      }
#pragma unroll
      for (int i = 0; i < kBatch; ++i) store(to, first + i * kRowsPerStep, chunks[i]);
    }
  }

  static JAXGEMM_DEVICE void copy_elements(SharedAddress to, const Window<const Source>& from) {
#pragma unroll 2
    for (int row = 0; row < Tile::kOuter; row += kRowsPerStep) {
      Window<const Source> part = from.moved(row, 0);
      if (part.outer_left <= 0) part.inner_left = 0;
      store(to, row, load_elements(part));
    }
  }

  static JAXGEMM_DEVICE void store(SharedAddress first, int row, const Chunk& chunk) {
    const SharedAddress to = first + row * Tile::kRowBytes;
    if constexpr (kIsSame<Source, T>) {
      ptx::store_shared(to, chunk);
    } else {
      const auto at = [&](int i) { return ptx::bits_to_float(chunk.word[i]); };
      ptx::store_shared(to, ptx::pack<T>(at(0), at(1)), ptx::pack<T>(at(2), at(3)));
    }
  }
};

}  // namespace jaxgemm
