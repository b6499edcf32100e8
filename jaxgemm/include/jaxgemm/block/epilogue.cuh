// From the accumulators, through a fused function, to the results, piece by piece.
#pragma once

#include "jaxgemm/block/piece.cuh"
#include "jaxgemm/tile/fusion.cuh"

namespace jaxgemm {

// There is a store for each result. It lends a buffer in shared memory for each piece, and sends
// the piece on once it is written. All take turns with the same buffers, and cut pieces alike.
template <class Fusion, class... Stores>
struct Epilogue {
  using Store = decltype(Tuple<Stores...>::first);
  using Piece = typename Store::Piece;
  using Writers = typename Piece::Writers;
  static constexpr int kBytesPerWarp = Store::kBuffers * kBufferBytesPerWarp;

  Fusion fusion;
  Tuple<Stores...> stores;

  // `barrier` is a named barrier of this warp's warpgroup, for pieces that it shares.
  JAXGEMM_DEVICE Writers start(SharedAddress memory, int warp, int barrier = 0) const {
    stores.unpack([](const Stores&... store) { (store.start(), ...); });
    return {memory + (warp & -Piece::kWarps) * kBytesPerWarp, barrier};
  }

  template <class Acc>
  JAXGEMM_DEVICE void run(const Acc& acc, const Work& work, WarpOrigin origin,
                          Writers& writers) const {
    const Cut<Acc> cut{work, origin};
    auto inputs = fusion.template load<Piece::kWidth>(cut.lane_start(0), cut.width(0));
#pragma unroll
    for (int piece = 0; piece < cut.kPieces; ++piece) {
      const auto current = inputs;
      const auto fetch_next = [&] {
        if (piece + 1 == cut.kPieces) return;
        inputs =
            fusion.template load<Piece::kWidth>(cut.lane_start(piece + 1), cut.width(piece + 1));
      };
      // The next inputs travel meanwhile, once a piece has left some registers to hold them.
#ifndef AHEAD
#define AHEAD 99
#endif
      if (piece >= AHEAD) fetch_next();
      emit<0>(writers, cut.position(piece), cut.width(piece), [&](int index) {
        return fusion.apply(acc.products(cut.strip(piece), cut.column(piece), index), current,
                            index);
      });
      if (piece < AHEAD) fetch_next();
    }
  }

  // Call before the block exits.
  JAXGEMM_DEVICE void finish() const { Store::finish(); }

 private:
  // A warp's share of a tile, cut into pieces strip by strip.
  template <class Acc>
  struct Cut {
    static constexpr int kPerStrip = ceil_div(Acc::kColumns, Piece::kWidth);
    static constexpr int kPieces = Acc::kStrips * kPerStrip;

    const Work& work;
    WarpOrigin origin;

    static JAXGEMM_CONSTEXPR int strip(int piece) { return piece / kPerStrip; }
    static JAXGEMM_CONSTEXPR int row(int piece) { return strip(piece) * Acc::kStripPitch; }
    static JAXGEMM_CONSTEXPR int column(int piece) { return piece % kPerStrip * Piece::kWidth; }
    static JAXGEMM_CONSTEXPR int width(int piece) {
      return min_of(Piece::kWidth, Acc::kColumns - column(piece));
    }

    // Of the whole piece, which several warps may share.
    JAXGEMM_DEVICE Position position(int piece) const {
      return work.locate<Piece::kColumnMajor>(work.row + (origin.row & -Piece::kRows) + row(piece),
                                              work.column + origin.column + column(piece),
                                              work.split);
    }
    JAXGEMM_DEVICE Element lane_start(int piece) const {
      // Otherwise what the pieces have in common is computed once, and holds registers.
      const int lane = ptx::opaque(ptx::thread_index()) % kWarpSize;
      return work.element(origin.row + row(piece) + lane_row(lane),
                          origin.column + column(piece) + lane_column(lane));
    }
  };

  // One piece of each result from kResult on. Each evaluates the function anew, and the compiler
  // keeps the part that it needs.
  template <int kResult, class Results>
  JAXGEMM_DEVICE void emit(Writers& writers, const Position& at, int width, Results results) const {
    const auto store = stores.template get<kResult>();
    decltype(store)::Piece::write(store.acquire(writers), width, [&](int index) {
      return results(index).template get<kResult>();
    });
    store.send(writers, at, width);
    if constexpr (kResult + 1 < sizeof...(Stores)) emit<kResult + 1>(writers, at, width, results);
  }
};

}  // namespace jaxgemm
