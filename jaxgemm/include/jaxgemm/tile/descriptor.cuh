// How wgmma is told where an operand lies in shared memory.
#pragma once

#include "jaxgemm/tile/operands.cuh"

namespace jaxgemm {

// Describes 16 of K of an operand's tile, from (row, k) on.
template <class Operand>
JAXGEMM_DEVICE uint64_t descriptor(SharedAddress tile, int row, int k) {
  using Tile = typename Operand::Shared;
  static_assert(Tile::kLineBytes == kBankRowBytes, "wgmma's operands use the 128-byte swizzle");
  constexpr uint32_t kUnit = 16;  // Addresses and strides count units of 16 bytes.
  constexpr uint32_t kAddressMask = (1 << 14) - 1;
  constexpr uint64_t kSwizzle128 = uint64_t{1} << 62;
  // From eight lines to the next eight, and from panel to panel. Along K there is only one panel.
  constexpr uint64_t kStrideOffset = uint64_t{kSwizzleLines * Tile::kLineBytes / kUnit} << 32;
  constexpr uint32_t kLeadingOffset = (Operand::kColumnMajor ? Tile::kPanelBytes / kUnit : 1) << 16;

  const uint32_t start = (tile / kUnit & kAddressMask) + Operand::moved(0, row, k) / kUnit;
  return kSwizzle128 | kStrideOffset | (kLeadingOffset + start);
}

}  // namespace jaxgemm
