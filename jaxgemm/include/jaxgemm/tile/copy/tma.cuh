// Fills an operand's tiles with TMA, one box a panel, block after block of K within a slab.
#pragma once

#include "jaxgemm/ptx/mbarrier.cuh"
#include "jaxgemm/tile/shared_tile.cuh"
#include "jaxgemm/tile/tma_view.cuh"

namespace jaxgemm {

// The blocks of a cluster that need the same tile. Each loads its share of the stored rows and
// multicasts it to all, which divides the traffic from L2.
struct Sharers {
  int share;
  uint16_t ranks;
};

// TMA's operands live in uniform registers, whose instructions are slow enough to hold up a
// mainloop. So as much as possible is worked out once, in the constructor.
//
// Rows past the edge only reach results that are not stored, and TMA is slow to fill them with
// zeros. They are left as they are.
//
// Past the end of a ragged group of K, though, there must be zeros, and TMA only supplies those at
// a tensor's edge. So that operand's map reaches its stored rows along two axes: slab i starts at
// row i, and its outer axis is the one block of K from there on. A group's last box starts at a
// negative place on that axis, so it gets zeros first, and then just the rows that are left.
template <class Operand, int kSharers>
class TmaCopy {
  using Tile = typename Operand::Shared;
  using Tensor = GlobalTensor<const typename Tile::Element>;
  static constexpr bool kColumnMajor = Operand::kColumnMajor;
  static constexpr bool kSkipsRows = !Operand::kRagged && !kColumnMajor;

 public:
  static constexpr bool kIsShared = kSharers > 1;
  static constexpr bool kRaggedK = Operand::kRagged && kColumnMajor;
  static constexpr int kBoxInner = Tile::kPanelWidth;
  static constexpr int kBoxOuter = Tile::kOuter / kSharers;
  // The swizzle follows the address, so a share need not start on its period.
  static_assert(Tile::kOuter % kSharers == 0 && kBoxOuter * Tile::kRowBytes % kBankRowBytes == 0);

  static JAXGEMM_DEVICE void prefetch(const Tensor& tensor, const TmaView& view) {
    if (!kSkipsRows || tensor.outer >= kBoxOuter) ptx::tma_prefetch_map(view.map);
    if (kSkipsRows && tensor.outer % kBoxOuter) ptx::tma_prefetch_map(view.edge_map);
  }

  JAXGEMM_DEVICE TmaCopy(const Tensor& tensor, const TmaView& view, const Position& first,
                         Sharers sharers)
      : from_(tma_coordinates(tensor, first, sharers.share * kBoxOuter, 0)),
        map_(view.map),
        policy_(view.policy),
        offset_(sharers.share * kBoxOuter * Tile::kRowBytes),
        ranks_(sharers.ranks) {
    const auto window = tensor.window(first);
    if constexpr (kColumnMajor) {
      boxes_ = ceil_div(clamp(window.inner_left, Tile::kInner), kBoxInner);
      bytes_ = boxes_ * Tile::kPanelBytes;
    } else if constexpr (!kSkipsRows) {
      boxes_ = Tile::kPanels;
      bytes_ = Tile::kBytes;
    } else {
      const int own_rows = window.outer_left - sharers.share * kBoxOuter;
      if (own_rows < kBoxOuter) map_ = view.edge_map;
      boxes_ = own_rows > 0 ? Tile::kPanels : 0;
      bytes_ = clamp(window.outer_left, Tile::kOuter) * Tile::kRowBytes * Tile::kPanels;
    }
    if constexpr (kRaggedK) {
      from_.at[1] = sharers.share * kBoxOuter;
      from_.at[2] = first.outer;
      k_left_ = window.outer_left;
    }
  }

  // Arrives at the barrier, which counts every byte that lands in this block, whoever asked for it.
  JAXGEMM_DEVICE void issue(SharedAddress tile, SharedAddress barrier) const {
    ptx::mbarrier_arrive_expecting(barrier, bytes_);
    issue_boxes(tile, barrier);
  }

  JAXGEMM_DEVICE void issue_boxes(SharedAddress tile, SharedAddress barrier) const {
    TmaCoordinates from = from_;
    if constexpr (kRaggedK) from.at[1] += min_of(k_left_ - Operand::kK, 0);
#pragma unroll
    for (int box = 0; box < Tile::kPanels; ++box, from.at[0] += kBoxInner) {
      if (box >= boxes_) return;
      const SharedAddress to = tile + offset_ + box * Tile::kPanelBytes;
      if constexpr (kSharers == 1) {
        ptx::tma_load(to, map_, from.at, barrier, policy_);
      } else {
        ptx::tma_multicast(to, map_, from.at, barrier, ranks_, policy_);
      }
    }
  }

  JAXGEMM_DEVICE void next_block() {
    from_.at[kRaggedK ? 2 : kColumnMajor ? 1 : 0] += Operand::kStoredK;
    k_left_ -= Operand::kK;
  }

 private:
  TmaCoordinates from_;
  const ptx::TensorMap* map_;
  ptx::CachePolicy policy_;
  uint32_t offset_;
  uint16_t ranks_;
  int boxes_;
  int bytes_;
  int k_left_ = 0;
};

// A block's loads of a tile: its own share, and its partner's too while the two are apart.
template <class Copy>
struct TmaShares {
  Copy own;
  Copy partners;
  bool is_apart;

  JAXGEMM_DEVICE void issue(SharedAddress tile, SharedAddress barrier) const {
    own.issue(tile, barrier);
    if (Copy::kIsShared && is_apart) partners.issue_boxes(tile, barrier);
  }

  JAXGEMM_DEVICE void next_block() {
    own.next_block();
    partners.next_block();
  }
};

}  // namespace jaxgemm
