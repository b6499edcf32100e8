// Quantizes a stack of matrices to 8 bits, in several forms from one read.
//
// A block copies one tile of 128 x 128 into shared memory, and each form then takes its lines from
// there. Where a scale spans a whole axis, an earlier launch of the same kernel finds the maxima.
#pragma once

#include "jaxgemm/block/tile_quantizer.cuh"
#include "jaxgemm/kernel/chunk_grid.cuh"
#include "jaxgemm/tile/copy/rounding.cuh"

namespace jaxgemm {

constexpr int kQuantizingWarps = 8;

// The same place, where the stored rows are the lines.
template <Lines kWay>
JAXGEMM_DEVICE Position in_lines(const Position& at) {
  if constexpr (kWay == Lines::kRows) return at;
  return {at.inner, at.outer, {at.stack[0], at.stack[1], at.stack[2]}};
}

// Calls `visit(line, largest)` with this thread's lines, in all four lanes of each.
template <class Tile, Lines kWay, class Visit>
JAXGEMM_DEVICE void for_each_maximum(SharedAddress tile, Visit visit) {
  const int thread = ptx::thread_index(), lane = thread % kWarpSize;
#pragma unroll
  for (int first = 0; first < kLineLength; first += kQuantizingWarps * kLinesPerWarp) {
    const LineShare<Tile, kWay> share(tile, first + thread / kWarpSize * kLinesPerWarp, lane);
    visit(first + thread / kLanesPerLine, share.largest(lane));
  }
}

// The jobs below each do one thing with a tile. In their tensors, a stored row belongs to a line.

// Has a scale for each line of a tile.
template <class Q, Lines kWay>
struct LineForm {
  GlobalTensor<Q> values;
  GlobalTensor<float> scales;

  template <class Tile>
  JAXGEMM_DEVICE void run(SharedAddress tile, const Position& place) const {
    const Position at = in_lines<kWay>(place);
    Position block = at;
    block.inner /= kLineLength;
    TileQuantizer<Tile, kWay, kQuantizingWarps>::run(
        tile, ptx::thread_index(), values.window(at),
        OwnScales{scales.window(block).origin, scales.stride});
  }
};

// Has one scale for a whole tile.
template <class Q, Lines kWay>
struct TileForm {
  GlobalTensor<Q> values;
  GlobalTensor<float> scales;

  struct Scale {
    float value;

    template <class, class Share>
    JAXGEMM_DEVICE float of(const Share&, int, int, bool) const {
      return value;
    }
  };

  template <class Tile>
  JAXGEMM_DEVICE void run(SharedAddress tile, const Position& place) const {
    const Position at = in_lines<kWay>(place);
    Position block = at;
    block.outer /= kLineLength;
    block.inner /= kLineLength;
    const Scale scale{scale_for<Q>(largest<Tile>(tile))};
    ptx::store_global_if(ptx::thread_index() == 0, scales.window(block).origin,
                         ptx::float_to_bits(scale.value));
    TileQuantizer<Tile, kWay, kQuantizingWarps>::run(tile, ptx::thread_index(), values.window(at),
                                                     scale);
  }

  // The warps' maxima meet behind the tile. Magnitudes are ordered as their bits, with NaN last.
  template <class Tile>
  static JAXGEMM_DEVICE float largest(SharedAddress tile) {
    const int warp = ptx::thread_index() / kWarpSize, lane = ptx::thread_index() % kWarpSize;
    const SharedAddress slots = tile + Tile::kBytes;
    float own = 0;
    for_each_maximum<Tile, Lines::kRows>(tile, [&](int, float x) { own = math::max(own, x); });
    uint32_t bits = ptx::warp_max(ptx::float_to_bits(own));
    if (lane == 0) ptx::store_shared(slots + warp * kWordBytes, bits);
    ptx::sync_block();
    ptx::load_shared(bits, slots + lane % kQuantizingWarps * kWordBytes);
    ptx::sync_block();  // Another form may use the slots next.
    return ptx::bits_to_float(ptx::warp_max(bits));
  }
};

// Raises the maxima of a whole axis, which start as zeros, to those of the tile's lines.
template <Lines kWay>
struct AxisMaxima {
  GlobalTensor<uint32_t> maxima;

  template <class Tile>
  JAXGEMM_DEVICE void run(SharedAddress tile, const Position& place) const {
    Position at = in_lines<kWay>(place);
    at.inner = 0;
    const Window<uint32_t> to = maxima.window(at);
    for_each_maximum<Tile, kWay>(tile, [&](int line, float largest) {
      if (line < to.outer_left && ptx::thread_index() % kLanesPerLine == 0) {
        ptx::atomic_max(to.origin + line, ptx::float_to_bits(largest));
      }
    });
  }
};

// Has a scale for a whole axis, from its maximum. The first tile along that axis stores it.
template <class Q, Lines kWay>
struct AxisForm {
  GlobalTensor<Q> values;
  GlobalTensor<float> scales;
  GlobalTensor<const uint32_t> maxima;

  struct Scales {
    Window<const uint32_t> maxima;
    float* first;
    bool is_first_tile;

    template <class, class Share>
    JAXGEMM_DEVICE float of(const Share&, int line, int, bool stores) const {
      const bool is_inside = line < maxima.outer_left;
      const uint32_t bits = ptx::load_global_if<kWordBytes>(is_inside, maxima.origin + line);
      const float scale = scale_for<Q>(ptx::bits_to_float(bits));
      ptx::store_global_if(stores && is_first_tile, first + line, ptx::float_to_bits(scale));
      return scale;
    }
  };

  template <class Tile>
  JAXGEMM_DEVICE void run(SharedAddress tile, const Position& place) const {
    const Position at = in_lines<kWay>(place);
    Position start = at;
    start.inner = 0;
    TileQuantizer<Tile, kWay, kQuantizingWarps>::run(
        tile, ptx::thread_index(), values.window(at),
        Scales{maxima.window(start), scales.window(start).origin, at.inner == 0});
  }
};

// Elements are stored as Source, and rounded to T first. The grid numbers tiles. The launch that
// finds maxima goes kBackwards, so that each launch begins with what L2 holds from the one before.
template <class Source, class T, class Gather, bool kBackwards, class... Jobs>
class Quantize {
  using Tile = SharedTile<T, kLineLength, kLineLength>;

 public:
  static constexpr int kThreads = kQuantizingWarps * kWarpSize;
  static constexpr int kSharedBytes = Tile::kBytes + kQuantizingWarps * kWordBytes;

  static JAXGEMM_DEVICE void run(const ChunkGrid& grid, const GlobalTensor<const Source>& source,
                                 const Gather& gather, const Jobs&... jobs) {
    const int index = kBackwards ? grid.count - 1 - ptx::block_index() : ptx::block_index();
    Position at = grid.position(index, Tile::kInner);
    at.outer *= Tile::kOuter;
    const SharedAddress tile = ptx::shared_memory();
    RoundingCopy<Source, Tile, kThreads>::run(tile, ptx::thread_index(), source, gather, at);
    ptx::sync_block();
    (jobs.template run<Tile>(tile, at), ...);
  }
};

}  // namespace jaxgemm
