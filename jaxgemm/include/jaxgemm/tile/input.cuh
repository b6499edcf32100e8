// The arrays that a fused function reads beside the product.
#pragma once

#include "jaxgemm/math/number.cuh"
#include "jaxgemm/ptx/memory.cuh"
#include "jaxgemm/tile/accumulator.cuh"
#include "jaxgemm/tile/work.cuh"

namespace jaxgemm {

// Two neighbours in a row, still packed as in memory, since registers are scarce.
template <class T>
struct Pair {
  static constexpr int kBits = 8 * sizeof(T);
  Choose<sizeof(T) == 4, uint64_t, uint32_t> bits;

  JAXGEMM_DEVICE Value<T> operator[](int index) const {
    return from_bits<T>(bits >> index * kBits);
  }
};

// How an input goes on along a row.
enum class Along {
  kSame,
  kPairs,  // Its pairs are whole, and aligned if its first element is.
  kStride,
};

// An array of the result's shape. Unless kByRow, all rows are the same. What lies past an edge
// reads as some number.
template <class T, bool kByRow, Along kAlong>
struct Input {
  static constexpr bool kByColumn = kAlong != Along::kSame;

  const T* data;
  int rows;
  int columns;
  int64_t row_stride;
  int64_t column_stride;
  int64_t batch_stride[2];

  // What a lane needs for kWidth columns of a strip, indexed as the accumulator's values are.
  template <int kWidth>
  struct Fragment {
    static constexpr int kRows = kByRow ? 2 : 1;
    static constexpr int kPairs = kByColumn ? kWidth / kPairPitch : 1;
    Pair<T> pairs[kRows][kPairs];

    JAXGEMM_DEVICE Value<T> operator[](int index) const {
      return pairs[index / 2 % kRows][index / 4 % kPairs][kByColumn ? index % 2 : 0];
    }
  };

  JAXGEMM_DEVICE Value<T> at(const Element& element) const {
    return from_bits<T>(load(line(element), 0));
  }

  // From the lane's own first element on.
  template <int kWidth>
  JAXGEMM_DEVICE Fragment<kWidth> fragment(const Element& first, int width) const {
    Fragment<kWidth> result{};
    if (kAlong == Along::kPairs && bytes_past_chunk(data) % (2 * sizeof(T)) == 0) {
      fill<true>(result, first, width);
    } else {
      fill<false>(result, first, width);
    }
    return result;
  }

  // Starts kColumns of a row on their way. L1 is small, and keeps only what many threads read.
  template <int kColumns>
  JAXGEMM_DEVICE void prefetch(const Element& first) const {
    const Line from = line(first);
#pragma unroll
    for (int column = 0; column < (kByColumn ? kColumns : 1);
         column += kCacheLineBytes / sizeof(T)) {
      const T* const address = from.start + min_of(column, from.left - 1) * column_stride;
      kByRow&& kByColumn ? ptx::prefetch_to_l2(address) : ptx::prefetch_to_l1(address);
    }
  }

 private:
  struct Line {
    const T* start;
    int left;
  };

  JAXGEMM_DEVICE Line line(const Element& first, int rows_down = 0) const {
    const int64_t matrix = first.batch[0] * batch_stride[0] + first.batch[1] * batch_stride[1];
    const int row = min_of(first.row + rows_down, rows - 1);
    return {data + matrix + row * row_stride + first.column * column_stride,
            columns - first.column};
  }

  template <int kElements = 1>
  JAXGEMM_DEVICE auto load(const Line& from, int column) const {
    return ptx::load_global_if<kElements * sizeof(T)>(!kByColumn || column < from.left,
                                                      from.start + column * column_stride);
  }

  template <bool kWholePairs, class Fragment>
  JAXGEMM_DEVICE void fill(Fragment& fragment, const Element& first, int width) const {
    using Word = decltype(Pair<T>::bits);
#pragma unroll
    for (int row = 0; row < Fragment::kRows; ++row) {
      const Line from = line(first, row * kStripRows / 2);
#pragma unroll
      for (int i = 0; i < Fragment::kPairs; ++i) {
        const int column = i * kPairPitch;
        if (column >= width) continue;
        Word& bits = fragment.pairs[row][i].bits;
        bits = kWholePairs ? load<2>(from, column) : load(from, column);
        if (!kWholePairs && kByColumn) bits |= Word{load(from, column + 1)} << Pair<T>::kBits;
      }
    }
  }
};

}  // namespace jaxgemm
