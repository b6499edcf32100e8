// A swizzled, unpadded tile in shared memory: the layout of TMA, wgmma and ldmatrix alike.
//
// The tile is cut into panels of kPanelWidth contiguous elements, stored one after the other.
// Within a panel, the chunks of a line are permuted by the line's number, so that the same chunk
// of eight consecutive lines covers all 32 banks.
#pragma once

#include "jaxgemm/types.cuh"

namespace jaxgemm {

constexpr int kBankRowBytes = 128;  // 32 banks of 4 bytes, and the widest swizzle.
constexpr int kSwizzleLines = 8;    // The permutation repeats after this many lines.

template <class T, int kOuter_, int kInner_,
          int kPanelWidth_ = min_of(kInner_, kBankRowBytes / sizeof(T))>
struct SharedTile {
  using Element = T;
  static constexpr int kOuter = kOuter_;
  static constexpr int kInner = kInner_;
  static constexpr int kPanelWidth = kPanelWidth_;
  static constexpr int kPanels = ceil_div(kInner, kPanelWidth);
  static constexpr int kLineBytes = kPanelWidth * sizeof(T);
  static constexpr int kPanelBytes = kOuter * kLineBytes;
  static constexpr int kBytes = kPanels * kPanelBytes;

  static_assert(kLineBytes == 32 || kLineBytes == 64 || kLineBytes == 128,
                "a panel's lines must be 32, 64 or 128 bytes long");
  static_assert(kOuter % kSwizzleLines == 0, "a tile must have a multiple of 8 lines");

  // The bytes from the start of the tile to an element.
  static JAXGEMM_CONSTEXPR uint32_t offset(uint32_t outer, uint32_t inner) {
    const uint32_t linear = outer * kLineBytes + inner % kPanelWidth * uint32_t{sizeof(T)};
    const uint32_t permutation = linear / kBankRowBytes * kChunkBytes % kLineBytes;
    return inner / kPanelWidth * kPanelBytes + (linear ^ permutation);
  }

  // offset(o + outer, i + inner) from start = offset(o, i). With constant steps this is one XOR
  // and an immediate, so a thread keeps one address a tile. `outer` must be a multiple of 8, and
  // `inner` must share no bit with i within the panel.
  static JAXGEMM_CONSTEXPR uint32_t moved(uint32_t start, uint32_t outer, uint32_t inner) {
    const uint32_t within_line = inner % kPanelWidth * uint32_t{sizeof(T)};
    return (start ^ within_line) + inner / kPanelWidth * kPanelBytes + outer * kLineBytes;
  }
};

}  // namespace jaxgemm
