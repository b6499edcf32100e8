// Where the stages of a pipeline lie in shared memory.
#pragma once

#include "jaxgemm/tile/copy/unaligned.cuh"

namespace jaxgemm {

template <class A, class B, int kCount_>
struct Stages {
  static constexpr int kCount = kCount_;
  static constexpr int kStageBytes = A::Shared::kBytes + B::kParts * B::Shared::kBytes;
  static constexpr int kBytes = kCount * kStageBytes;

  // With an unaligned operand, the last stages give up their room for the others' overhangs.
  static constexpr int kOverhangBytesA = kOverhangBytes<typename A::Shared>;
  static constexpr int kOverhangBytesB = kOverhangBytes<typename B::Shared>;
  static constexpr int kStageOverhangBytes = kOverhangBytesA + B::kParts * kOverhangBytesB;
  static constexpr int kUnalignedCount = kBytes / (kStageBytes + kStageOverhangBytes);

  SharedAddress start;

  JAXGEMM_DEVICE SharedAddress a(int stage) const { return start + stage * kStageBytes; }
  JAXGEMM_DEVICE SharedAddress b(int stage, int part = 0) const {
    return a(stage) + A::Shared::kBytes + part * B::Shared::kBytes;
  }
  JAXGEMM_DEVICE SharedAddress a_overhang(int stage) const {
    return a(kUnalignedCount) + stage * kStageOverhangBytes;
  }
  JAXGEMM_DEVICE SharedAddress b_overhang(int stage, int part) const {
    return a_overhang(stage) + kOverhangBytesA + part * kOverhangBytesB;
  }
};

JAXGEMM_CONSTEXPR int next_stage(int stage, int count) {
  return stage + 1 == count ? 0 : stage + 1;
}

}  // namespace jaxgemm
