// A block multiplies two shared tiles with mma.sync.
#pragma once

#include "jaxgemm/block/sm80/warp_grid.cuh"
#include "jaxgemm/block/sm80/warp_operand.cuh"
#include "jaxgemm/block/sm80/warp_sums.cuh"

namespace jaxgemm {

// With kIsPaced, the warp starts each step together, which keeps ptxas from holding the sums of
// several steps at once. It also reads its scales with as few registers as it can.
template <class A_, class B_, int kWarpsM, int kWarpsN, class Sums = PlainSums,
          bool kIsPaced = false>
class WarpMma {
 public:
  using A = A_;
  using B = B_;
  using TA = MmaType<A, B>;
  using TB = MmaType<B, A>;
  using Grid =
      WarpGrid<A::kRows, B::kRows, kWarpsM, kWarpsN, B::kMatrices, typename Sums::template Sum<TA>>;
  using Acc = typename Grid::Acc;
  static constexpr bool kSumsBlocks = kIsSame<Sums, IntegerBlockSums>;
  static constexpr bool kScalesBoth = !A::Scales::kUniform && !B::Scales::kUniform;
  // Scaled sums leave no registers for addresses that can be computed again.
  static constexpr bool kIsCramped = sizeof(TA) == 1 && (kIsScaled<A> || kIsScaled<B>);
  using RowsOfA = WarpOperand<A, TA, Grid::kRows, false, kScalesBoth || kIsPaced>;
  using RowsOfB = WarpOperand<B, TB, Grid::kColumns, true, kScalesBoth || kIsPaced>;
  static constexpr int kThreads = Grid::kThreads;
  static constexpr int kSteps = A::kK / kMmaK<TA>;
  // Whether the MMAs should run in the order in which they are written. That gains nothing where
  // weights are expanded between them, and two operands of strided floats leave too few registers.
  static constexpr bool kKeepsOrder = sizeof(typename A::T) == sizeof(typename B::T) &&
                                      !(kIsSame<TA, float> && A::kColumnMajor && B::kColumnMajor);

  // This warp's operands for one step along K.
  struct Fragments {
    typename RowsOfA::Loaded a;
    typename RowsOfB::Loaded b;
  };

  const WarpOrigin origin;

  JAXGEMM_DEVICE WarpMma(int warp, int lane, const GlobalOperands<A, B>& operands = {},
                         const Work& work = {})
      : origin(Grid::origin(warp)),
        a_(origin.row, lane, operands.a_scales, work),
        b_(origin.column, lane, operands.b_scales, work) {}

  // Selects the scales for a work's block of K, counted from 0. Call it before each block.
  JAXGEMM_DEVICE void start_block(uint32_t count) {
    a_.start_block(count % kRoundBlocks);
    b_.start_block(count % kRoundBlocks);
  }

  JAXGEMM_DEVICE void load(Fragments& fragments, SharedAddress a, SharedAddress b, int step) const {
    a_.load(fragments.a, a, step * kMmaK<TA>);
    b_.load(fragments.b, b, step * kMmaK<TA>);
  }

  JAXGEMM_DEVICE void multiply(Acc& acc, const Fragments& fragments, int step) const {
    if constexpr (kIsPaced) ptx::sync_warp();
    const int k = step * kMmaK<TA>;
    Fragment a[Acc::kStrips];
#pragma unroll
    for (int strip = 0; strip < Acc::kStrips; ++strip) a[strip] = a_.finish(fragments.a, strip, k);
#pragma unroll
    for (int column = 0; column < B::kMatrices * Grid::kColumns; column += kStripRows) {
      const Fragment b = b_.finish(fragments.b, column / kStripRows, k);
      // The MMAs go down the strips and up again, so that each reuses an operand of the one before.
#pragma unroll
      for (int i = 0; i < Acc::kStrips; ++i) add(acc, a, i, b.word, column, k);
#pragma unroll
      for (int i = Acc::kStrips - 1; i >= 0; --i)
        add(acc, a, i, b.word + 2, column + kPairPitch, k);
    }
  }

  // Adds the product of two whole tiles to `acc`, in a loop that is unrolled kUnroll times.
  template <int kUnroll>
  JAXGEMM_DEVICE void multiply(Acc& acc, SharedAddress a, SharedAddress b) const {
    // Registers cannot be indexed, and scales may change from step to step.
    constexpr int kUnrolled = kIsScaled<A> || kIsScaled<B> ? kSteps : kUnroll;
#pragma unroll kUnrolled
    for (int step = 0; step < kSteps; ++step) {
      Fragments fragments;
      load(fragments, a, b, step);
      multiply(acc, fragments, step);
    }
  }

  // Unpacks any packed sums. Call it after the last `multiply`.
  static JAXGEMM_DEVICE void finish(Acc& acc) {
#pragma unroll
    for (auto& strip : acc.values) {
#pragma unroll
      for (int i = 0; i < Acc::kValuesPerStrip; i += 4) Sums::finish(strip + i);
    }
  }

 private:
  JAXGEMM_DEVICE void add(Acc& acc, const Fragment* a, int strip, const uint32_t* b, int column,
                          int k) const {
    const auto scaled = [&](int i, float sum) {
      const float of_row = a_.scale(2 * strip + own_row(i), k);
      const float of_column = b_.scale(own_column(column / 2 + i), k);
      // The compiler would make every product of two scales early, and hold it in a register.
      return kScalesBoth ? of_row * (of_column * sum) : of_row * of_column * sum;
    };
    if constexpr (kSumsBlocks) {
      static_assert(A::kK <= Sums::kLongestK);
      int* const sums = block_sums_.at(strip, column);
      if (k == 0) Sums::start(sums);
      PlainSums::add<TA, TB>(sums, a[strip], b, scaled);
      if (k + kMmaK<TA> == A::kK) Sums::promote(acc.at(strip, column), sums, scaled);
    } else {
      Sums::template add<TA, TB>(acc.at(strip, column), a[strip], b, scaled);
    }
  }

  RowsOfA a_;
  RowsOfB b_;
  mutable Accumulator<Acc::kStrips, Acc::kColumns, kStripRows, B::kMatrices, int> block_sums_;
};

}  // namespace jaxgemm
