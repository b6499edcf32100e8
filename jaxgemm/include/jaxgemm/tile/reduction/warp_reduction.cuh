// A warp reduces its share of a tile along one axis, and leaves partial states in global memory.
// Each lane reduces its own values, and then the lanes of a line join their states by shuffles.
// No two warps write the same slot, so nothing is atomic and every run gives the same bits.
#pragma once

#include "jaxgemm/tile/reduction/states.cuh"
#include "jaxgemm/tile/work.cuh"

namespace jaxgemm {

// How lanes hold one axis of a block of values. Each has kOwn, in runs of kRun that are kPitch
// apart. kLanes lanes have different ones, and their numbers are kLaneStep apart.
template <int kOwn_, int kRun, int kPitch, int kLanes_, int kLaneStep_>
struct LaneAxis {
  static constexpr int kOwn = kOwn_;
  static constexpr int kLanes = kLanes_;
  static constexpr int kLaneStep = kLaneStep_;

  // How far a lane's value with this number lies from its first.
  static JAXGEMM_CONSTEXPR int offset(int own) { return own / kRun * kPitch + own % kRun; }
};

// A stretch of one axis, as one lane sees it.
struct Stretch {
  int first;  // Where the lane's first value lies.
  int end;    // Values from here on are garbage: past an edge, in the next group, or not computed.
};

// Where a GEMM leaves its partial states. A slot covers kSpan elements of the reduced axis.
template <class Reducer_, bool kOverRows_, int kSpan_>
struct Partials {
  using Reducer = Reducer_;
  static constexpr bool kOverRows = kOverRows_;
  static constexpr int kSpan = kSpan_;

  StateArray<typename Reducer::State> states;
  int rows;
  int columns;
  // It is 1 if the reduced axis is ragged. Groups start anywhere, so each moves on by a slot.
  int slots_per_group;

  // The slot of the span that starts at this index.
  JAXGEMM_DEVICE int slot(const Work& work, int start) const {
    return start / kSpan + (work.group + 1) * slots_per_group;
  }
};

// A lane's states, one for each of its lines. `Kept` is the axis that stays.
template <class Partials, class Rows, class Columns>
class WarpReduction {
  using Reducer = typename Partials::Reducer;
  using State = typename Reducer::State;
  using T = typename Reducer::T;
  static constexpr bool kOverRows = Partials::kOverRows;
  using Kept = Choose<kOverRows, Columns, Rows>;
  using Reduced = Choose<kOverRows, Rows, Columns>;

 public:
  using Values = T[Rows::kOwn][Columns::kOwn];

  JAXGEMM_DEVICE WarpReduction() { clear(); }

  // Takes in a block of values, which lie at `along` on the reduced axis.
  JAXGEMM_DEVICE void add(Values& values, Stretch along) {
    const int left = along.end - along.first;
    if (left <= Reduced::offset(Reduced::kOwn - 1)) mask(values, ptx::opaque(left));
#pragma unroll
    for (int line = 0; line < Kept::kOwn; ++line) {
      T own[Reduced::kOwn];
#pragma unroll
      for (int i = 0; i < Reduced::kOwn; ++i) own[i] = at(values, line, i);
      states_[line] =
          Reducer::add(states_[line], own, [&](int i) { return along.first + Reduced::offset(i); });
    }
  }

  // Joins the lanes' states, stores them, and starts anew. All lanes must call it. `span` starts
  // where the warp's values did on the reduced axis.
  JAXGEMM_DEVICE void flush(const Partials& to, const Work& work, Stretch span, Stretch lines) {
    const int64_t offset = to.states.offset(to.slot(work, span.first), lines.first, work.batch);
    const int left = span.first < span.end ? lines.end - lines.first : 0;
    join_and_store<Kept::kOwn, Reduced::kLanes>(to, offset, left, 0);
    clear();
  }

 private:
  static JAXGEMM_DEVICE T& at(Values& values, int line, int i) {
    return kOverRows ? values[i][line] : values[line][i];
  }

  JAXGEMM_DEVICE void clear() {
#pragma unroll
    for (State& state : states_) state = Reducer::empty();
  }

  static JAXGEMM_DEVICE void mask(Values& values, int left) {
#pragma unroll
    for (int i = 0; i < Reduced::kOwn; ++i) {
#pragma unroll
      for (int line = 0; line < Kept::kOwn; ++line) {
        if (Reduced::offset(i) >= left) at(values, line, i) = Reducer::neutral();
      }
    }
  }

  // kLanes lanes have states for the same kCount lines, from the lane's line `first` on. In a
  // round, two of them trade halves, so that each goes on with half as many lines and shuffles.
  template <int kCount, int kLanes>
  JAXGEMM_DEVICE void join_and_store(const Partials& to, int64_t offset, int left, int first) {
    if constexpr (kLanes == 1) {
#pragma unroll
      for (int i = 0; i < kCount; ++i) {
        const int line = Kept::offset(first + i);
        if (line < left) to.states.store(offset + line * to.states.line_stride, states_[i]);
      }
    } else {
      constexpr int kBit = kLanes / 2 * Reduced::kLaneStep, kHalf = kCount / 2;
      static_assert(is_power_of_two(kCount));
      const bool is_upper = ptx::thread_index() & kBit;
      if constexpr (kCount == 1) {
        states_[0] = Reducer::join(states_[0], state_of_partner(states_[0], kBit));
        join_and_store<1, kLanes / 2>(to, offset, is_upper ? 0 : left, first);
      } else {
#pragma unroll
        for (int i = 0; i < kHalf; ++i) {
          const State lower = states_[i], upper = states_[i + kHalf];
          const State traded = state_of_partner(either(is_upper, lower, upper), kBit);
          states_[i] = Reducer::join(either(is_upper, upper, lower), traded);
        }
        join_and_store<kHalf, kLanes / 2>(to, offset, left, first + is_upper * kHalf);
      }
    }
  }

  State states_[Kept::kOwn];
};

}  // namespace jaxgemm
