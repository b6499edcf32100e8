// mbarriers, in this block and in its peers.
#include "jaxgemm/ptx/mbarrier.cuh"

#include <cstring>

#include "machine.h"

namespace jaxgemm::emu {
namespace {

constexpr int kLargestCount = (1 << 20) - 1;  // This limits arrivals and bytes alike.

}  // namespace

void Mbarrier::arrive() {
  if (pending == 0) fail("more than the mbarrier's %d arrivals in one phase", arrivals);
  --pending;
  end_phase_if_complete();
}

void Mbarrier::add_bytes(int count) {
  bytes += count;
  end_phase_if_complete();
}

void Mbarrier::end_phase_if_complete() {
  if (pending != 0 || bytes != 0) return;
  pending = arrivals;
  ++phase;
  wake(waiters);
}

Block& peer(int rank) {
  std::deque<Block>& blocks = self().cluster->blocks;
  if (rank < 0 || rank >= std::ssize(blocks)) fail("the cluster has no block of rank %d", rank);
  if (blocks[rank].exited()) fail("signal to block %d, which has exited", blocks[rank].index);
  return blocks[rank];
}

Mbarrier& mbarrier_in(Block& block, SharedAddress address) {
  const int offset = address - self().block->shared.start();
  const auto found = block.mbarriers.find(block.shared.start() + offset);
  if (found == block.mbarriers.end()) {
    fail("uninitialised mbarrier at shared offset %d of block %d", offset, block.index);
  }
  if (&block != self().block && found->second.unpublished_by) {
    fail("missing mbarrier_fence_init for shared offset %d of block %d", offset, block.index);
  }
  return found->second;
}

}  // namespace jaxgemm::emu

namespace jaxgemm::ptx {

using namespace emu;

void mbarrier_init(SharedAddress barrier, int arrivals, Site site) {
  Thread& thread = begin("mbarrier.init", site);
  if (arrivals < 1 || arrivals > kLargestCount) fail("an mbarrier cannot count %d", arrivals);
  thread.block->shared.reserve_for_mbarrier(barrier);
  thread.block->mbarriers[barrier] = {arrivals, arrivals, &thread};
}

void mbarrier_fence_init() {
  for (auto& [address, barrier] : self().block->mbarriers) {
    if (barrier.unpublished_by == &self()) barrier.unpublished_by = nullptr;
  }
}

void mbarrier_arrive(SharedAddress barrier, Site site) {
  mbarrier_in(*begin("mbarrier.arrive", site).block, barrier).arrive();
  yield();
}

void mbarrier_arrive_at(SharedAddress barrier, int rank, Site site) {
  begin("mbarrier.arrive", site);
  mbarrier_in(peer(rank), barrier).arrive();
  yield();
}

// The word travels as a TMA load does.
void store_and_arrive_at(SharedAddress address, uint32_t word, SharedAddress barrier_address,
                         int rank, Site site) {
  Thread& thread = begin("st.async", site);
  Block& block = peer(rank);
  Mbarrier& barrier = mbarrier_in(block, barrier_address);
  const SharedAddress place = block.shared.start() + (address - thread.block->shared.start());
  constexpr int kBytes = sizeof(word);
  barrier.bytes += kBytes;
  barrier.arrive();
  block.shared.begin_write(place, kBytes);
  thread.cluster->send({&block, &barrier, [&block, &barrier, place, word] {
                          block.shared.finish_write(place, &word, nullptr, kBytes);
                          barrier.add_bytes(-kBytes);
                        }});
  yield();
}

SharedAddress in_block(SharedAddress address, int rank) {
  return address - self().block->shared.window() + (rank << kRankShift);
}

void send_chunk(SharedAddress address, const void* values, SharedAddress barrier_address,
                Site site) {
  Thread& thread = begin("st.async", site);
  Block& block = peer(address >> kRankShift);
  if (barrier_address >> kRankShift != address >> kRankShift) fail("its mbarrier is elsewhere");
  Mbarrier& barrier =
      mbarrier_in(block, barrier_address - block.shared.window() + thread.block->shared.window());
  Chunk chunk;
  std::memcpy(&chunk, values, sizeof(chunk));
  block.shared.begin_write(address);
  thread.cluster->send({&block, &barrier, [&block, &barrier, address, chunk] {
                          block.shared.finish_write(address, &chunk, nullptr);
                          barrier.add_bytes(-kChunkBytes);
                        }});
}

void mbarrier_arrive_expecting(SharedAddress address, int bytes, Site site) {
  Mbarrier& barrier = mbarrier_in(*begin("mbarrier.arrive.expect_tx", site).block, address);
  if (bytes < 0 || bytes > kLargestCount) fail("an mbarrier cannot expect %d bytes", bytes);
  barrier.bytes += bytes;
  barrier.arrive();
  yield();
}

// Only the parity is compared, so a thread that sleeps through two phases misses both.
void mbarrier_wait(SharedAddress address, int parity, Site site) {
  Mbarrier& barrier = mbarrier_in(*begin("mbarrier.try_wait", site).block, address);
  if (parity != 0 && parity != 1) fail("a parity of %d", parity);
  while (barrier.phase % 2 == parity) sleep_on(barrier.waiters);
}

}  // namespace jaxgemm::ptx
