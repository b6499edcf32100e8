// What a scheduler hands to a mainloop and an epilogue.
#pragma once

#include "jaxgemm/tile/global_tensor.cuh"

namespace jaxgemm {

// One element of a result.
struct Element {
  int row;
  int column;
  int batch[2];
};

// One tile of the output, and the blocks of K to sum for it.
struct Work {
  int row;
  int column;
  int batch[2];
  int split;
  int k_begin;  // These two count blocks of K, which are numbered through all slabs.
  int k_end;
  // With ragged K, block 0 starts at the element `k_origin`, and the group ends at `k_limit`.
  int k_origin = 0;
  int k_limit = kNoLimit;
  // With ragged rows, the group ends at this stored row of the result.
  int outer_limit = kNoLimit;
  int group = 0;  // Its number. The rows before all groups count as -1, and the rest as one more.
  bool is_segment = false;  // Whether the cluster's other blocks sum the rest of this tile's K.

  JAXGEMM_DEVICE Element element(int rows_down, int columns_across) const {
    return {row + rows_down, column + columns_across, {batch[0], batch[1]}};
  }

  // Where an element of this batch entry's operand, or of its result, is stored.
  template <bool kColumnMajor>
  JAXGEMM_DEVICE Position in_operand(int r, int k, int slab) const {
    if (kColumnMajor) return {k_origin + k, r, {slab, batch[0], batch[1]}, k_limit};
    return {r, k, {slab, batch[0], batch[1]}};
  }
  template <bool kColumnMajor>
  JAXGEMM_DEVICE Position in_result(int r, int c) const {
    return {kColumnMajor ? c : r, kColumnMajor ? r : c, {split, batch[0], batch[1]}, outer_limit};
  }
};

}  // namespace jaxgemm
