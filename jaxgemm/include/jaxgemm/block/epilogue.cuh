// From the accumulators to the output, piece by piece.
#pragma once

#include "jaxgemm/tile/accumulator.cuh"
#include "jaxgemm/tile/work.cuh"

namespace jaxgemm {

// `store` lends a buffer in shared memory for each piece, and sends it on once it is written.
template <class Store, class Acc>
JAXGEMM_DEVICE void run_epilogue(Store& store, Acc& acc, const Work& work, WarpOrigin origin) {
  using Piece = typename Store::Piece;
  const int first_row = work.row + (origin.row & -Piece::kRows);
  const int first_column = work.column + origin.column;
#pragma unroll
  for (int strip = 0; strip < Acc::kStrips; ++strip) {
#pragma unroll
    for (int column = 0; column < Acc::kColumns; column += Piece::kWidth) {
      const int width = min_of(Piece::kWidth, Acc::kColumns - column);
      const Position at = work.locate<Piece::kColumnMajor>(first_row + strip * Acc::kStripPitch,
                                                           first_column + column, work.split);
      Piece::write(store.acquire(), acc.at(strip, column), width);
      store.send(at, width);
    }
  }
}

}  // namespace jaxgemm
