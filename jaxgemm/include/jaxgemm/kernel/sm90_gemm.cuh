// The GEMM for Hopper: persistent blocks of three warpgroups, one that loads and two that multiply.
//
// The two consumers either cooperate on every tile, or play pingpong: each takes every other tile,
// and stores it while the other has the tensor cores.
//
//   the scheduler   BandScheduler or a ragged one; all three warpgroups follow it on their own
//   the dealer      StaticDealer or DynamicDealer, which picks this cluster's tiles from it
//   the producer    TmaProducer or GatherProducer, which fills a Ring of stages
//   a consumer      WgmmaConsumer or another kind of Consumer, which empties that
//   the epilogue    Epilogue, in which each result has a TmaStore, a RunStore, a ClippedStore or a
//                   Reduction, or a QuantizingEpilogue
//
// A symmetric product has a TriangleScheduler, and a Mirrored pair of epilogues or OnLowerCells.
// With kSegments, a SegmentScheduler cuts tiles along K, and a ClusterSum comes before the
// epilogue.
#pragma once

#include "jaxgemm/block/epilogue/epilogue.cuh"
#include "jaxgemm/block/epilogue/mirrored.cuh"
#include "jaxgemm/block/epilogue/run_store.cuh"
#include "jaxgemm/block/epilogue/tma_store.cuh"
#include "jaxgemm/block/sm90/cluster_sum.cuh"
#include "jaxgemm/block/sm90/gather_producer.cuh"
#include "jaxgemm/block/sm90/mma_consumer.cuh"
#include "jaxgemm/block/sm90/promoting_consumer.cuh"
#include "jaxgemm/block/sm90/register_consumer.cuh"
#include "jaxgemm/block/sm90/tma_producer.cuh"
#include "jaxgemm/block/sm90/turns.cuh"
#include "jaxgemm/block/sm90/wgmma_consumer.cuh"
#include "jaxgemm/kernel/dealer.cuh"
#include "jaxgemm/kernel/lookahead.cuh"
#include "jaxgemm/kernel/ragged_scheduler.cuh"
#include "jaxgemm/kernel/scheduler.cuh"
#include "jaxgemm/kernel/segment_scheduler.cuh"
#include "jaxgemm/kernel/triangle_scheduler.cuh"

namespace jaxgemm {

template <class Scheduler, class Dealer, class Producer, class Consumer, class Epilogue,
          int kConsumerRegisters, int kSegments>
class Sm90Gemm {
  using Cluster = typename Producer::Cluster;
  using Memory = typename Producer::Memory;
  using Sum = ClusterSum<Consumer, kSegments>;
  static_assert(Sum::kInboxBytes <= Memory::kBytes);
  static_assert(kSegments == 1 || !Dealer::kIsDynamic, "a segment must be a block's last work");

  static constexpr bool kPingpong = Consumer::kWarpgroups == 1;

  // A block that has an SM to itself starts with 168 registers a thread. The producer then gives
  // up what the consumers need beyond that.
  static constexpr int kLaunchRegisters = 168;
  static constexpr int kProducerRegisters =
      kLaunchRegisters - kConsumers * (kConsumerRegisters - kLaunchRegisters);

  // Shared memory holds the stages, the epilogue's buffers, the barriers and any queue.
  static constexpr int kEpilogueOffset = Memory::kBytes;
  static constexpr int kRingOffset =
      kEpilogueOffset + kConsumers * kWarpgroupWarps * Epilogue::kBytesPerWarp;
  static constexpr int kSumOffset = kRingOffset + Memory::kCount * Ring::kBytesPerStage;
  static constexpr int kQueueOffset = kSumOffset + Sum::kSharedBytes;

  // The first of the named barriers for the epilogue, of which each consumer has one. Those of the
  // teams that quantize follow.
  static constexpr int kEpilogueBarriers = Turns::kFirstBarrier + kConsumers;

 public:
  static constexpr int kThreads = (1 + kConsumers) * kWarpgroupSize;
  static constexpr int kSharedBytes = kQueueOffset + Dealer::kSharedBytes;

  static JAXGEMM_DEVICE void run(const Scheduler& scheduler, const Dealer& dealer,
                                 const Producer& producer, const Epilogue& epilogue) {
    const int warp = ptx::broadcast(ptx::thread_index() / kWarpSize);
    const Ring ring{ptx::shared_memory() + kRingOffset, producer.stage_count()};
    set_up(producer, ring, warp);

    if (warp < kWarpgroupWarps) {
      if constexpr (kConsumerRegisters > kLaunchRegisters) {
        ptx::shrink_registers<kProducerRegisters>();
      }
      produce(scheduler, dealer, producer, ring, warp);
    } else {
      if constexpr (kConsumerRegisters > kLaunchRegisters) {
        ptx::grow_registers<kConsumerRegisters>();
      }
      const int own_warp = warp - kWarpgroupWarps;
      consume(scheduler, dealer, Consumer(producer.operands, own_warp), epilogue, ring, own_warp);
    }
  }

