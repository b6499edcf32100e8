// wgmma. Each warp computes its own 16 of the 64 rows, and waits only for those.
#include "jaxgemm/ptx/wgmma.cuh"

#include <array>
#include <cstring>

#include "machine.h"

namespace jaxgemm::emu {
namespace {

constexpr int kWarpRows = 16;
constexpr int kDepth = 16;
constexpr int kWidest = 256;
constexpr int kCachePadding =
    16;  // Keeps the rows of an array in different sets of the host's cache.
constexpr int kChunkValues = kChunkElements<uint16_t>;
constexpr int kCoreLines = 8;  // A stride of the descriptor steps over this many lines.

// Rows `first` to `first + count` of an operand, by 16 of K.
class Operand {
 public:
  Operand(uint64_t descriptor, bool mn_major, int first, int count)
      : mn_major_(mn_major), first_(first), count_(count) {
    constexpr uint64_t kKnownBits = 0xc000'3fff'3fff'3fff;
    constexpr uint32_t kSpans[] = {0, 128, 64, 32};
    const auto field = [&](int bit) { return (descriptor >> bit & 0x3fff) * kChunkBytes; };
    start_ = self().block->shared.window() + field(0);
    leading_ = field(16);
    stride_ = field(32);
    span_ = kSpans[descriptor >> 62];
    if (descriptor & ~kKnownBits)
      fail("descriptor %#llx sets a base offset or reserved bits", descriptor);
    if (span_ == 0) fail("descriptor %#llx has no swizzle, which is not modelled", descriptor);
  }

  // Calls visit(address, row, k) for each chunk, with `row` counted from `first`.
  template <class Visit>
  void for_each_chunk(Visit visit) const {
    for (int k = 0; k < kDepth; k += mn_major_ ? 1 : kChunkValues) {
      for (int row = 0; row < count_; row += mn_major_ ? kChunkValues : 1) {
        visit(address(first_ + row, k), row, k);
      }
    }
  }

  template <int kRows>
  void read(SharedMemory& shared, const float* values, float (&out)[kDepth][kRows]) const {
    for_each_chunk([&](SharedAddress chunk, int row, int k) {
      uint16_t bits[kChunkValues];
      std::memcpy(bits, shared.finish_read(chunk), sizeof(bits));
      float* const first = &out[0][0] + k * kRows + row;
      for (int i = 0; i < kChunkValues; ++i) first[i * (mn_major_ ? 1 : kRows)] = values[bits[i]];
    });
  }

 private:
  // Lines are as long as the swizzle's span. An MN-major operand that is wider goes on at the
  // leading offset; a K-major one never is, and ignores that.
  SharedAddress address(uint32_t row, uint32_t k) const {
    const uint32_t line = mn_major_ ? k : row;
    const uint32_t along = (mn_major_ ? row : k) * sizeof(uint16_t);
    const uint32_t within = along & (span_ - 1);
    const uint32_t panel = along >> __builtin_ctz(span_);
    return swizzled(start_ + line / kCoreLines * stride_ + line % kCoreLines * span_ +
                        panel * leading_ + within,
                    span_);
  }

  bool mn_major_;
  int first_, count_;
  uint32_t start_, leading_, stride_, span_;
};

using Four = float __attribute__((vector_size(4 * sizeof(float))));
using Accumulators = std::array<float*, kWarpSize>;

// Register i of lane l is row l / 4 + 8 * (i / 2 % 2), column 8 * (i / 4) + 2 * (l % 4) + i % 2.
void complete(const Wgmma& instruction, const Operand& a_operand, const Operand& b_operand,
              const Accumulators& d, SharedMemory& shared) {
  static float a[kDepth][kWarpRows], b[kDepth][kWidest + kCachePadding];
  a_operand.read(shared, values_of(instruction.format), a);
  b_operand.read(shared, values_of(instruction.format), b);
  for (int lane = 0; lane < kWarpSize; ++lane) {
    const int row = lane / 4;
    Four left[kDepth];
    for (int k = 0; k < kDepth; ++k)
      left[k] = Four{a[k][row], a[k][row], a[k][row + 8], a[k][row + 8]};
    for (int i = 0; i < instruction.n / 2; i += 4) {
      const int column = 2 * i + lane % 4 * 2;
      Four sums{};
      if (instruction.add) std::memcpy(&sums, d[lane] + i, sizeof(sums));
      Four product{};
      for (int k = 0; k < kDepth; ++k) {
        const float* const pair = &b[k][column];
        product += left[k] * Four{pair[0], pair[1], pair[0], pair[1]};
      }
      sums += product;
      std::memcpy(d[lane] + i, &sums, sizeof(sums));
    }
  }
}

struct Issue {
  const Wgmma& instruction;
  float* d;
};

void issue(Warp& warp, void* const* operands) {
  require_whole_warp(warp);
  if (!warp.wgmma_fenced) fail("missing wgmma_fence before the warp's first wgmma");
  const Wgmma instruction = static_cast<Issue*>(operands[0])->instruction;
  Accumulators d;
  for (int lane = 0; lane < kWarpSize; ++lane) {
    const Issue& mine = *static_cast<Issue*>(operands[lane]);
    if (mine.instruction != instruction) fail("divergent warp: its lanes' descriptors differ");
    d[lane] = mine.d;
  }
  const int first_row = warp.index % kWarpsPerGroup * kWarpRows;
  const Operand a(instruction.a, instruction.transpose_a, first_row, kWarpRows);
  const Operand b(instruction.b, instruction.transpose_b, 0, instruction.n);
  SharedMemory& shared = self().block->shared;
  for (const Operand& operand : {a, b}) {
    operand.for_each_chunk([&](SharedAddress chunk, int, int) { shared.begin_read(chunk, true); });
  }
  warp.wgmmas.issue(self().cluster->late.wgmmas,
                    [=, &shared] { complete(instruction, a, b, d, shared); });
}

}  // namespace

void wgmma(const Wgmma& instruction, float* d, Site site) {
  begin("wgmma", site);
  Issue mine{instruction, d};
  converge(issue, &mine);
}

void wgmma_wait(int pending, Site site) {
  begin("wgmma.wait_group", site);
  const WarpAction wait = [](Warp& warp, void* const* counts) {
    require_whole_warp(warp);
    warp.wgmmas.wait(*static_cast<int*>(counts[0]));
  };
  converge(wait, &pending);
}

}  // namespace jaxgemm::emu

namespace jaxgemm::ptx {

using namespace emu;

void wgmma_fence(Site site) {
  begin("wgmma.fence", site);
  converge([](Warp& warp, void* const*) { warp.wgmma_fenced = true; });
}

void wgmma_commit(Site site) {
  begin("wgmma.commit_group", site);
  converge([](Warp& warp, void* const*) { warp.wgmmas.commit(); });
}

}  // namespace jaxgemm::ptx
