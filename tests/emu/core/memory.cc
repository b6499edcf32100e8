// Ordinary loads and stores, and cp.async.
#include "jaxgemm/ptx/memory.cuh"

#include <algorithm>
#include <cstring>
#include <utility>

#include "jaxgemm/ptx/cp_async.cuh"
#include "machine.h"

namespace jaxgemm::emu {

// A read may start at the chunk that holds a buffer's first byte: a buffer that starts within a
// chunk is a slice of a larger allocation. Nothing is known to follow a buffer's last byte.
void check_global(const void* address, int bytes, int alignment, Access access) {
  const std::span buffers(launch().buffers, launch().buffer_count);
  const auto number = [](const void* pointer) { return reinterpret_cast<int64_t>(pointer); };
  const auto nearest = std::ranges::min_element(buffers, {}, [&](const Buffer& buffer) {
    const int64_t offset = number(address) - number(buffer.start);
    return std::max(-offset, offset - buffer.bytes);
  });
  if (nearest == buffers.end()) fail("out-of-bounds global access: the launch has no buffers");

  const int index = nearest - buffers.begin();
  const int64_t offset = number(address) - number(nearest->start);
  const int64_t lowest = access == Access::kRead ? -(number(nearest->start) % kChunkBytes) : 0;
  const char* const verb = access == Access::kRead ? "read" : "write";
  if (bytes > 0 && (offset < lowest || offset + bytes > nearest->bytes)) {
    fail("out-of-bounds global %s: %d bytes at offset %lld of buffer %d, which has %lld", verb,
         bytes, offset, index, nearest->bytes);
  }
  if (number(address) & (alignment - 1)) {
    fail("misaligned global %s: offset %lld of buffer %d is not on a multiple of %d bytes", verb,
         offset, index, alignment);
  }
  if (access == Access::kWrite && !nearest->writable) fail("write to operand buffer %d", index);
}

void load_global(void* value, const void* address, int bytes, Site site) {
  begin("ld.global", site);
  check_global(address, bytes, bytes, Access::kRead);
  std::memcpy(value, address, bytes);
}

void store_global(void* address, const void* value, int bytes, Site site) {
  begin("st.global", site);
  check_global(address, bytes, bytes, Access::kWrite);
  std::memcpy(address, value, bytes);
}

void load_shared(void* value, SharedAddress address, int bytes, Site site, bool may_be_unwritten) {
  begin("ld.shared", site).block->shared.load(value, address, bytes, may_be_unwritten);
}

void store_shared(SharedAddress address, const void* value, int bytes, Site site) {
  begin("st.shared", site).block->shared.store(address, value, bytes, self());
}

void cp_async(int size, SharedAddress destination, const void* source, int bytes, Site site) {
  Thread& thread = begin("cp.async", site);
  if (bytes < 0 || bytes > size) fail("a source size of %d bytes", bytes);
  check_global(source, bytes, size, Access::kRead);
  thread.block->shared.begin_write(destination, size);
  thread.copied.push_back(destination);
  thread.copies.issue(thread.cluster->late.copies, [&thread, size, destination, source, bytes] {
    Chunk chunk{};
    if (bytes > 0) std::memcpy(&chunk, source, bytes);
    thread.block->shared.finish_write(destination, &chunk, &thread, size);
  });
}

void cp_async_wait(int pending, Site site) {
  begin("cp.async.wait_group", site).copies.wait(pending);
}

}  // namespace jaxgemm::emu

namespace jaxgemm::ptx {

using namespace emu;

SharedAddress shared_memory() { return self().block->shared.start(); }

void fence_proxy_async() {
  ++self().proxy_fences;
  self().fenced_at = self().cluster->clock;
}

// The thread cannot fence copies that it never awaits, so that falls to those who read them.
void cp_async_arrive(SharedAddress address, Site site) {
  Thread& thread = begin("cp.async.mbarrier.arrive", site);
  Mbarrier& barrier = mbarrier_in(*thread.block, address);
  const auto land = [&thread, &barrier, complete = thread.copies.hand_over(),
                     chunks = std::exchange(thread.copied, {})] {
    complete();
    const int64_t now = ++thread.cluster->clock;
    for (const SharedAddress chunk : chunks)
      thread.block->shared.leave_fence_to_readers(chunk, now);
    barrier.arrive();
  };
  thread.cluster->send({thread.block, &barrier, land});
}

void cp_async_commit() { self().copies.commit(); }

}  // namespace jaxgemm::ptx
