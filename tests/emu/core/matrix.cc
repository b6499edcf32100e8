// ldmatrix, stmatrix and mma.sync, which spread 8x8 matrices over a warp's registers.
#include "jaxgemm/ptx/matrix.cuh"

#include <cstring>

#include "jaxgemm/ptx/mma.cuh"
#include "machine.h"
#include "tensor_core.h"

namespace jaxgemm::emu {
namespace {

constexpr int kSide = 8;
constexpr int kMatrices = 4;

// A lane's register holds two neighbours of an 8x8 matrix, the first of them here.
constexpr int row_of(int lane) { return lane / 4; }
constexpr int column_of(int lane) { return lane % 4 * 2; }

struct Transfer {
  SharedAddress row;
  uint16_t halves[kMatrices][2];
};

// Lane l addresses row l % 8 of matrix l / 8.
template <bool kStore, bool kTranspose>
void transfer(Warp& warp, void* const* operands) {
  require_whole_warp(warp);
  const auto of = [&](int lane) -> Transfer& { return *static_cast<Transfer*>(operands[lane]); };
  SharedMemory& shared = warp.lanes->block->shared;
  uint16_t rows[kWarpSize][kSide];
  for (int lane = 0; lane < kWarpSize && !kStore; ++lane) {
    shared.load(rows[lane], of(lane).row, kChunkBytes);
  }
  for (int lane = 0; lane < kWarpSize; ++lane) {
    for (int matrix = 0; matrix < kMatrices; ++matrix) {
      for (int half = 0; half < 2; ++half) {
        const int row = row_of(lane), column = column_of(lane) + half;
        uint16_t& stored =
            kTranspose ? rows[matrix * kSide + column][row] : rows[matrix * kSide + row][column];
        uint16_t& held = of(lane).halves[matrix][half];
        (kStore ? stored : held) = kStore ? held : stored;
      }
    }
  }
  for (int lane = 0; lane < kWarpSize && kStore; ++lane) {
    shared.store(of(lane).row, rows[lane], kChunkBytes, warp.lanes[lane]);
  }
}

struct Fragments {
  Format a_format, b_format;
  void* d;
  const uint32_t* a;
  uint32_t b[2];
};

void multiply_fragments(Warp& warp, void* const* operands) {
  require_whole_warp(warp);
  static Panel a, b;
  Accumulators d;
  for (int lane = 0; lane < kWarpSize; ++lane) {
    const Fragments& held = *static_cast<Fragments*>(operands[lane]);
    a.fill(held.a_format, kWarpRows, lane, held.a);
    b.fill(held.b_format, kSide, lane, held.b);
    d[lane] = held.d;
  }
  multiply(static_cast<Fragments*>(operands[0])->a_format, a, b, kSide, d, true);
}

}  // namespace

void ldmatrix(uint32_t* r, SharedAddress row, bool transpose, Site site) {
  begin("ldmatrix", site);
  Transfer mine{row, {}};
  converge(transpose ? transfer<false, true> : transfer<false, false>, &mine);
  std::memcpy(r, mine.halves, sizeof(mine.halves));
}

void stmatrix(SharedAddress row, const uint32_t* r, bool transpose, Site site) {
  begin("stmatrix", site);
  Transfer mine{row, {}};
  std::memcpy(mine.halves, r, sizeof(mine.halves));
  converge(transpose ? transfer<true, true> : transfer<true, false>, &mine);
}

void mma(Format a_format, Format b_format, void* d, const uint32_t* a, uint32_t b0, uint32_t b1,
         Site site) {
  begin("mma.sync", site);
  Fragments mine{a_format, b_format, d, a, {b0, b1}};
  converge(multiply_fragments, &mine);
}

}  // namespace jaxgemm::emu
