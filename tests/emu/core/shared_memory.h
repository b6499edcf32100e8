// A block's shared memory, with a record of what may touch each chunk of it.
#pragma once

#include <vector>

#include "jaxgemm/types.cuh"

namespace jaxgemm::emu {

struct Thread;

// The shared window starts with the driver's reserved bytes.
constexpr uint32_t kReservedBytes = 1024;
// In a cluster, an address carries its block's rank from this bit up.
constexpr int kRankShift = 24;

// The swizzle of TMA and wgmma over `span` bytes: address bits from 7 up flip those from 4 up.
constexpr uint32_t swizzled(uint32_t address, uint32_t span) {
  return address ^ (address >> 7 & (span / kChunkBytes - 1)) << 4;
}

// Every access must be aligned to its size, so none crosses a chunk.
class SharedMemory {
 public:
  SharedMemory(int rank, int bytes);

  SharedAddress window() const { return window_; }
  SharedAddress start() const { return window_ + kReservedBytes; }

  void load(void* value, SharedAddress address, int bytes, bool may_be_unwritten = false);
  void store(SharedAddress address, const void* value, int bytes, const Thread& writer);
  void reserve_for_mbarrier(SharedAddress address);

  // An asynchronous operation holds its bytes from its issue to its completion. Whatever conflicts
  // with it meanwhile is a race.
  void begin_write(SharedAddress address, int bytes = kChunkBytes);
  void finish_write(SharedAddress address, const void* value, const Thread* generic_writer,
                    int bytes = kChunkBytes);
  // A reader through the async proxy must then have fenced since this time on the cluster's clock.
  void leave_fence_to_readers(SharedAddress chunk, int64_t landed_at);
  // Reads through the async proxy, as TMA and wgmma do. wgmma may read what nothing has written,
  // for rows that lie past an edge. It gets NaN.
  void begin_read(SharedAddress chunk, bool may_be_unwritten = false);
  const void* finish_read(SharedAddress chunk);

 private:
  struct Cell {
    Chunk data{{~0u, ~0u, ~0u, ~0u}};
    uint16_t written = 0;  // These three masks have a bit for each byte.
    uint16_t mbarrier = 0;
    uint16_t being_written = 0;
    uint16_t readers = 0;
    // Who last wrote through the generic proxy, and how many proxy fences it had run by then.
    const Thread* writer = nullptr;
    int writer_fences = 0;
    int64_t landed_at = 0;  // Unless it is 0, the fence is left to readers.

    char* byte(SharedAddress address) {
      return reinterpret_cast<char*>(&data) + address % kChunkBytes;
    }
  };

  Cell& checked(SharedAddress address, int bytes);
  Cell& readable(SharedAddress address, int bytes, bool may_be_unwritten = false);
  Cell& writable(SharedAddress address, int bytes);
  Cell& cell_at(SharedAddress address) { return cells_[(address - start()) / kChunkBytes]; }
  void write(SharedAddress address, const void* value, int bytes, const Thread* generic_writer);

  SharedAddress window_;
  int bytes_;
  std::vector<Cell> cells_;
};

}  // namespace jaxgemm::emu
