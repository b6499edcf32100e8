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
  int k_begin;
  int k_end;

  JAXGEMM_DEVICE Element element(int rows_down, int columns_across) const {
    return {row + rows_down, column + columns_across, {batch[0], batch[1]}};
  }

  // Where element (r, c) of one of this batch entry's matrices is stored.
  template <bool kColumnMajor>
  JAXGEMM_DEVICE Position locate(int r, int c, int layer) const {
    return {kColumnMajor ? c : r, kColumnMajor ? r : c, {layer, batch[0], batch[1]}};
  }
};

}  // namespace jaxgemm
