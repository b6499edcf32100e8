// Numbers the chunks of a stack of matrices, for kernels that only stream through memory.
#pragma once

#include "jaxgemm/tile/divisor.cuh"
#include "jaxgemm/tile/global_tensor.cuh"

namespace jaxgemm {

struct ChunkGrid {
  int count;
  Divisor per_line;
  Divisor lines;
  Divisor layers;
  Divisor first_batch_axis;

  JAXGEMM_DEVICE Position position(int index, int chunk_elements) const {
    const auto [line_index, chunk] = per_line.divide(index);
    const auto [matrix, line] = lines.divide(line_index);
    const auto [entry, layer] = layers.divide(matrix);
    const auto [batch1, batch0] = first_batch_axis.divide(entry);
    return {line, chunk * chunk_elements, {layer, batch0, batch1}};
  }
};

}  // namespace jaxgemm
