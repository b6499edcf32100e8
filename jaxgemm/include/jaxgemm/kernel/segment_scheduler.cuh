// Fills a wave that has too few tiles: each of its tiles gets a whole cluster, whose blocks take a
// segment of K each. ClusterSum then adds the segments.
#pragma once

#include "jaxgemm/block/cluster.cuh"
#include "jaxgemm/tile/work.cuh"

namespace jaxgemm {

// `Tiles` is the scheduler whose tiles are cut, and Cluster is its own. If that is one block, all
// tiles are cut. Otherwise it has two blocks, which work side by side on the first `whole`
// indices. Each later index is one block's tile.
template <class Tiles, int kTileRows, int kTileColumns, class Cluster, int kSegments>
struct SegmentScheduler {
  static_assert(Cluster::kSize == 1 || (Cluster::kSize == 2 && kSegments == 2));

  Tiles tiles;
  int whole;

  JAXGEMM_DEVICE int end() const { return whole + (tiles.end() - whole) * Cluster::kSize; }

  JAXGEMM_DEVICE Work work(int index) const {
    if constexpr (Cluster::kSize == 1) return segment_of(tiles.work(index));
    const bool is_whole = index < whole;
    const uint32_t later = index - whole;
    Work work = tiles.work(is_whole ? index : whole + later / Cluster::kSize);
    if (is_whole) return work;
    const int block = later % Cluster::kSize;
    work.row += (block % Cluster::kRows - Cluster::row()) * kTileRows;
    work.column += (block / Cluster::kRows - Cluster::column()) * kTileColumns;
    return segment_of(work);
  }

 private:
  // A work must have a block of K for each segment.
  static JAXGEMM_DEVICE Work segment_of(Work work) {
    const uint32_t segment = uint32_t(ptx::block_index()) % kSegments;
    const uint32_t blocks = work.k_end - work.k_begin;
    work.k_end = work.k_begin + blocks * (segment + 1) / kSegments;
    work.k_begin += blocks * segment / kSegments;
    work.is_segment = true;
    return work;
  }
};

}  // namespace jaxgemm
