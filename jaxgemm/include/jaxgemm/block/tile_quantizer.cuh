// Quantizes a tile that lies in shared memory, with a scale for each line of 128 elements. In the
// result each line is contiguous, so lines down the tile's columns are stored transposed.
#pragma once

#include "jaxgemm/tile/global_tensor.cuh"
#include "jaxgemm/tile/quantizing/line_store.cuh"
#include "jaxgemm/tile/quantizing/share.cuh"

namespace jaxgemm {

// Gives each line the scale of its own largest magnitude, and stores that.
struct OwnScales {
  float* first;    // The scale of the tile's first line goes here.
  int64_t stride;  // This is the distance from one line's scale to the next one's.

  // The whole warp calls this. It `stores` in one lane of each line that is within the matrix.
  template <class Q, class Share>
  JAXGEMM_DEVICE float of(const Share& share, int line, int lane, bool stores) const {
    const float scale = scale_for<Q>(share.largest(lane));
    ptx::store_global_if(stores, first + line * stride, ptx::float_to_bits(scale));
    return scale;
  }
};

// kWarps share the first kLines of the tile, eight at a time. They only read it and never wait for
// each other, so the caller synchronises before and after. kUnroll such rounds may overlap.
template <class Tile, Lines kWay, int kWarps, int kUnroll = 1,
          int kLines = kWay == Lines::kRows ? Tile::kOuter : Tile::kInner>
class TileQuantizer {
  using Share = LineShare<Tile, kWay>;
  static constexpr int kLinesPerRound = kWarps * kLinesPerWarp;
  static_assert(kLines % kLinesPerRound == 0);

 public:
  // The stored rows of `values` are the lines. What lies past its edges may be anything in the
  // tile: it reaches no scale, and is not stored. `thread` counts within the warps.
  template <class Q, class Scales>
  static JAXGEMM_DEVICE void run(SharedAddress tile, int thread, const Window<Q>& values,
                                 const Scales& scales) {
    const bool is_aligned = (bytes_past_chunk(values.origin) | values.stride % kChunkBytes) == 0;
    if (is_aligned && values.inner_left >= kLineLength && values.outer_left >= kLines) {
#pragma unroll kUnroll
      for (int line = 0; line < kLines; line += kLinesPerRound) {
        round<true>(tile, line, thread, values, scales);
      }
    } else if (values.inner_left > 0) {
#pragma unroll 1
      for (int line = 0; line < min_of(kLines, values.outer_left); line += kLinesPerRound) {
        round<false>(tile, line, thread, values, scales);
      }
    }
  }

 private:
  template <bool kIsWhole, class Q, class Scales>
  static JAXGEMM_DEVICE void round(SharedAddress tile, int first, uint32_t thread,
                                   const Window<Q>& values, const Scales& scales) {
    const int lane = thread % kWarpSize, place = thread % kLanesPerLine;
    const int line = first + thread / kLanesPerLine;
    const bool is_inside = kIsWhole || line < values.outer_left;

    Share share(tile, first + thread / kWarpSize * kLinesPerWarp, lane);
    if (!kIsWhole && values.inner_left < kLineLength) share.cut(values.inner_left);
    const Rounding<Q> rounding(scales.template of<Q>(share, line, lane, is_inside && place == 0));
    const LineBytes bytes{{share.rounded(0, rounding), share.rounded(1, rounding)}, place};
    uint8_t* const to = reinterpret_cast<uint8_t*>(values.moved(line, 0).origin);
    if constexpr (kIsWhole) {
      bytes.store(to);
    } else if (values.inner_left >= kLineLength) {
      bytes.store_shifted(to, lane, is_inside);
    } else if (is_inside) {
      bytes.store_clipped(to, values.inner_left);
    }
  }
};

}  // namespace jaxgemm
