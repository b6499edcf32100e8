// Reads a row-major operand in runs: 16 neighbours along K, which one lane takes all at once.
//
// A fragment normally gives a lane only two neighbours, which are a single byte of 4-bit weights.
// But a sum does not care which k a lane holds, as long as both operands agree. So the four lanes
// of a row share a stretch of 64 k, and each uses four of its run's elements in each of four MMAs.
#pragma once

#include "jaxgemm/tile/fragment/fragment.cuh"
#include "jaxgemm/tile/fragment/weights.cuh"

namespace jaxgemm {

constexpr int kRunElements = 16;
constexpr int kStretchK = kLanesPerRow * kRunElements;

template <class Operand>
class RunReader {
  using Stored = typename Operand::T;
  static constexpr int kPerWord = sizeof(uint32_t) / sizeof(Stored) * kPacking<Stored>;
  static constexpr int kWords = kRunElements / kPerWord;
  static constexpr int kWordsPerLoad = min_of(kWords, kChunkBytes / sizeof(uint32_t));
  static_assert(!Operand::kColumnMajor && Operand::kK % kStretchK == 0);

 public:
  struct Run {
    uint32_t words[kWords / kWordsPerLoad][kWordsPerLoad];

    JAXGEMM_DEVICE uint32_t word(int i) const {
      return words[i / kWordsPerLoad][i % kWordsPerLoad];
    }
    JAXGEMM_DEVICE Weight<Stored> weight(int i) const {
      return {word(i / kPerWord), i % kPerWord, true};
    }
  };

  JAXGEMM_DEVICE RunReader(int first_row, int lane)
      : lane_in_row_(lane % kLanesPerRow),
        start_(Operand::offset(first_row + lane_row(lane), lane_in_row_ * kRunElements)) {}

  // `row` counts from `first_row` in steps of 8, and `k` is the start of a stretch.
  JAXGEMM_DEVICE Run load(SharedAddress tile, int row, int k) const {
    Run run;
#pragma unroll
    for (int i = 0; i < kWords; i += kWordsPerLoad) {
      const uint32_t offset = Operand::moved(start_, row, k + i * kPerWord);
      ptx::load_operand(run.words[i / kWordsPerLoad], tile + offset);
    }
    return run;
  }

  // Picks the scaling of the lane's run in the stretch at `k`. No scale changes within a run.
  template <class Values>
  JAXGEMM_DEVICE Scaling scaling(const Values& values, int own_row, int k) const {
    const auto either = [](bool is_second, Scaling first, Scaling second) {
      return Scaling{is_second ? second.scale : first.scale,
                     is_second ? second.zero_point : first.zero_point};
    };
    const auto of_half = [&](int first) {
      return either(lane_in_row_ & 1, values.at(own_row, first),
                    values.at(own_row, first + kRunElements));
    };
    return either(lane_in_row_ & 2, of_half(k), of_half(k + kStretchK / 2));
  }

 private:
  const int lane_in_row_;
  const uint32_t start_;
};

}  // namespace jaxgemm
