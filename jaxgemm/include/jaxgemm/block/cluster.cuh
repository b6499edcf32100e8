// Blocks that work on neighbouring tiles and share their loads.
#pragma once

#include "jaxgemm/ptx/thread.cuh"

namespace jaxgemm {

// A cluster has kRows x kColumns blocks, ranked down the columns.
template <int kRows_, int kColumns_>
struct Cluster {
  static constexpr int kRows = kRows_;
  static constexpr int kColumns = kColumns_;
  static constexpr int kSize = kRows * kColumns;

  static JAXGEMM_DEVICE int index() { return uint32_t(ptx::block_index()) / kSize; }
  static JAXGEMM_DEVICE int count() { return uint32_t(ptx::block_count()) / kSize; }
  static JAXGEMM_DEVICE int row() { return uint32_t(ptx::block_index()) % kRows; }
  static JAXGEMM_DEVICE int column() { return uint32_t(ptx::block_index()) % kSize / kRows; }

  // These return masks of ranks. The blocks of this one's row need the same tile of A, and those of
  // its column the same tile of B.
  static JAXGEMM_DEVICE uint16_t itself() { return 1 << uint32_t(ptx::block_index()) % kSize; }
  static JAXGEMM_DEVICE uint16_t same_row() {
    constexpr int kFirstRow = ((1 << kSize) - 1) / ((1 << kRows) - 1);  // Sets each kRows-th bit.
    return kFirstRow << row();
  }
  static JAXGEMM_DEVICE uint16_t same_column() { return ((1 << kRows) - 1) << column() * kRows; }
};

}  // namespace jaxgemm
