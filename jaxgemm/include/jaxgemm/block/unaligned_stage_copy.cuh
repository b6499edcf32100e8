// What a pipeline needs for unaligned operands: room for the overhangs of tile/copy/unaligned.cuh,
// and that copy for all the tiles of a stage.
#pragma once

#include "jaxgemm/block/stages.cuh"
#include "jaxgemm/tile/copy/gathered.cuh"
#include "jaxgemm/tile/copy/unaligned.cuh"
#include "jaxgemm/tile/operands.cuh"

namespace jaxgemm {

// With an unaligned operand, only kUnalignedCount stages are used. The rest hold their overhangs.
template <class A, class B, int kCount>
struct StagesWithOverhangs : Stages<A, B, kCount> {
  using Base = Stages<A, B, kCount>;
  static constexpr int kOverhangBytesA = kOverhangBytes<typename A::Shared>;
  static constexpr int kOverhangBytesB = kOverhangBytes<typename B::Shared>;
  static constexpr int kStageOverhangBytes = kOverhangBytesA + B::kMatrices * kOverhangBytesB;
  static constexpr int kUnalignedCount = Base::kBytes / (Base::kStageBytes + kStageOverhangBytes);

  JAXGEMM_DEVICE SharedAddress a_overhang(int stage) const {
    return Base::a(kUnalignedCount) + stage * kStageOverhangBytes;
  }
  JAXGEMM_DEVICE SharedAddress b_overhang(int stage, int matrix) const {
    return a_overhang(stage) + kOverhangBytesA + matrix * kOverhangBytesB;
  }
};

// Runs an UnalignedCopy on each tile of a stage. Hopper leaves out an operand that TMA can copy.
template <class A, class B, int kThreads, int kBatch, bool kRoundsToTf32 = false>
class UnalignedStageCopy {
 public:
  JAXGEMM_DEVICE UnalignedStageCopy(const GlobalOperands<A, B>& operands, int thread,
                                    bool with_a = true, bool with_b = true)
      : operands_(operands), copy_a_{thread}, copy_b_{thread}, with_a_(with_a), with_b_(with_b) {}

  template <class Memory>
  JAXGEMM_DEVICE void issue(Memory stages, int stage, const Work& work, int block) const {
    each_tile<false>(stages, stage, work, block);
  }
  template <class Memory>
  JAXGEMM_DEVICE void settle(Memory stages, int stage, const Work& work, int block) const {
    each_tile<true>(stages, stage, work, block);
  }

 private:
  template <bool kSettles, class Memory>
  JAXGEMM_DEVICE void each_tile(Memory stages, int stage, const Work& work, int block) const {
    if (with_a_) {
      step<kSettles>(copy_a_, stages.a(stage), stages.a_overhang(stage),
                     operands_.a_block(work, block));
    }
#pragma unroll 1
    for (int matrix = 0; with_b_ && matrix < B::kMatrices; ++matrix) {
      step<kSettles>(copy_b_, stages.b(stage, matrix), stages.b_overhang(stage, matrix),
                     operands_.b_block(work, block, matrix));
    }
  }

  template <bool kSettles, class Copy, class... Arguments>
  static JAXGEMM_DEVICE void step(const Copy& copy, const Arguments&... arguments) {
    kSettles ? copy.settle(arguments...) : copy.issue(arguments...);
  }

  template <class Operand, class Tile = typename Operand::Shared>
  using CopyOf = Choose<kIsGathered<Operand>, SpareGatheredCopy<Tile, kThreads>,
                        UnalignedCopy<Tile, kThreads, kBatch, kRoundsToTf32>>;

  const GlobalOperands<A, B>& operands_;
  const CopyOf<A> copy_a_;
  const CopyOf<B> copy_b_;
  const bool with_a_;
  const bool with_b_;
};

}  // namespace jaxgemm
