// An operand's tile for the CUDA cores. Whatever its orientation in global memory, shared memory
// holds the rows side by side for each k, so that one load gives a thread four rows of a step.
#pragma once

#include "jaxgemm/ptx/thread.cuh"
#include "jaxgemm/tile/operands.cuh"

namespace jaxgemm {

constexpr int kQuad = kChunkElements<float>;

// Gives the offset back through a shuffle, so that the assembler must keep it in a register. It
// would otherwise compute it anew for each block of K, at the cost of multiply-adds.
JAXGEMM_DEVICE uint32_t pinned(uint32_t offset) {
  return ptx::shuffle(offset, ptx::thread_index() % kWarpSize);
}

// A row-major operand is transposed on its way in. The lanes of a warp then write a few rows to
// every fourth k, and those would all start in the same bank. So every four k are skewed by kSkew
// more rows. Unlike a swizzle by XOR, this leaves every step at a constant offset.
template <int kRows_, int kK_, bool kColumnMajor_>
struct SimtTile {
  using T = float;
  using Scales = NoScales;
  using Gather = NoGather;
  static constexpr int kRows = kRows_;
  static constexpr int kK = kK_;
  static constexpr bool kColumnMajor = kColumnMajor_;
  static constexpr int kMatrices = 1;
  static constexpr int kSkew = kWarpSize / (kK / kQuad);
  static_assert(kK % (2 * kQuad) == 0 && kSkew % kQuad == 0, "stored rows must start on chunks");

  struct Shared {
    using Element = float;
    static constexpr int kBytes = kRows * kK * sizeof(float) + kBankRowBytes;
  };

  static JAXGEMM_CONSTEXPR uint32_t offset(uint32_t row, uint32_t k) {
    return (k * kRows + (kColumnMajor ? 0 : k / kQuad * kSkew) + row) * sizeof(float);
  }

  static JAXGEMM_CONSTEXPR int stored_slab(int slab) { return slab; }

  static JAXGEMM_DEVICE Position locate(const Work& work, int row, int block, int slab) {
    return work.in_operand<kColumnMajor>(row, block * kK, slab);
  }
};

}  // namespace jaxgemm
