// The state of the emulated GPU, and what an instruction's model may ask of the scheduler.
//
// One cluster runs at a time, with a fiber for each thread. A thread runs until it has to wait, so
// threads drift as far apart as the kernel's own synchronisation lets them.
#pragma once

#include <deque>
#include <functional>
#include <map>
#include <random>
#include <span>
#include <vector>

#include "emu/site.h"
#include "fiber.h"
#include "jaxgemm/types.cuh"
#include "shared_memory.h"

namespace jaxgemm::emu {

constexpr int kRegistersPerSm = 65536;
// The limits of a thread's registers.
constexpr int kFewestRegisters = 24;
constexpr int kMostRegisters = 256;
constexpr int kRegisterStep = 8;

// These three are mirrored in driver.py.

enum class Timing : int { kEarly, kLate, kMixed };

struct Buffer {
  const char* start;
  int64_t bytes;
  bool writable;
};

struct Launch {
  void (*kernel)(void* const* arguments);
  void* const* arguments;
  const Buffer* buffers;
  int buffer_count;
  int blocks, threads, cluster, shared_bytes;
  int blocks_per_sm;  // The kernel's launch bound, which decides its registers.
  Timing timing;
  uint32_t seed;
};

struct Warp;
struct Block;
struct Cluster;

using Completion = std::function<void()>;

// Asynchronous operations that are committed and awaited in groups. Each completes either at its
// issue, or not before a wait forces it to.
class Groups {
 public:
  void issue(bool late, Completion completion);
  void commit();
  void wait(int pending);
  // Removes all operations, and returns what completes them.
  Completion hand_over();
  // Whether no wait has covered some operation, however early that completed.
  bool outstanding() const;

 private:
  std::vector<Completion> open_;
  std::deque<std::vector<Completion>> committed_;
};

struct Thread {
  Cluster* cluster;
  Block* block;
  Warp* warp;
  Fiber* fiber;
  int index;
  bool started = false;
  bool exited = false;

  const char* instruction = "";  // The latest instruction, which was called at `site`.
  Site site;

  Groups copies;
  Groups stores;
  int proxy_fences = 0;
  int64_t fenced_at = 0;                   // The cluster's clock at the latest of those.
  std::vector<SharedAddress> copied = {};  // Where its cp.async have gone since its last arrival.
  int cluster_phase = -1;  // The phase of an arrival that cluster_wait has yet to match.

  int lane() const { return index % kWarpSize; }
};

using Waiters = std::vector<Thread*>;

// Runs once for a whole warp. `operands` holds what each lane brought, or null if it has exited.
using WarpAction = void (*)(Warp& warp, void* const* operands);

struct Warp {
  static constexpr uint32_t kAllLanes = ~0u;

  Thread* lanes;
  int index;
  uint32_t live = kAllLanes;
  uint32_t ready = kAllLanes;

  // The warp-wide instruction at which lanes are gathering.
  uint32_t gathered = 0;
  WarpAction action = nullptr;
  void* operands[kWarpSize] = {};

  Groups wgmmas;
  bool wgmma_fenced = false;
  int registers;
};

struct NamedBarrier {
  static constexpr int kWholeBlock = -1;

  int threads = 0;
  uint32_t arrived = 0;  // Each warp that has arrived has a bit.
  int phase = 0;
  Waiters waiters;
};

struct Mbarrier {
  int arrivals;
  int pending;
  const Thread* unpublished_by;  // The initialiser, until it runs mbarrier_fence_init.
  int bytes = 0;                 // Bytes expected less landed. A multicast may land first.
  int phase = 0;
  Waiters waiters = {};

  void arrive();
  void add_bytes(int count);

 private:
  void end_phase_if_complete();
};

struct Block {
  static constexpr int kNamedBarriers = 16;

  int index;
  SharedMemory shared;
  std::vector<Thread> threads = {};
  std::vector<Warp> warps = {};
  int live_warps = 0;

  NamedBarrier barriers[kNamedBarriers] = {};
  std::map<SharedAddress, Mbarrier> mbarriers = {};
  int free_registers = 0;  // The registers in the pool, for each lane.
  Waiters register_waiters = {};

  bool exited() const { return live_warps == 0; }
};

// A TMA load on its way to one block, or the cp.async that an mbarrier waits for.
struct Load {
  const Block* destination;
  const Mbarrier* barrier;
  Completion land;
};

struct Cluster {
  std::deque<Block> blocks;
  std::mt19937 random;
  struct {
    bool copies, loads, stores, wgmmas;
  } late;
  std::vector<Load> loads;
  int64_t clock = 0;  // It orders the landings of cp.async and the fences of their readers.

  int live_threads = 0;
  int arrived = 0;  // The arrivals at the cluster's barrier.
  int phase = 0;
  Waiters waiters;

  void send(Load load) { late.loads ? loads.push_back(std::move(load)) : load.land(); }
};

// scheduler.cc

const Launch& launch();
Thread& self();

// Every instruction that can fail or wait starts with this.
Thread& begin(const char* instruction, Site site);

// Ends the launch with this message, to which it adds the thread and its instruction.
[[noreturn]] __attribute__((format(printf, 1, 2))) void fail(const char* format, ...);

void sleep_on(Waiters& waiters);
void wake(Waiters& waiters);
// Lets other warps act on a signal before the thread that gave it goes on.
void yield();
// Waits for the warp's live lanes to bring the same action, which then runs once.
void converge(WarpAction action, void* operand = nullptr);
// Fails unless all 32 lanes are live, as the matrix instructions demand.
void require_whole_warp(const Warp& warp);

// thread.cc

// Barriers stop counting on a thread that has exited.
void leave_barriers(Thread& thread);

// memory.cc

enum class Access { kRead, kWrite };
void check_global(const void* address, int bytes, int alignment, Access access);

// mbarrier.cc

// The block of this rank, which must still be running.
Block& peer(int rank);
// The barrier of `block` that lies where `address` does in the caller's own block.
Mbarrier& mbarrier_in(Block& block, SharedAddress address);

}  // namespace jaxgemm::emu
