// A swizzled, unpadded tile in shared memory: the layout of TMA, wgmma and ldmatrix alike.
//
// The tile is cut into panels of kPanelWidth contiguous elements, stored one after the other.
// Within a panel, the chunks of a stored row are permuted by the row's number, so that the same
// chunk of eight consecutive rows covers all 32 banks.
#pragma once

#include "jaxgemm/types.cuh"

namespace jaxgemm {

constexpr int kBankRowBytes = 128;  // 32 banks of 4 bytes, and the widest swizzle.
constexpr int kSwizzleRows = 8;     // The permutation repeats after this many stored rows.

template <class T, int kOuter_, int kInner_,
          int kPanelWidth_ = min_of(kInner_, kBankRowBytes / sizeof(T))>
struct SharedTile {
  using Element = T;
  static constexpr int kOuter = kOuter_;
  static constexpr int kInner = kInner_;
  static constexpr int kPanelWidth = kPanelWidth_;
  static constexpr int kPanels = ceil_div(kInner, kPanelWidth);
  static constexpr int kRowBytes = kPanelWidth * sizeof(T);
  static constexpr int kPanelBytes = kOuter * kRowBytes;
  static constexpr int kBytes = kPanels * kPanelBytes;

  static_assert(kRowBytes == 32 || kRowBytes == 64 || kRowBytes == 128,
                "a panel's rows must be 32, 64 or 128 bytes long");
  static_assert(kOuter % kSwizzleRows == 0, "a tile must have a multiple of 8 stored rows");

  // The bytes from the start of the tile to an element.
  static JAXGEMM_CONSTEXPR uint32_t offset(uint32_t outer, uint32_t inner) {
    const uint32_t linear = outer * kRowBytes + inner % kPanelWidth * uint32_t{sizeof(T)};
    const uint32_t permutation = linear / kBankRowBytes * kChunkBytes % kRowBytes;
    return inner / kPanelWidth * kPanelBytes + (linear ^ permutation);
  }

  // Returns offset(o + outer, i + inner), given start = offset(o, i). With constant steps this is
  // one XOR and an immediate, so a thread keeps one address a tile. `outer` must be a multiple of
  // 8, and `inner` must share no bit with i within the panel.
  static JAXGEMM_CONSTEXPR uint32_t moved(uint32_t start, uint32_t outer, uint32_t inner) {
    const uint32_t within_row = inner % kPanelWidth * uint32_t{sizeof(T)};
    const uint32_t within_chunk = within_row % kChunkBytes;
    return (start ^ (within_row - within_chunk)) + within_chunk +
           inner / kPanelWidth * kPanelBytes + outer * kRowBytes;
  }
};

}  // namespace jaxgemm
