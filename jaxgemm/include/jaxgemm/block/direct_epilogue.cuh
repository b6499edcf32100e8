// The shortest epilogue: each lane stores its own pairs. That writes parts of sectors, so it is for
// small outputs.
#pragma once

#include "jaxgemm/ptx/thread.cuh"
#include "jaxgemm/tile/accumulator.cuh"
#include "jaxgemm/tile/element.cuh"
#include "jaxgemm/tile/work.cuh"

namespace jaxgemm {

template <class T>
class DirectEpilogue {
 public:
  using Output = GlobalTensor<T>;
  static constexpr int kBytesPerWarp = 0;

  JAXGEMM_DEVICE DirectEpilogue(const Output& output, SharedAddress, int) : output_(output) {}

  template <class Acc>
  JAXGEMM_DEVICE void run(Acc& acc, const Work& work, WarpOrigin origin) const {
    const int lane = ptx::thread_index() % kWarpSize;
    const Window<T> first = output_.window(work.locate<false>(
        work.row + origin.row + lane / 4, work.column + origin.column + lane % 4 * 2, work.split));
#pragma unroll
    for (int row = 0; row < Acc::kStrips * kStripRows; row += 8) {
#pragma unroll
      for (int column = 0; column < Acc::kColumns; column += 8) {
        const float* pair = acc.at(row / kStripRows, column) + row % kStripRows / 4;
        store(first.moved(row, column), pair[0]);
        store(first.moved(row, column + 1), pair[1]);
      }
    }
  }

  JAXGEMM_DEVICE void finish() const {}

 private:
  static JAXGEMM_DEVICE void store(const Window<T>& to, float value) {
    if (to.outer_left > 0 && to.inner_left > 0) store_rounded(to.origin, value);
  }

  const Output& output_;
};

}  // namespace jaxgemm
