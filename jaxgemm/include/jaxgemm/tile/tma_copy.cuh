// Fills an operand's tile with TMA, one box a panel.
#pragma once

#include "jaxgemm/tile/shared_tile.cuh"
#include "jaxgemm/tile/tma_view.cuh"

namespace jaxgemm {

// Each of the kSharers blocks that need the tile loads its share of the lines and multicasts it to
// all, which divides the traffic from L2.
//
// TMA takes several times as long over a line that lies outside the tensor. Rows past the edge only
// reach results that are not stored, so they are left as they are.
template <class Operand, int kSharers>
struct TmaCopy {
  using Tile = typename Operand::Shared;
  using Tensor = GlobalTensor<const typename Tile::Element>;
  static constexpr int kBoxInner = Tile::kPanelWidth;
  static constexpr int kBoxOuter = Tile::kOuter / kSharers;
  // The swizzle follows the address, so a share need not start on its period.
  static_assert(Tile::kOuter % kSharers == 0 && kBoxOuter * Tile::kLineBytes % kBankRowBytes == 0);

  static JAXGEMM_DEVICE void prefetch(const Tensor& tensor, const TmaView& view) {
    if (Operand::kColumnMajor || tensor.outer >= kBoxOuter) ptx::tma_prefetch_map(view.map);
    if (!Operand::kColumnMajor && tensor.outer % kBoxOuter) ptx::tma_prefetch_map(view.edge_map);
  }

  // How many of the tile's rows, from `row` on, lie within the tensor.
  static JAXGEMM_DEVICE int rows_inside(const Tensor& tensor, int row) {
#ifdef NOSKIP
    return Operand::kRows;
#endif
    return clamp((Operand::kColumnMajor ? tensor.inner : tensor.outer) - row, Operand::kRows);
  }

  // What lands in each block, whichever block asked for it.
  static JAXGEMM_DEVICE int bytes(int rows) {
    return Operand::kColumnMajor ? ceil_div(rows, kBoxInner) * Tile::kPanelBytes
                                 : rows * Tile::kLineBytes;
  }

  static JAXGEMM_DEVICE void issue(SharedAddress tile, const Tensor& tensor, const TmaView& view,
                                   const Position& at, int rows, SharedAddress barrier, int share,
                                   uint16_t sharers) {
    const int outer = share * kBoxOuter;
    const bool is_short = !Operand::kColumnMajor && rows < outer + kBoxOuter;
    const ptx::TensorMap* const map = is_short ? view.edge_map : view.map;
#pragma unroll
    for (int inner = 0; inner < Tile::kInner; inner += kBoxInner) {
      if ((Operand::kColumnMajor ? inner : outer) >= rows) continue;
      const SharedAddress box = tile + Tile::offset(0, inner) + outer * Tile::kLineBytes;
      const TmaCoordinates from = tma_coordinates(tensor, at, outer, inner);
      if constexpr (kSharers == 1) {
        ptx::tma_load(box, map, from.at, barrier, view.policy);
      } else {
        ptx::tma_multicast(box, map, from.at, barrier, sharers, view.policy);
      }
    }
  }
};

}  // namespace jaxgemm
