#include "shared_memory.h"

#include <cstring>

#include "machine.h"

namespace jaxgemm::emu {
namespace {

uint16_t byte_mask(SharedAddress address, int bytes) {
  return ((1 << bytes) - 1) << address % kChunkBytes;
}

}  // namespace

SharedMemory::SharedMemory(int rank, int bytes)
    : window_(rank << kRankShift), bytes_(bytes), cells_(ceil_div(bytes, kChunkBytes)) {}

SharedMemory::Cell& SharedMemory::checked(SharedAddress address, int bytes) {
  const int64_t offset = int64_t{address} - start();
  if (offset < 0 || offset + bytes > bytes_) {
    fail("out-of-bounds shared access: %d bytes at offset %lld of %d", bytes, offset, bytes_);
  }
  if (address & (bytes - 1))
    fail("misaligned shared access: %d bytes at offset %lld", bytes, offset);
  return cell_at(address);
}

SharedMemory::Cell& SharedMemory::readable(SharedAddress address, int bytes,
                                           bool may_be_unwritten) {
  Cell& cell = checked(address, bytes);
  if (byte_mask(address, bytes) & cell.being_written) {
    fail("race: read of shared offset %u while a copy to it is in flight", address - start());
  }
  if (!may_be_unwritten && byte_mask(address, bytes) & ~cell.written) {
    fail("read of unwritten shared memory at offset %u", address - start());
  }
  return cell;
}

SharedMemory::Cell& SharedMemory::writable(SharedAddress address, int bytes) {
  Cell& cell = checked(address, bytes);
  if (byte_mask(address, bytes) & cell.being_written) {
    fail("race: write to shared offset %u while a copy to it is in flight", address - start());
  }
  if (cell.readers > 0) {
    fail("race: write to shared offset %u while wgmma or a TMA store reads it", address - start());
  }
  if (byte_mask(address, bytes) & cell.mbarrier) {
    fail("write over the mbarrier at shared offset %u", address - start());
  }
  return cell;
}

void SharedMemory::write(SharedAddress address, const void* value, int bytes,
                         const Thread* generic_writer) {
  Cell& cell = cell_at(address);
  std::memcpy(cell.byte(address), value, bytes);
  cell.written |= byte_mask(address, bytes);
  cell.writer = generic_writer;
  cell.landed_at = 0;
  cell.writer_fences = generic_writer ? generic_writer->proxy_fences : 0;
}

void SharedMemory::load(void* value, SharedAddress address, int bytes, bool may_be_unwritten) {
  std::memcpy(value, readable(address, bytes, may_be_unwritten).byte(address), bytes);
}

void SharedMemory::store(SharedAddress address, const void* value, int bytes,
                         const Thread& writer) {
  writable(address, bytes);
  write(address, value, bytes, &writer);
}

void SharedMemory::reserve_for_mbarrier(SharedAddress address) {
  constexpr int kBytes = sizeof(uint64_t);
  Cell& cell = writable(address, kBytes);
  cell.mbarrier |= byte_mask(address, kBytes);
  cell.written &= ~cell.mbarrier;
}

void SharedMemory::begin_write(SharedAddress address, int bytes) {
  writable(address, bytes).being_written |= byte_mask(address, bytes);
}

void SharedMemory::finish_write(SharedAddress address, const void* value,
                                const Thread* generic_writer, int bytes) {
  cell_at(address).being_written &= ~byte_mask(address, bytes);
  write(address, value, bytes, generic_writer);
}

void SharedMemory::leave_fence_to_readers(SharedAddress chunk, int64_t landed_at) {
  cell_at(chunk).writer = nullptr;
  cell_at(chunk).landed_at = landed_at;
}

void SharedMemory::begin_read(SharedAddress chunk, bool may_be_unwritten) {
  Cell& cell = readable(chunk, kChunkBytes, may_be_unwritten);
  if (cell.writer && cell.writer->proxy_fences == cell.writer_fences) {
    fail("missing fence_proxy_async: thread %d has run none since it wrote shared offset %u",
         cell.writer->index, chunk - start());
  }
  if (self().fenced_at < cell.landed_at) {
    fail("missing fence_proxy_async: the reader has run none since shared offset %u landed",
         chunk - start());
  }
  ++cell.readers;
}

const void* SharedMemory::finish_read(SharedAddress chunk) {
  Cell& cell = cell_at(chunk);
  --cell.readers;
  return &cell.data;
}

}  // namespace jaxgemm::emu
