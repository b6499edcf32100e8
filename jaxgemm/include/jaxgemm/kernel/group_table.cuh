// Makes a table of the ragged groups' sizes for the GEMM's scheduler, so that the host never needs
// to know them. This is the only code that reads them, and it lets no group leave the axis.
#pragma once

#include "jaxgemm/ptx/memory.cuh"
#include "jaxgemm/ptx/thread.cuh"

namespace jaxgemm {

// A run of the ragged axis that ends with its group. For ragged K it is the whole group. For ragged
// rows it starts at a tile's first row, and `across` is that tile's first column.
struct alignas(kChunkBytes) GroupEntry {
  int begin;
  int end;
  int group;
  int across;

  static JAXGEMM_DEVICE GroupEntry load(const GroupEntry* from) {
    Chunk chunk;
    ptx::load_global(chunk, from);
    const auto [begin, end, group, across] = chunk.word;
    return {int(begin), int(end), int(group), int(across)};
  }
  JAXGEMM_DEVICE void store(GroupEntry* to) const {
    ptx::store_global(to, Chunk{uint32_t(begin), uint32_t(end), uint32_t(group), uint32_t(across)});
  }
};

// Before the `count` given groups comes one numbered -1, which ends at any `start`. After them
// comes one more, which takes the rest of the axis.
struct Groups {
  const int* sizes;
  int count;
  int extent;
  const int* start = nullptr;

  JAXGEMM_DEVICE int size(int group) const {
    const int* const address = group < 0 ? start : sizes + group;
    const int given = ptx::load_global_if<sizeof(int)>(group < count && address, address);
    return group < count ? clamp(given, extent) : extent;
  }

  // The sum of measure(size) over the earlier groups, capped at the extent. A whole warp calls it.
  template <class Measure>
  JAXGEMM_DEVICE int sum_before(int group, Measure measure) const {
    const auto add = [&](int a, int b) { return a + min_of(b, extent - a); };
    const int lane = ptx::thread_index() % kWarpSize;
    int sum = 0;
#pragma unroll 8
    for (int other = lane - 1; other < group; other += kWarpSize) {
      sum = add(sum, measure(size(other)));
    }
#pragma unroll
    for (int distance = 1; distance < kWarpSize; distance *= 2) {
      sum = add(sum, ptx::shuffle(sum, lane ^ distance));
    }
    return sum;
  }

  JAXGEMM_DEVICE GroupEntry run_of(int group) const {
    const int own = size(group);
    const int begin = sum_before(group, [](int size) { return size; });
    return {begin, begin + min_of(own, extent - begin), group, 0};
  }
};

// Both kernels have a warp for each group.
struct GroupKernel {
  static constexpr int kThreads = kWarpSize;
  static constexpr int kSharedBytes = 0;
};

// Makes the table for ragged K, with an entry for each group.
struct ListGroups : GroupKernel {
  static JAXGEMM_DEVICE void run(const Groups& groups, GroupEntry* table) {
    const GroupEntry entry = groups.run_of(ptx::block_index());
    if (ptx::thread_index() == 0) entry.store(table + entry.group);
  }
};

// Makes the table for ragged rows: the first entry's `end` counts the tiles, and each has an entry
// after that. They go group by group, and within a group in bands, as in kernel/scheduler.cuh.
template <int kTileRows, int kTileColumns>
struct ListTiles : GroupKernel {
  static JAXGEMM_DEVICE void run(const Groups& groups, int columns, int most_band_rows,
                                 GroupEntry* table) {
    const GroupEntry run = groups.run_of(int(ptx::block_index()) - 1);
    if (run.begin == run.end) return;
    const auto tile_rows = [](int size) { return ceil_div(size, kTileRows); };
    const int first = groups.sum_before(run.group, tile_rows) * columns;
    const int rows = tile_rows(run.end - run.begin);
    const int band_rows = ceil_div(rows, ceil_div(rows, most_band_rows));
    for (int tile = ptx::thread_index(); tile < rows * columns; tile += kThreads) {
      const int top = tile / (band_rows * columns) * band_rows;
      const int within = tile - top * columns;
      const int height = min_of(band_rows, rows - top);
      const GroupEntry entry{run.begin + (top + within % height) * kTileRows, run.end, run.group,
                             within / height * kTileColumns};
      entry.store(table + 1 + first + tile);
    }
    const bool is_last = run.end == groups.extent;
    if (is_last && ptx::thread_index() == 0) GroupEntry{0, first + rows * columns}.store(table);
  }
};

}  // namespace jaxgemm
