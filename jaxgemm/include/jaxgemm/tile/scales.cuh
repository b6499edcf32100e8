// The scales of a quantized operand: a factor for each block of its rows and of K.
#pragma once

#include "jaxgemm/math/number.cuh"
#include "jaxgemm/ptx/memory.cuh"
#include "jaxgemm/tile/divisor.cuh"
#include "jaxgemm/tile/work.cuh"

namespace jaxgemm {

struct NoScales {};

// A scale holds for at least kDepth of K, and with kUniform for all rows of a tile.
template <class T, int kDepth, bool kUniform>
struct Scales {
  const T* data;
  int rows;
  int depth;
  Divisor block_rows;
  Divisor block_depth;
  int row_stride;
  int depth_stride;
  int64_t batch_stride[2];
};

// Fetches the scales of a thread's kRows rows of an operand, for one tile's depth at a time.
template <class Operand, int kRows, class = typename Operand::Scales>
struct ScaleReader {
  struct Values {
    JAXGEMM_DEVICE float at(int, int) const { return 1; }
  };

  template <class RowOf>
  JAXGEMM_DEVICE ScaleReader(NoScales, const Work&, RowOf) {}
  JAXGEMM_DEVICE Values load(int) const { return {}; }
};

template <class Operand, int kRows, class T, int kDepth, bool kUniform>
class ScaleReader<Operand, kRows, Scales<T, kDepth, kUniform>> {
  static constexpr int kHeldRows = kUniform ? 1 : kRows;
  static constexpr int kRuns = Operand::kDepth / kDepth;
  // A trip to memory outlasts several blocks, and no register could wait that long.
  static constexpr int kPrefetchedBlocks = 4;

 public:
  struct Values {
    uint32_t bits[kRuns][kHeldRows];

    JAXGEMM_DEVICE float at(int row, int k) const {
      return from_bits<T>(bits[k / kDepth][row % kHeldRows]);
    }
  };

  // row_of(i) is the thread's row i. What lies past an edge gets the last scale.
  template <class RowOf>
  JAXGEMM_DEVICE ScaleReader(const Scales<T, kDepth, kUniform>& scales, const Work& work,
                             RowOf row_of)
      : scales_(scales),
        matrix_(scales.data + work.batch[0] * scales.batch_stride[0] +
                work.batch[1] * scales.batch_stride[1]) {
#pragma unroll
    for (int row = 0; row < kHeldRows; ++row) {
      const int inside = min_of(row_of(row), scales.rows - 1);
      offsets_[row] = scales.block_rows.divide(inside).quotient * scales.row_stride;
    }
#pragma unroll 1
    for (int i = 0; i < kPrefetchedBlocks; ++i) prefetch(work.k_begin + i);
  }

  JAXGEMM_DEVICE Values load(int block) const {
    Values values;
#pragma unroll
    for (int run = 0; run < kRuns; ++run) {
      const T* const start = at_depth(block, run);
#pragma unroll
      for (int row = 0; row < kHeldRows; ++row) {
        values.bits[run][row] = ptx::load_global_if<sizeof(T)>(true, start + offsets_[row]);
      }
    }
    prefetch(block + kPrefetchedBlocks);
    return values;
  }

 private:
  JAXGEMM_DEVICE const T* at_depth(int block, int run) const {
    const int k = min_of(block * Operand::kDepth + run * kDepth, scales_.depth - 1);
    return matrix_ + scales_.block_depth.divide(k).quotient * scales_.depth_stride;
  }

  JAXGEMM_DEVICE void prefetch(int block) const {
#pragma unroll
    for (int run = 0; run < kRuns; ++run) {
#pragma unroll
      for (const uint32_t offset : offsets_) ptx::prefetch(at_depth(block, run) + offset);
    }
  }

  const Scales<T, kDepth, kUniform> scales_;
  const T* const matrix_;
  uint32_t offsets_[kHeldRows];
};

}  // namespace jaxgemm
