// Whether two float32 operands may be multiplied in parts (kernel/split.cuh).
//
// Products of parts can overflow with opposite signs, or underflow, where the whole product does
// not; and infinity has no parts at all. So splitting notes how far each operand's exponents go.
// The kernels that follow all start, and ask here whether to run.
#pragma once

#include "jaxgemm/math/number.cuh"
#include "jaxgemm/ptx/memory.cuh"
#include "jaxgemm/ptx/thread.cuh"

namespace jaxgemm {

// Exponents up to this, either way, are not noted, which spares ordinary data all atomics.
constexpr int kOrdinaryExponent = 30;

// How far an operand's exponents go beyond that, upwards and downwards. Both start as 0.
struct Extremes {
  uint32_t above;
  uint32_t below;
};

// The greatest and least magnitudes that one thread has met.
class ExtremesSeen {
 public:
  JAXGEMM_DEVICE void see(uint32_t bits) {
    const uint32_t magnitude = bits << 1;
    greatest_ = greatest_ > magnitude ? greatest_ : magnitude;
    least_ = least_ < magnitude - 1 ? least_ : magnitude - 1;  // Zero wraps round, and is ignored.
  }

  // The whole warp calls this.
  JAXGEMM_DEVICE void report(Extremes* extremes) const {
    note(&extremes->above, exponent(greatest_) - kOrdinaryExponent);
    note(&extremes->below, -exponent(least_) - kOrdinaryExponent);
  }

 private:
  static JAXGEMM_DEVICE int exponent(uint32_t magnitude) {
    return static_cast<int>(magnitude >> (math::kFractionBits + 1)) - math::kExponentBias;
  }

  static JAXGEMM_DEVICE void note(uint32_t* address, int excess) {
    const uint32_t most = ptx::warp_max(max_of(excess, 0));
    if (most > 0 && ptx::thread_index() % kWarpSize == 0) ptx::atomic_max(address, most);
  }

  uint32_t greatest_ = 0;
  uint32_t least_ = ~0u;
};

// `extremes` are A's and B's. Without kKeepsTiny, products near underflow may lose their last bits.
template <bool kKeepsTiny>
JAXGEMM_DEVICE bool may_split(const Extremes* extremes) {
  constexpr int kLongestSum = 30;  // As a power of two.
  constexpr int kRoomAbove = math::kExponentBias - 2 - kLongestSum - 2 * kOrdinaryExponent;
  constexpr int kRoomBelow = math::kExponentBias - 1 - math::kFractionBits - 2 * kOrdinaryExponent;
  Chunk both;
  ptx::load_global(both, extremes);
  const auto [a_above, a_below, b_above, b_below] = both.word;
  return a_above + b_above <= kRoomAbove && (!kKeepsTiny || a_below + b_below <= kRoomBelow);
}

}  // namespace jaxgemm
