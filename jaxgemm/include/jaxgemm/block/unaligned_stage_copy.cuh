// UnalignedCopy for all the tiles of a stage.
#pragma once

#include "jaxgemm/tile/operands.cuh"
#include "jaxgemm/tile/unaligned_copy.cuh"

namespace jaxgemm {

template <class A, class B, int kThreads, int kBatch, bool kAsTma = false>
class UnalignedStageCopy {
 public:
  JAXGEMM_DEVICE UnalignedStageCopy(const GlobalOperands<A, B>& operands, int thread,
                                    bool with_a = true, bool with_b = true)
      : operands_(operands), copy_a_(thread), copy_b_(thread), with_a_(with_a), with_b_(with_b) {}

  template <class Memory>
  JAXGEMM_DEVICE void issue(Memory stages, int stage, const Work& work, int block) const {
    if (with_a_) {
      copy_a_.issue(stages.a(stage), stages.a_overhang(stage), operands_.a_block(work, block));
    }
#pragma unroll 1
    for (int part = 0; with_b_ && part < B::kParts; ++part) {
      copy_b_.issue(stages.b(stage, part), stages.b_overhang(stage, part),
                    operands_.b_block(work, block, part));
    }
  }

  template <class Memory>
  JAXGEMM_DEVICE void settle(Memory stages, int stage, const Work& work, int block) const {
    if (with_a_) {
      copy_a_.settle(stages.a(stage), stages.a_overhang(stage), operands_.a_block(work, block));
    }
#pragma unroll 1
    for (int part = 0; with_b_ && part < B::kParts; ++part) {
      copy_b_.settle(stages.b(stage, part), stages.b_overhang(stage, part),
                     operands_.b_block(work, block, part));
    }
  }

 private:
  const GlobalOperands<A, B>& operands_;
  const UnalignedCopy<typename A::Shared, kThreads, kBatch, kAsTma> copy_a_;
  const UnalignedCopy<typename B::Shared, kThreads, kBatch, kAsTma> copy_b_;
  const bool with_a_;
  const bool with_b_;
};

}  // namespace jaxgemm
