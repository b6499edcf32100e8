// A result leaves in subtiles. Each passes through shared memory, which gathers the accumulator's
// scattered pairs into whole stored rows.
#pragma once

#include "jaxgemm/math/number.cuh"
#include "jaxgemm/math/pair.cuh"
#include "jaxgemm/ptx/matrix.cuh"
#include "jaxgemm/ptx/memory.cuh"
#include "jaxgemm/ptx/thread.cuh"
#include "jaxgemm/tile/accumulator.cuh"
#include "jaxgemm/tile/global_tensor.cuh"
#include "jaxgemm/tile/shared_tile.cuh"

namespace jaxgemm {

constexpr int kBufferBytesPerWarp = kStripRows * kBankRowBytes;

// The warps that write one subtile together, and the buffers that they have for it.
template <int kWarps>
struct SubtileWriters {
  static constexpr int kThreads = kWarps * kWarpSize;

  SharedAddress memory;
  int barrier;
  uint32_t buffer_index = 0;  // The result's buffer that is in use.
  SharedAddress tiles = 0;    // Results that are quantized gather here.

  static JAXGEMM_DEVICE int rank() { return ptx::thread_index() % kThreads; }

  // The inputs' buffers lie below `memory`, and the results' above.
  JAXGEMM_DEVICE SharedAddress input_buffer(int slot) const {
    return memory - (slot + 1) * kWarps * kBufferBytesPerWarp;
  }
  JAXGEMM_DEVICE SharedAddress buffer() const {
    return memory + buffer_index * kWarps * kBufferBytesPerWarp;
  }

  JAXGEMM_DEVICE void sync() const {
    if constexpr (kWarps == 1) {
      ptx::sync_warp();
    } else {
      ptx::barrier_sync(barrier, kThreads);
    }
  }
};

// A subtile is up to kWidth columns of one strip (16 rows) from each of kWarps warps. Warps that
// share a subtile must wait for each other. In return TMA has fewer and larger boxes, which is
// faster, and the rows of four warps fill a stored row of a column-major result.
template <int kWidth_, int kWarps_ = 1, bool kColumnMajor_ = false>
struct SubtileShape {
  static constexpr bool kColumnMajor = kColumnMajor_;
  static constexpr int kWarps = kWarps_;
  static constexpr int kRows = kWarps * kStripRows;
  static constexpr int kWidth = kWidth_;
  static constexpr int kPairs = 2 * kWidth / kPairPitch;  // The pairs that one lane holds.
  using Writers = SubtileWriters<kWarps>;
};

// A subtile of T in shared memory. A tile's last one may be narrower than kWidth, but every width
// is a multiple of kGrain.
template <class T_, int kWidth_ = kBankRowBytes / sizeof(T_), bool kHasStmatrix = false,
          int kWarps_ = 1, bool kColumnMajor_ = false, int kGrain_ = kWidth_>
struct Subtile : SubtileShape<kWidth_, kWarps_, kColumnMajor_> {
  using T = T_;
  using Shape = SubtileShape<kWidth_, kWarps_, kColumnMajor_>;
  using Shape::kColumnMajor, Shape::kWarps, Shape::kRows, Shape::kWidth, Shape::kPairs;
  using typename Shape::Writers;
  static constexpr int kGrain = kGrain_;
  using Tile =
      Choose<kColumnMajor, SharedTile<T, kWidth, kRows>, SharedTile<T, kRows, kWidth, kGrain>>;
  static_assert(!kColumnMajor || (kHasStmatrix && kWarps == kWarpgroupWarps));
  static_assert(Tile::kBytes <= kWarps * kBufferBytesPerWarp);

  // Cuts a window that starts at a subtile's corner down to that subtile.
  template <class Window>
  static JAXGEMM_DEVICE Window clip(Window window, int width) {
    window.outer_left = min_of(window.outer_left, kColumnMajor ? width : kRows);
    window.inner_left = min_of(window.inner_left, kColumnMajor ? kRows : width);
    return window;
  }

