// ldmatrix, stmatrix and mma.sync, which spread 8x8 matrices over a warp's registers.
#include "jaxgemm/ptx/matrix.cuh"

#include <cstring>

#include "jaxgemm/ptx/mma.cuh"
#include "machine.h"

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
  float* d;
  const uint32_t* a;
  uint32_t b[2];
};

// m16n8k16. A's registers are its 8x8 quarters, down and then along K. B's are its halves along K,
// held as N x K. D is two 8x8 matrices, one below the other.
template <Format kOperands>
void multiply_fragments(Warp& warp, void* const* operands) {
  constexpr int kM = 16, kN = 8, kK = 16;
  require_whole_warp(warp);
  const float* const values = values_of(kOperands);
  const auto half_of = [&](uint32_t pair, int half) { return values[pair >> 16 * half & 0xffff]; };

  float a[kM][kK], b[kK][kN];
  for (int lane = 0; lane < kWarpSize; ++lane) {
    const Fragments& held = *static_cast<Fragments*>(operands[lane]);
    for (int half = 0; half < 2; ++half) {
      const int row = row_of(lane), k = column_of(lane) + half;
      for (int i = 0; i < 4; ++i)
        a[row + i % 2 * kSide][k + i / 2 * kSide] = half_of(held.a[i], half);
      for (int i = 0; i < 2; ++i) b[k + i * kSide][row] = half_of(held.b[i], half);
    }
  }
  float product[kM][kN] = {};
  for (int m = 0; m < kM; ++m) {
    for (int k = 0; k < kK; ++k) {
      for (int n = 0; n < kN; ++n) product[m][n] += a[m][k] * b[k][n];
    }
  }
  for (int lane = 0; lane < kWarpSize; ++lane) {
    float* const d = static_cast<Fragments*>(operands[lane])->d;
    for (int i = 0; i < 4; ++i)
      d[i] += product[row_of(lane) + i / 2 * kSide][column_of(lane) + i % 2];
  }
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

void mma(Format format, float* d, const uint32_t* a, uint32_t b0, uint32_t b1, Site site) {
  begin("mma.sync", site);
  Fragments mine{d, a, {b0, b1}};
  converge(format == Format::kBf16 ? multiply_fragments<Format::kBf16>
                                   : multiply_fragments<Format::kF16>,
           &mine);
}

}  // namespace jaxgemm::emu
