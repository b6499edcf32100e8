// TMA: tiled loads, multicasts and stores, with swizzle and clipping.
#include "jaxgemm/ptx/tma.cuh"

#include <algorithm>
#include <cstring>

#include "emu/format.h"
#include "machine.h"

namespace jaxgemm::emu {
namespace {

constexpr int kRank = 5;
constexpr int kBoxAlignment = 128;

// What driver.py puts in a TensorMap. A blank one is all zeros.
struct Map {
  char* base;
  int64_t extents[kRank];
  int64_t byte_strides[kRank];  // The first is the size of an element.
  int box[kRank];
  int rank;
  int swizzle_bytes;
  bool rounds_to_tf32;
};
static_assert(sizeof(Map) <= sizeof(ptx::TensorMap));

// A chunk of a box. Only its first `bytes` lie inside the tensor.
struct BoxChunk {
  uint32_t offset;  // It counts from the start of the block's shared memory.
  int bytes;
  char* global;
  bool rounds_to_tf32;
};

// A box lies densely in shared memory, innermost axis first, and then its addresses are swizzled.
std::vector<BoxChunk> chunks_of(const ptx::TensorMap* opaque, const int (&at)[kRank],
                                SharedAddress address, Access access) {
  Map map;
  std::memcpy(&map, opaque, sizeof(map));
  const SharedAddress start = self().block->shared.start();
  if (!map.base) fail("the tensor map is blank: its tensor is not aligned to 16 bytes");
  if (map.rank != kRank) fail("a five-dimensional copy with a tensor map of rank %d", map.rank);
  if (address % kBoxAlignment != 0) {
    fail("misaligned shared access: a box at offset %d", static_cast<int>(address - start));
  }
  const int element_bytes = map.byte_strides[0];
  if (int64_t{at[0]} * element_bytes % kChunkBytes != 0) {
    fail("misaligned box: inner coordinate %d is not on a multiple of 16 bytes", at[0]);
  }
  if (access == Access::kWrite && std::ranges::min(at) < 0)
    fail("a store at a negative coordinate");

  const int chunk_elements = kChunkBytes / element_bytes;
  int elements = 1;
  for (const int extent : map.box) elements *= extent;
  std::vector<BoxChunk> chunks;
  for (int element = 0; element < elements; element += chunk_elements) {
    int64_t inside = chunk_elements, global_offset = 0;
    for (int axis = 0, rest = element; axis < kRank; rest /= map.box[axis++]) {
      const int64_t coordinate = int64_t{at[axis]} + rest % map.box[axis];
      if (coordinate < 0 || coordinate >= map.extents[axis]) inside = 0;
      if (inside == 0) break;
      if (axis == 0) inside = std::min(inside, map.extents[0] - coordinate);
      global_offset += coordinate * map.byte_strides[axis];
    }
    const BoxChunk chunk{swizzled(address + element * element_bytes, map.swizzle_bytes) - start,
                         static_cast<int>(inside) * element_bytes, map.base + global_offset,
                         map.rounds_to_tf32};
    if (chunk.bytes > 0) check_global(chunk.global, chunk.bytes, kChunkBytes, access);
    chunks.push_back(chunk);
  }
  return chunks;
}

void send_box(Block& block, const std::vector<BoxChunk>& chunks, SharedAddress barrier_address) {
  Mbarrier& barrier = mbarrier_in(block, barrier_address);
  SharedMemory& shared = block.shared;
  for (const BoxChunk& chunk : chunks) shared.begin_write(shared.start() + chunk.offset);
  Completion land = [&shared, &barrier, chunks] {
    for (const BoxChunk& chunk : chunks) {
      uint32_t words[kChunkElements<uint32_t>] = {};
      std::memcpy(words, chunk.global, chunk.bytes);
      if (chunk.rounds_to_tf32) {
        for (uint32_t& word : words) word = round_to_tf32(word, true);
      }
      shared.finish_write(shared.start() + chunk.offset, words, nullptr);
    }
    barrier.add_bytes(-kChunkBytes * static_cast<int>(chunks.size()));
  };
  self().cluster->send({&block, &barrier, std::move(land)});
}

void store_chunks(Thread& thread, const std::vector<BoxChunk>& chunks) {
  SharedMemory& shared = thread.block->shared;
  for (const BoxChunk& chunk : chunks) shared.begin_read(shared.start() + chunk.offset);
  thread.stores.issue(thread.cluster->late.stores, [&shared, chunks] {
    for (const BoxChunk& chunk : chunks) {
      std::memcpy(chunk.global, shared.finish_read(shared.start() + chunk.offset), chunk.bytes);
    }
  });
}

}  // namespace

void tma_store_wait_read(int pending, Site site) {
  begin("cp.async.bulk.wait_group.read", site).stores.wait(pending);
}

}  // namespace jaxgemm::emu

namespace jaxgemm::ptx {

using namespace emu;

void tma_load(SharedAddress destination, const TensorMap* map, const int (&at)[5],
              SharedAddress barrier, CachePolicy, Site site) {
  Block& block = *begin("TMA load", site).block;
  send_box(block, chunks_of(map, at, destination, Access::kRead), barrier);
}

void tma_multicast(SharedAddress destination, const TensorMap* map, const int (&at)[5],
                   SharedAddress barrier, uint16_t blocks, CachePolicy, Site site) {
  begin("TMA multicast", site);
  const std::vector<BoxChunk> chunks = chunks_of(map, at, destination, Access::kRead);
  for (int rank = 0; blocks >> rank != 0; ++rank) {
    if (blocks >> rank & 1) send_box(peer(rank), chunks, barrier);
  }
}

void tma_store(const TensorMap* map, const int (&at)[5], SharedAddress source, CachePolicy,
               Site site) {
  Thread& thread = begin("TMA store", site);
  store_chunks(thread, chunks_of(map, at, source, Access::kWrite));
}

void bulk_store(void* destination, SharedAddress source, int bytes, Site site) {
  Thread& thread = begin("cp.async.bulk", site);
  if (bytes <= 0 || bytes % kChunkBytes != 0) fail("a bulk copy of %d bytes", bytes);
  check_global(destination, bytes, kChunkBytes, Access::kWrite);
  std::vector<BoxChunk> chunks;
  for (int at = 0; at < bytes; at += kChunkBytes) {
    chunks.push_back({source + at - thread.block->shared.start(), kChunkBytes,
                      static_cast<char*>(destination) + at, false});
  }
  store_chunks(thread, chunks);
}

void tma_store_commit() { self().stores.commit(); }

}  // namespace jaxgemm::ptx
