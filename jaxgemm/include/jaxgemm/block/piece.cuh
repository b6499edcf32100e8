// The output leaves in pieces. Each passes through shared memory, which turns the accumulator's
// scattered pairs into whole lines.
#pragma once

#include "jaxgemm/ptx/convert.cuh"
#include "jaxgemm/ptx/matrix.cuh"
#include "jaxgemm/ptx/memory.cuh"
#include "jaxgemm/ptx/thread.cuh"
#include "jaxgemm/tile/accumulator.cuh"
#include "jaxgemm/tile/shared_tile.cuh"

namespace jaxgemm {

// Up to kWidth columns of one strip of each of kWarps warps. Hopper's pieces take a warpgroup: TMA
// is faster with fewer boxes, and a column-major line then fills a cache line.
template <class T_, int kTileColumns, bool kColumnMajor_, bool kHopper>
struct Piece {
  using T = T_;
  static constexpr bool kColumnMajor = kColumnMajor_;
  static constexpr int kWarps = kHopper ? kWarpsPerGroup : 1;
  static constexpr int kThreads = kWarps * kWarpSize;
  static constexpr int kRows = kWarps * kStripRows;
  static constexpr int kWidth = kBankRowBytes / sizeof(T);
  // Every piece's width is a multiple of this, the last one's too.
  static constexpr int kGrain = min_of(kWidth, kTileColumns & -kTileColumns);
  using Tile =
      Choose<kColumnMajor, SharedTile<T, kWidth, kRows>, SharedTile<T, kRows, kWidth, kGrain>>;
  static_assert(kHopper || !kColumnMajor, "a column-major output needs Hopper");

  // Rounds this lane's values for `width` columns to T and writes them to the tile.
  static JAXGEMM_DEVICE void write(SharedAddress tile, const float* values, int width) {
    // Otherwise every address below is computed once a kernel, and holds a register for good.
    const uint32_t start = ptx::opaque(lane_offset());
#pragma unroll
    for (int column = 0; column < kWidth; column += 16) {
      if (column >= width) continue;
      if constexpr (kUsesStmatrix) {
        write_square(tile + moved(start, 0, column), values + column / 2);
      } else {
#pragma unroll
        for (int pair = 0; pair < 4; ++pair) {
          write_pair(tile, start, values + column / 2 + 2 * pair, pair % 2 * 8,
                     column + pair / 2 * 8);
        }
      }
    }
  }

 private:
  static constexpr bool kUsesStmatrix = kHopper && sizeof(T) == 2;

  static JAXGEMM_CONSTEXPR uint32_t offset(int row, int column) {
    return kColumnMajor ? Tile::offset(column, row) : Tile::offset(row, column);
  }
  static JAXGEMM_CONSTEXPR uint32_t moved(uint32_t start, int row, int column) {
    return kColumnMajor ? Tile::moved(start, column, row) : Tile::moved(start, row, column);
  }

  // Where this lane writes in the first 16 columns: its own first pair, or for stmatrix one line of
  // one of the four quarters.
  static JAXGEMM_DEVICE uint32_t lane_offset() {
    const int lane = ptx::thread_index() % kWarpSize;
    const int row = ptx::thread_index() % kThreads / kWarpSize * kStripRows;
    if (!kUsesStmatrix) return offset(row + lane / 4, lane % 4 * 2);
    const int quarter_row = row + (lane & 8);
    const int quarter_column = lane / 16 * 8;
    return kColumnMajor ? offset(quarter_row, quarter_column + lane % 8)
                        : offset(quarter_row + lane % 8, quarter_column);
  }

  // 16 x 16 elements with one instruction.
  static JAXGEMM_DEVICE void write_square(SharedAddress line, const float* values) {
    uint32_t pairs[4];
#pragma unroll
    for (int i = 0; i < 4; ++i) pairs[i] = ptx::pack<T>(values[2 * i], values[2 * i + 1]);
    ptx::stmatrix<kColumnMajor>(line, pairs);
  }

  // Two neighbours in a row.
  static JAXGEMM_DEVICE void write_pair(SharedAddress tile, uint32_t start, const float* values,
                                        int row, int column) {
    const uint32_t first = moved(start, row, column);
    if constexpr (sizeof(T) == 2) {
      ptx::store_shared(tile + first, ptx::pack<T>(values[0], values[1]));
    } else if constexpr (kColumnMajor) {
      // From an even line to the next, the swizzle flips one bit.
      const uint32_t second = (first ^ kChunkBytes) + Tile::kLineBytes;
      ptx::store_shared(tile + first, ptx::float_to_bits(values[0]));
      ptx::store_shared(tile + second, ptx::float_to_bits(values[1]));
    } else {
      ptx::store_shared(tile + first, ptx::float_to_bits(values[0]), ptx::float_to_bits(values[1]));
    }
  }
};

// The threads that write one piece together, and the shared memory that they have for it.
template <class Piece>
struct Writers {
  SharedAddress memory;
  int barrier;

  static JAXGEMM_DEVICE int rank() { return ptx::thread_index() % Piece::kThreads; }

  JAXGEMM_DEVICE void sync() const {
    if constexpr (Piece::kWarps == 1) {
      ptx::sync_warp();
    } else {
      ptx::barrier_sync(barrier, Piece::kThreads);
    }
  }
};

}  // namespace jaxgemm
