// How a warp holds eight lines of a shared tile, in order to quantize them.
//
// A line is 128 neighbours along a row or down a column. Four lanes hold it. Each lane's share is
// two runs of 16 elements, one in each half of the line, and each run becomes one chunk of bytes.
#pragma once

#include "jaxgemm/ptx/matrix.cuh"
#include "jaxgemm/ptx/memory.cuh"
#include "jaxgemm/ptx/thread.cuh"
#include "jaxgemm/tile/quantizing/rounding.cuh"
#include "jaxgemm/tile/shared_tile.cuh"
#include "jaxgemm/tile/values/words.cuh"

namespace jaxgemm {

enum class Lines { kRows, kColumns };

constexpr int kLineLength = 128;
constexpr int kLanesPerLine = 4;
constexpr int kLinesPerWarp = kWarpSize / kLanesPerLine;
constexpr int kRunsPerLane = 2;
constexpr int kRunLength = kChunkBytes;
constexpr int kRunPitch = kLineLength / kRunsPerLane;

template <class Tile, Lines kWay>
class LineShare {
  using T = typename Tile::Element;
  static constexpr int kPerWord = kWordBytes / sizeof(T);
  static constexpr int kRunWords = kChunkBytes / kPerWord;
  static_assert(kIsHalf<T> || kIsSame<T, float>);
  static_assert(Tile::kRowBytes == kBankRowBytes);
  static_assert((kWay == Lines::kRows ? Tile::kInner : Tile::kOuter) >= kLineLength);

 public:
  // Reads the eight lines from `first` on, which is a multiple of 8. The whole warp calls this.
  JAXGEMM_DEVICE LineShare(SharedAddress tile, uint32_t first, uint32_t lane)
      : place_(lane % kLanesPerLine) {
    if constexpr (kWay == Lines::kRows) {
      read_row(tile + first * Tile::kRowBytes, lane / kLanesPerLine);
    } else if constexpr (kIsHalf<T>) {
      read_transposed(tile, first, lane);
    } else {
      read_column(tile, first + lane / kLanesPerLine);
    }
  }

  // Makes zeros of what lies past a line of this length.
  JAXGEMM_DEVICE void cut(int length) {
#pragma unroll
    for (int run = 0; run < kRunsPerLane; ++run) {
#pragma unroll
      for (int i = 0; i < kRunWords; ++i) {
        const int left = length - run * kRunPitch - position(place_, i * kPerWord);
        words_[run][i] &= left >= kPerWord ? ~0u : left > 0 ? 0xffff : 0;
      }
    }
  }

  // Returns the largest magnitude of the whole line, or NaN. The whole warp calls this.
  JAXGEMM_DEVICE float largest(int lane) const {
    float most = own_largest();
#pragma unroll
    for (int distance = 1; distance < kLanesPerLine; distance *= 2) {
      most = math::max(most, ptx::shuffle_float(most, lane ^ distance));
    }
    return most;
  }

  // Returns a run's bytes, in the line's order.
  template <class Q>
  JAXGEMM_DEVICE Chunk rounded(int run, const Rounding<Q>& rounding) const {
    const auto at = [&](int i) { return element_in<T>(words_[run], i); };
    Chunk bytes;
#pragma unroll
    for (int i = 0; i < kRunLength; i += 4) {
      bytes.word[i / 4] = rounding(at(i), at(i + 1), at(i + 2), at(i + 3));
    }
    if constexpr (kWay == Lines::kRows) return bytes;
    const uint32_t order = 0x2222 * place_;
    const uint32_t* word = bytes.word;
    return {ptx::permute_bytes(word[0], word[1], 0x3210 ^ order),
            ptx::permute_bytes(word[0], word[1], 0x7654 ^ order),
            ptx::permute_bytes(word[2], word[3], 0x3210 ^ order),
            ptx::permute_bytes(word[2], word[3], 0x7654 ^ order)};
  }

 private:
  // Where in the line a lane's first run has its element `i`. Down a column, the four lanes' rows
  // are 16 apart and so in the same banks. Hence each lane takes its pairs in an order of its own.
  static JAXGEMM_DEVICE int position(uint32_t place, uint32_t i) {
    return place * kRunLength + (kWay == Lines::kRows ? i : i ^ 2 * place);
  }

  JAXGEMM_DEVICE void read_row(SharedAddress rows, uint32_t row) {
    const uint32_t start = Tile::offset(row, position(place_, 0));
#pragma unroll
    for (int run = 0; run < kRunsPerLane; ++run) {
#pragma unroll
      for (int i = 0; i < kRunWords; i += 4) {
        uint32_t chunk[4];
        ptx::load_operand(chunk, rows + Tile::moved(start, 0, run * kRunPitch + i * kPerWord));
        keep(run, i, chunk);
      }
    }
  }

  // A lane addresses one row of a matrix, whose elements go to the lanes at one place.
  JAXGEMM_DEVICE void read_transposed(SharedAddress tile, uint32_t first, uint32_t lane) {
    const uint32_t start = Tile::offset(position(lane % 8 / 2, lane / 8 * 2 + lane % 2), first);
#pragma unroll
    for (int run = 0; run < kRunsPerLane; ++run) {
#pragma unroll
      for (int i = 0; i < kRunWords; i += 4) {
        uint32_t pairs[4];
        ptx::ldmatrix<true>(pairs, tile + Tile::moved(start, run * kRunPitch + i * kPerWord, 0));
        keep(run, i, pairs);
      }
    }
  }

  JAXGEMM_DEVICE void read_column(SharedAddress tile, uint32_t column) {
#pragma unroll
    for (int i = 0; i < kSwizzleRows; ++i) {
      const uint32_t start = Tile::offset(position(place_, i), column);
#pragma unroll
      for (int run = 0; run < kRunsPerLane; ++run) {
#pragma unroll
        for (int below = 0; below < kRunLength; below += kSwizzleRows) {
          const uint32_t offset = Tile::moved(start, run * kRunPitch + below, 0);
          words_[run][below + i] = ptx::load_operand<kWordBytes>(tile + offset);
        }
      }
    }
  }

  JAXGEMM_DEVICE void keep(int run, int first, const uint32_t (&words)[4]) {
#pragma unroll
    for (int i = 0; i < 4; ++i) words_[run][first + i] = words[i];
  }

  JAXGEMM_DEVICE float own_largest() const {
    uint32_t most[] = {words_[0][0], words_[1][0]};
#pragma unroll
    for (int i = 1; i < kRunWords; ++i) {
#pragma unroll
      for (int run = 0; run < kRunsPerLane; ++run) most[run] = larger(most[run], words_[run][i]);
    }
    const uint32_t word = larger(most[0], most[1]);
    return math::max(math::abs(element_in<T>(&word, 0)),
                     math::abs(element_in<T>(&word, kPerWord - 1)));
  }

  static JAXGEMM_DEVICE uint32_t larger(uint32_t x, uint32_t y) {
    if constexpr (kIsHalf<T>) {
      return ptx::max_magnitudes<T>(x, y);
    } else {
      return to_bits<T>(math::max(math::abs(from_bits<T>(x)), math::abs(from_bits<T>(y))));
    }
  }

  uint32_t place_;  // This says which of its line's lanes this is.
  uint32_t words_[kRunsPerLane][kRunWords];
};

}  // namespace jaxgemm