 private:
  static JAXGEMM_DEVICE SharedAddress queue() { return ptx::shared_memory() + kQueueOffset; }

  // A warp initialises barriers one after the other, so each warp takes those of one stage.
  static JAXGEMM_DEVICE void set_up(const Producer& producer, Ring ring, int warp) {
    static_assert(Memory::kCount <= kThreads / kWarpSize);
    if (ptx::thread_index() == 0) producer.prefetch_maps();
    ring.stage = warp;
    if (warp < Memory::kCount && ptx::elect_one()) {
      ptx::mbarrier_init(ring.full(), producer.arrivals_per_stage());
      ptx::mbarrier_init(ring.empty(), Consumer::kArrivalsPerStage);
      ptx::mbarrier_fence_init();
    }
    if (ptx::thread_index() == kThreads - 1) Sum::set_up(ptx::shared_memory() + kSumOffset);
    Dealer::set_up(queue());
    ptx::sync_block();
    if constexpr (Cluster::kSize > 1) {
      ptx::cluster_arrive();
      ptx::cluster_wait();
    }
  }

  static JAXGEMM_DEVICE void produce(const Scheduler& scheduler, const Dealer& dealer,
                                     const Producer& producer, Ring ring, int warp) {
    const Memory stages{ptx::shared_memory()};
    const int end = scheduler.end();
    if (!producer.operands.is_aligned()) {
      const bool is_leader = ptx::thread_index() == 0;
      for (auto tile = dealer.start(queue(), is_leader); tile.index < end; tile.advance()) {
        const Work work = scheduler.work(tile.index);
        producer.load_unaligned(work, stages, ring);
        if (work.is_segment) return;
      }
      outlive_partners(ring);
    } else if constexpr (Producer::kGathers) {
      ring.count = Memory::kCount;
      Lookahead tiles(scheduler, end, dealer.start(queue(), ptx::thread_index() == 0));
      producer.gather(warp, tiles, stages, ring);
      outlive_partners(ring);
    } else if (warp < Producer::kTiles && ptx::elect_one()) {
      ring.count = Memory::kCount;  // Tells the compiler what the count is already.
      for (auto tile = dealer.start(queue(), warp == 0); tile.index < end; tile.advance()) {
        const Work work = scheduler.work(tile.index);
        producer.load_aligned(warp, work, stages, ring);
        if (work.is_segment) return;
      }
      outlive_partners(ring);
    }
  }

  // The other blocks' consumers arrive at this block's barriers, so it must not exit before them.
  // After a segment, the ClusterSum sees to that.
  static JAXGEMM_DEVICE void outlive_partners(Ring ring) {
    if constexpr (Cluster::kSize > 1) {
#pragma unroll 1
      for (int i = 0; i < ring.count; ++i, ring.advance()) ring.wait_empty();
    }
  }

  static JAXGEMM_DEVICE void consume(const Scheduler& scheduler, const Dealer& dealer,
                                     const Consumer& consumer, const Epilogue& epilogue, Ring ring,
                                     int warp) {
    const int warpgroup = warp / kWarpgroupWarps;
    const Memory stages{ptx::shared_memory()};
    const int end = scheduler.end();
    auto writers =
        epilogue.start(ptx::shared_memory() + kEpilogueOffset, warp, kEpilogueBarriers + warpgroup);
    const Sum sum{stages.start, ptx::shared_memory() + kSumOffset, kPingpong ? 0 : warpgroup};

    int turn = 0;
    for (auto tile = dealer.follow(queue()); tile.index < end; tile.advance(), turn ^= 1) {
      const Work work = scheduler.work(tile.index);
      if (kPingpong && turn != warpgroup) {
        ring.skip(work.k_end - work.k_begin);
        continue;
      }
      if (consumer.skip(work, ring)) continue;
      const bool stores = !work.is_segment || sum.is_owner();
      if (stores) epilogue.template prepare<typename Consumer::Acc>(work, consumer.origin, writers);
      // Taking turns also keeps a consumer from waiting on a lap of the ring that is yet to start.
      const bool follows = kPingpong && !tile.is_first();
      // The broadcast keeps the stage in a uniform register, or ptxas would copy it for each wgmma.
      if constexpr (kPingpong && Dealer::kIsDynamic) ring.stage = ptx::broadcast(ring.stage);
      typename Consumer::Acc acc;
      // The first MMA ignores the accumulators, but ptxas keeps the last tile's for it. Clearing
      // them lets an epilogue reuse the registers that it has read, for the results that wait.
      if constexpr (Epilogue::kHoldsValues) acc = {};
      if (follows) Turns{warpgroup}.wait();
      consumer.run(acc, work, stages, ring, [&] {
        if (kPingpong && tile.peek() < end) Turns{warpgroup}.pass();
      });
      if (work.is_segment) sum.run(acc);
      if (stores) epilogue.run(acc, work, consumer.origin, writers);
      if (work.is_segment) break;
    }
    epilogue.finish();
  }
};

}  // namespace jaxgemm
