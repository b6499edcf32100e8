// The schedulers for problems with an axis that is cut into groups. Both read a table that
// kernel/group_table.cuh has made, and give the group as the first batch index.
//
// A sum of nothing still takes a block of K, so that no mainloop needs a special case. That block
// lies past the end, where both operands read as zeros.
#pragma once

#include "jaxgemm/kernel/group_table.cuh"
#include "jaxgemm/kernel/scheduler.cuh"

namespace jaxgemm {

// Schedules ragged rows, or with kTransposed ragged columns. A group's last tile reads on into the
// next group, which only reaches results that it neither stores nor reduces.
//
// With kHalves, a block takes half the time over a tile whose lower half is past its group. Where a
// cluster has few enough rows left, they are then dealt to the upper halves of all its blocks.
template <int kTileRows, int kTileColumns, class Cluster, bool kTransposed, bool kHalves = false>
struct RaggedRowScheduler {
  const GroupEntry* table;
  int groups;
  int k_blocks;

  static JAXGEMM_DEVICE int first() { return Cluster::index(); }
  JAXGEMM_DEVICE int end() const { return GroupEntry::load(table).end; }
  JAXGEMM_DEVICE bool is_spare() const { return first() >= end(); }

  JAXGEMM_DEVICE const GroupEntry* entry(int index) const { return table + 1 + index; }
  JAXGEMM_DEVICE Work work(int index) const { return work(index, GroupEntry::load(entry(index))); }

  JAXGEMM_DEVICE Work work(int, const GroupEntry& tile) const {
    const bool is_left_over = uint32_t(tile.group) >= groups;
    const bool is_halved = kHalves && tile.end - tile.begin <= Cluster::kRows * kTileRows / 2;
    const int rows = is_halved ? kTileRows / 2 : kTileRows;
    const int row = (kTransposed ? tile.across : tile.begin) + Cluster::row() * rows;
    return {.row = row,
            .column = (kTransposed ? tile.begin : tile.across) + Cluster::column() * kTileColumns,
            .batch = {is_left_over ? 0 : tile.group, 0},
            .split = 0,
            .k_begin = is_left_over ? k_blocks : 0,
            .k_end = k_blocks + is_left_over,
            .outer_limit = is_halved ? min_of(tile.end, row + rows) : tile.end,
            .group = tile.group};
  }
};

// Schedules ragged K. Each group has a whole result of its own, and split-K divides its K evenly.
//
// With kInBlocks, every group is made of whole blocks of K. A work is then a range of those, and
// the operands are read as a dense product's are, in any layout and with any scales.
template <class Bands, int kK, bool kInBlocks = false>
struct RaggedKScheduler : Bands {
  const GroupEntry* table;

  JAXGEMM_DEVICE const GroupEntry* entry(int index) const {
    return table + Bands::work(index).batch[0];
  }
  JAXGEMM_DEVICE Work work(int index) const { return work(index, GroupEntry::load(entry(index))); }

  JAXGEMM_DEVICE Work work(int index, const GroupEntry& group) const {
    Work work = Bands::work(index);
    const int blocks = ceil_div(group.end - group.begin, kK);
    const int per_split = this->splits.divide(blocks + this->splits.value - 1).quotient;
    const int skipped = min_of(work.split * per_split, blocks);
    if constexpr (kInBlocks) {
      work.k_begin = skipped < blocks ? group.begin / kK + skipped : this->k_blocks;
    } else {
      work.k_origin = min_of(group.begin + skipped * kK, group.end);
      work.k_limit = group.end;
      work.k_begin = 0;
    }
    work.k_end = work.k_begin + max_of(min_of(per_split, blocks - skipped), 1);
    return work;
  }
};

}  // namespace jaxgemm