  // Rounds this lane's values for `width` columns to T, and writes them. `neighbours(i)` gives
  // those with an even index i and the next. They start at the column `left`, a multiple of
  // `width`.
  template <class Values>
  static JAXGEMM_DEVICE void write(SharedAddress tile, int width, Values neighbours, int left = 0) {
    // `opaque` keeps the addresses below inside the loop over tiles, where they hold no registers.
    const uint32_t start = moved(ptx::opaque(lane_offset()), 0, left);
#pragma unroll
    for (int column = 0; column < kWidth; column += kSquare) {
      if (column >= width) continue;
      const int first = column / 2;
      if constexpr (kUsesStmatrix) {
        uint32_t pairs[kPairsPerSquare];
#pragma unroll
        for (int i = 0; i < kPairsPerSquare; ++i) {
          pairs[i] = to_pair<T>(neighbours(first + 2 * i)).bits;
        }
        ptx::stmatrix<kColumnMajor>(tile + moved(start, 0, column), pairs);
      } else {
#pragma unroll
        for (int i = first; i < first + 2 * kPairsPerSquare; i += 2) {
          write_pair(tile, moved(start, value_row(i), value_column(i)), neighbours(i));
        }
      }
    }
  }

  // Reads this lane's values back from where `write` puts them.
  static JAXGEMM_DEVICE void read(SharedAddress tile, int width, Pair<T> (&pairs)[kPairs]) {
    const uint32_t start = ptx::opaque(lane_offset());
#pragma unroll
    for (int column = 0; column < kWidth; column += kSquare) {
      if (column >= width) continue;
      const int first = column / kSquare * kPairsPerSquare;
      uint32_t square[kPairsPerSquare];
      if constexpr (kUsesStmatrix) {
        ptx::ldmatrix<kColumnMajor>(square, tile + moved(start, 0, column));
      }
#pragma unroll
      for (int i = first; i < first + kPairsPerSquare; ++i) {
        if constexpr (kUsesStmatrix) {
          pairs[i] = {square[i - first]};
        } else {
          pairs[i] = read_pair(tile, moved(start, value_row(2 * i), value_column(2 * i)));
        }
      }
    }
  }

 private:
  static constexpr bool kUsesStmatrix = kHasStmatrix && sizeof(T) == 2;
  static constexpr int kSquare = 16;  // stmatrix writes 16 x 16 elements.
  static constexpr int kPairsPerSquare = 4;

  static JAXGEMM_CONSTEXPR uint32_t offset(int row, int column) {
    return kColumnMajor ? Tile::offset(column, row) : Tile::offset(row, column);
  }
  static JAXGEMM_CONSTEXPR uint32_t moved(uint32_t start, int row, int column) {
    return kColumnMajor ? Tile::moved(start, column, row) : Tile::moved(start, row, column);
  }

  // Where this lane writes in the first square: its own first pair, or for stmatrix a stored row of
  // one of the four quarters.
  static JAXGEMM_DEVICE uint32_t lane_offset() {
    const int lane = ptx::thread_index() % kWarpSize;
    const int row = Writers::rank() / kWarpSize * kStripRows;
    if (!kUsesStmatrix) return offset(row + lane_row(lane), lane_column(lane));
    const int quarter_row = row + (lane & 8);
    const int quarter_column = lane / 16 * 8;
    return kColumnMajor ? offset(quarter_row, quarter_column + lane % 8)
                        : offset(quarter_row + lane % 8, quarter_column);
  }

  static JAXGEMM_DEVICE Pair<T> read_pair(SharedAddress tile, uint32_t at) {
    Bits<T> left, right;
    ptx::load_shared(left, tile + at);
    ptx::load_shared(right, tile + (at ^ offset(0, 1)));
    return Pair<T>::of(left, right);
  }

  template <class Neighbours>
  static JAXGEMM_DEVICE void write_pair(SharedAddress tile, uint32_t at, const Neighbours& both) {
    const Value<T> left = both[0], right = both[1];
    if constexpr (kColumnMajor) {
      // The left element's stored row is even, so an XOR steps to the next, swizzle included.
      ptx::store_shared(tile + at, static_cast<Bits<T>>(to_bits<T>(left)));
      ptx::store_shared(tile + (at ^ offset(0, 1)), static_cast<Bits<T>>(to_bits<T>(right)));
    } else if constexpr (sizeof(T) == 4) {
      ptx::store_shared(tile + at, to_bits<T>(left), to_bits<T>(right));
    } else if constexpr (sizeof(T) == 2) {
      ptx::store_shared(tile + at, to_pair<T>(both).bits);
    } else {
      const uint16_t pair = static_cast<uint8_t>(to_bits<T>(left)) | to_bits<T>(right) << 8;
      ptx::store_shared(tile + at, pair);
    }
  }
};

}  // namespace jaxgemm
