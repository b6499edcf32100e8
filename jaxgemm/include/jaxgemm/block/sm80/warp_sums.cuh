// The policies by which a warp adds one mma.sync to its accumulators d[0..3].
#pragma once

#include "jaxgemm/math/number.cuh"
#include "jaxgemm/ptx/mma.cuh"
#include "jaxgemm/tile/fragment/fragment.cuh"

namespace jaxgemm {

// The tensor cores add to the accumulators themselves.
struct PlainSums {
  template <class T>
  using Sum = MmaSum<T>;

  template <class A, class B, class Scaler>
  static JAXGEMM_DEVICE void add(Sum<A>* d, const Fragment& a, const uint32_t* b, Scaler) {
    ptx::mma<A, B>(d, a.word, b[0], b[1]);
  }
  template <class T>
  static JAXGEMM_DEVICE void finish(T*) {}
};

// Each MMA starts from zero, and the CUDA cores add it. They round where the tensor cores truncate,
// and can apply scales on the way.
struct PromotedSums : PlainSums {
  template <class T>
  using Sum = float;

  template <class A, class B, class Scaler>
  static JAXGEMM_DEVICE void add(float* d, const Fragment& a, const uint32_t* b, Scaler scaled) {
    MmaSum<A> partial[4] = {};
    ptx::mma<A, B>(partial, a.word, b[0], b[1]);
#pragma unroll
    for (int i = 0; i < 4; ++i) d[i] += scaled(i, static_cast<float>(partial[i]));
  }
};

// The tensor cores add up a whole block of int8 products, which is exact and has one scale. Only
// then do the CUDA cores take the sum. After each MMA, they would take longer than the MMAs do.
//
// An A100 converts integers at a quarter of the rate at which it adds. So a sum starts from the
// bits of a float whose last place is 1, and stays too small to change that float's exponent.
struct IntegerBlockSums : PromotedSums {
  static constexpr int kLongestK = 128;
  static constexpr float kBias = 0x1.8p23f;
  static_assert(kLongestK * 128 * 128 < 1 << 22);

  static JAXGEMM_DEVICE void start(int* sums) {
#pragma unroll
    for (int i = 0; i < 4; ++i) sums[i] = ptx::float_to_bits(kBias);
  }
  template <class Scaler>
  static JAXGEMM_DEVICE void promote(float* d, const int* sums, Scaler scaled) {
#pragma unroll
    for (int i = 0; i < 4; ++i) d[i] += scaled(i, ptx::bits_to_float(sums[i]) - kBias);
  }
};

// Sums in float16, which GeForce cards do twice as fast. Until `finish`, d[0] and d[2] hold pairs.
struct HalfSums : PlainSums {
  template <class A, class B, class Scaler>
  static JAXGEMM_DEVICE void add(float* d, const Fragment& a, const uint32_t* b, Scaler) {
    uint32_t upper = ptx::float_to_bits(d[0]), lower = ptx::float_to_bits(d[2]);
    ptx::mma_half_sums(upper, lower, a.word, b[0], b[1]);
    d[0] = ptx::bits_to_float(upper);
    d[2] = ptx::bits_to_float(lower);
  }
  static JAXGEMM_DEVICE void finish(float* d) {
#pragma unroll
    for (int i = 0; i < 4; i += 2) {
      const uint32_t pair = ptx::float_to_bits(d[i]);
      d[i] = from_bits<f16>(pair);
      d[i + 1] = from_bits<f16>(pair >> 16);
    }
  }
};

}  // namespace jaxgemm
