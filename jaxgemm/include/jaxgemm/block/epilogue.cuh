// From the accumulators to the output, piece by piece.
#pragma once

#include "jaxgemm/block/clipped_store.cuh"
#include "jaxgemm/tile/accumulator.cuh"
#include "jaxgemm/tile/work.cuh"

namespace jaxgemm {

// A store lends a buffer in shared memory for each piece, and sends the piece on once it is
// written. `Store` is the family's fast one; tiles that it declines go through a ClippedStore.
template <class Store>
class Epilogue {
  using Piece = typename Store::Piece;

 public:
  using Output = typename Store::Output;
  static constexpr int kBytesPerWarp = Store::kBuffers * Piece::Tile::kBytes / Piece::kWarps;

  // `barrier` is a named barrier of this warp's warpgroup, for pieces that it shares.
  JAXGEMM_DEVICE Epilogue(const Output& output, SharedAddress memory, int warp, int barrier = 0)
      : writers_{memory + (warp & -Piece::kWarps) * kBytesPerWarp, barrier},
        store_(output, writers_) {}

  template <class Acc>
  JAXGEMM_DEVICE void run(Acc& acc, const Work& work, WarpOrigin origin) {
    constexpr int kPieces = Acc::kStrips * kPiecesPerStrip<Acc>;
    if (store_.takes(locate<Acc>(work, origin, 0), Acc::kStrips * Acc::kStripPitch,
                     Acc::kColumns)) {
#pragma unroll
      for (int piece = 0; piece < kPieces; ++piece) {
        write(store_.acquire(), acc, piece);
        store_.send(locate<Acc>(work, origin, piece), width<Acc>(piece));
      }
      return;
    }
    // This store is long, so the loop stays rolled. Registers cannot be indexed, hence the search.
    constexpr bool kShortOfRegisters = Acc::kStrips * Acc::kValuesPerStrip > 176;
    const ClippedStore<Piece, kShortOfRegisters ? 4 : 8> clipped{store_.tensor(), writers_};
#pragma unroll 1
    for (int piece = 0; piece < kPieces; ++piece) {
      const SharedAddress buffer = clipped.acquire();
#pragma unroll
      for (int constant = 0; constant < kPieces; ++constant) {
        if (constant == piece) write(buffer, acc, constant);
      }
      clipped.send(locate<Acc>(work, origin, piece), width<Acc>(piece));
    }
  }

  // Call before the block exits.
  JAXGEMM_DEVICE void finish() const { store_.finish(); }

 private:
  template <class Acc>
  static constexpr uint32_t kPiecesPerStrip = ceil_div(Acc::kColumns, Piece::kWidth);

  template <class Acc>
  static JAXGEMM_DEVICE int column(int piece) {
    return piece % kPiecesPerStrip<Acc> * Piece::kWidth;
  }
  template <class Acc>
  static JAXGEMM_DEVICE int width(int piece) {
    return min_of(Piece::kWidth, Acc::kColumns - column<Acc>(piece));
  }
  template <class Acc>
  static JAXGEMM_DEVICE Position locate(const Work& work, WarpOrigin origin, int piece) {
    const int row = (origin.row & -Piece::kRows) + piece / kPiecesPerStrip<Acc> * Acc::kStripPitch;
    return work.locate<Piece::kColumnMajor>(
        work.row + row, work.column + origin.column + column<Acc>(piece), work.split);
  }
  template <class Acc>
  static JAXGEMM_DEVICE void write(SharedAddress buffer, Acc& acc, int piece) {
    Piece::write(buffer, acc.at(piece / kPiecesPerStrip<Acc>, column<Acc>(piece)),
                 width<Acc>(piece));
  }

  const Writers<Piece> writers_;
  Store store_;
};

}  // namespace jaxgemm
