// Fills a shared tile through registers, where float32 can be rounded to the tile's 16 bits.
#pragma once

#include "jaxgemm/tile/copy/chunk.cuh"
#include "jaxgemm/tile/gather.cuh"
#include "jaxgemm/tile/shared_tile.cuh"

namespace jaxgemm {

// Neighbouring threads take neighbouring chunks of a stored row of Source. Whatever lies past an
// edge becomes zero. The stored rows may be gathered.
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
  template <class Gather>
  static JAXGEMM_DEVICE void run(SharedAddress tile, uint32_t thread,
                                 const GlobalTensor<const Source>& source, const Gather& gather,
                                 const Position& at) {
    const int outer = thread / kChunksPerRow, inner = thread % kChunksPerRow * kElements;
    const auto from = gather.window(source, at).moved(outer, inner);
    const SharedAddress to = tile + Tile::offset(outer, inner);
    if (source.is_aligned() && gather.is_aligned() && source.inner % kElements == 0) {
      copy_chunks(to, from);
    } else {
      copy_elements(to, from);
    }
  }

 private:
  // The window on one stored row, so many rows down.
  static JAXGEMM_DEVICE Window<const Source> row_of(const Window<const Source>& from, int row) {
    return from.moved(row, 0);
  }
  template <bool kHasFill>
  static JAXGEMM_DEVICE Window<const Source> row_of(const GatheredWindow<Source, kHasFill>& from,
                                                    int row) {
    return {from.row(from.load_pick(row)), 0, from.outer_left - row, from.inner_left};
  }

  template <class From>
  static JAXGEMM_DEVICE void copy_chunks(SharedAddress to, From from) {
    if (from.inner_left <= 0) from.outer_left = 0;
#pragma unroll 1
    for (int first = 0; first < Tile::kOuter; first += kBatch * kRowsPerStep) {
      // Any indices are all loaded first, so that a batch waits for them only once.
      Window<const Source> rows[kBatch];
#pragma unroll
      for (Window<const Source>& row : rows) {
        row = row_of(from, 0);
        from = from.moved(kRowsPerStep, 0);
      }
      Chunk chunks[kBatch] = {};
#pragma unroll
      for (int i = 0; i < kBatch; ++i)
        ptx::load_global_if(rows[i].outer_left > 0, chunks[i], rows[i].origin);
#pragma unroll
      for (int i = 0; i < kBatch; ++i) store(to, first + i * kRowsPerStep, chunks[i]);
    }
  }

  template <class From>
  static JAXGEMM_DEVICE void copy_elements(SharedAddress to, const From& from) {
#pragma unroll 2
    for (int row = 0; row < Tile::kOuter; row += kRowsPerStep) {
      Window<const Source> part = row_of(from, row);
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
