// Reads fragments of int8 or int4 weights, and expands them to a 16-bit float in registers.
#pragma once

#include "jaxgemm/ptx/thread.cuh"
#include "jaxgemm/tile/fragment.cuh"

namespace jaxgemm {

// The signed integer of kBits at this place in a word. The GPU's own conversion is slow. So make
// the bits, less their sign, the units of a float's fraction, and subtract what that has added.
template <int kBits>
JAXGEMM_DEVICE float integer_at(uint32_t word, int place) {
  constexpr uint32_t kSign = 1 << (kBits - 1);
  const int shift = kBits * place;
  const uint32_t unit = math::kExponentBias + math::kFractionBits - shift << math::kFractionBits;
  const uint32_t zero = unit | kSign << shift;
  return ptx::bits_to_float(ptx::mask_and_flip(word, 2 * kSign - 1 << shift, zero)) -
         ptx::bits_to_float(zero);
}

// A lane loads two neighbours at a time. In a column-major tile those are two rows, of which it has
// use for both only if kInterleaved: then the fragment's rows g and g + 8 are the tile's 2g and
// 2g + 1, and so are the product's.
template <class Operand, class T, bool kIsB, bool kInterleaved = false>
class WeightReader {
  using Order = Quarters<kIsB>;
  static constexpr int kBits = 8 / kPacking<typename Operand::T>;
  static constexpr bool kWastesRows = Operand::kColumnMajor && !kInterleaved;
  static constexpr int kHalfDepth = kChunkElements<T>;
  static_assert(Operand::kColumnMajor || !kInterleaved);

 public:
  // By half of K. Row-major, by row; column-major, by k and then perhaps by row.
  struct Loaded {
    uint32_t pairs[2][kWastesRows ? 4 : 2];
  };

  // Which of the 16 is the lane's upper or lower row.
  static JAXGEMM_CONSTEXPR int row_of(int lane, int down) {
    return kInterleaved ? 2 * lane_row(lane) + down : lane_row(lane) + down * kQuarterRows;
  }

  JAXGEMM_DEVICE WeightReader(int first_row, int lane)
      : start_(
            Operand::offset(first_row + (row_of(lane, 0) & ~int{kWastesRows}), lane_column(lane))),
        shift_(kWastesRows ? lane_row(lane) % 2 * kBits : 0) {}

  JAXGEMM_DEVICE Loaded load(SharedAddress tile, int row, int k) const {
    Loaded loaded;
#pragma unroll
    for (int along = 0; along < 2; ++along) {
#pragma unroll
      for (int i = 0; i < (kWastesRows ? 4 : 2); ++i) {
        const int down = Operand::kColumnMajor ? i / 2 : i;
        const uint32_t start = start_ ^ Operand::offset(0, Operand::kColumnMajor ? i % 2 : 0);
        loaded.pairs[along][i] = ptx::load_operand<2 * kBits / 8>(
            tile + Operand::moved(start, row + down * kQuarterRows, k + along * kHalfDepth));
      }
    }
    return loaded;
  }

  // Each weight is multiplied by its row's scale in float32, and rounded once.
  JAXGEMM_DEVICE Fragment finish(const Loaded& loaded, const float (&scales)[2]) const {
    Fragment fragment;
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const int down = Order::down(i);
      const auto weight = [&](int k) {
        const uint32_t* pairs = loaded.pairs[Order::along(i)];
        if (kWastesRows) return integer_at<kBits>(pairs[2 * down + k] >> shift_, 0);
        return kInterleaved ? integer_at<kBits>(pairs[k], down) : integer_at<kBits>(pairs[down], k);
      };
      fragment.word[i] = ptx::pack<T>(weight(0) * scales[down], weight(1) * scales[down]);
    }
    return fragment;
  }

 private:
  const uint32_t start_;
  const int shift_;
};

// Puts the rows of an interleaved product where an epilogue expects them. A lane's two rows go to
// two lanes and come from two lanes, so they change hands in two rounds.
template <class Acc>
JAXGEMM_DEVICE void undo_interleaving(Acc& acc, int lane) {
  constexpr int kHalfWarp = kWarpSize / 2;
  const bool is_odd = lane_row(lane) % 2;
  const bool is_late = lane >= kHalfWarp;
  const int source = lane_row(lane) / 2 * 4 + lane % 4 + is_odd * kHalfWarp;
#pragma unroll
  for (auto& strip : acc.values) {
#pragma unroll
    for (int i = 0; i < Acc::kValuesPerStrip; ++i) {
      if (own_row(i) == 1) continue;
      float& upper = strip[i];
      float& lower = strip[i + 2];
      const float first = ptx::shuffle_float(is_late ? lower : upper, source);
      const float second = ptx::shuffle_float(is_late ? upper : lower, source ^ kHalfWarp);
      upper = is_odd ? second : first;
      lower = is_odd ? first : second;
    }
  }
}

// The reader that makes fragments of T from an operand.
template <class Operand, class T, bool kIsB, bool kInterleaved = false>
using FragmentReader =
    Choose<!kIsSame<typename Operand::T, T>, WeightReader<Operand, T, kIsB, kInterleaved>,
           Choose<kIsSame<T, float> && Operand::kColumnMajor, ColumnReader<Operand, kIsB>,
                  MatrixReader<Operand, kIsB>>>;

}  // namespace jaxgemm
