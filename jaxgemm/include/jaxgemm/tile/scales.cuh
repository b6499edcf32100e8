// The scales and zero points of a quantized operand: one for each block of its rows and of K.
#pragma once

#include "jaxgemm/math/number.cuh"
#include "jaxgemm/ptx/memory.cuh"
#include "jaxgemm/ptx/thread.cuh"
#include "jaxgemm/tile/divisor.cuh"
#include "jaxgemm/tile/work.cuh"

namespace jaxgemm {

struct NoScales {
  using Stored = void;
  using Zero = void;
  static constexpr bool kUniform = true;
  static constexpr const void *data = nullptr, *zero_points = nullptr;
};
template <class Operand>
constexpr bool kIsScaled = !kIsSame<typename Operand::Scales, NoScales>;

// The scale changes at most every kK elements of K. With kUniform, a tile's rows share it. Unless
// Z is void, there are zero points too, which are laid out as the scales are.
template <class T, int kK_, bool kUniform_, class Z = void>
struct Scales {
  using Stored = T;
  using Zero = Z;
  static constexpr int kK = kK_;
  static constexpr bool kUniform = kUniform_;

  const T* data;
  const Z* zero_points;
  int rows;
  int k;
  Divisor block_rows;
  Divisor block_k;
  int row_stride;
  int k_stride;
  int64_t batch_stride[2];
};

// A stored value stands for (value - zero_point) * scale.
struct Scaling {
  float scale, zero_point;
};

// A trip to memory outlasts a block of K. So scales are fetched for a round of this many blocks at
// a time, one round ahead. A block's place in its round is its slot.
constexpr int kRoundBlocks = 4;

// The entries of one array, such as the scales, for a thread's kRows rows of an operand. Four
// lanes, kLanePitch apart, have the same rows: each fetches for another block of the round, and
// hands its entries to the others.
//
// A reader with kLean takes half the registers, and suits blocks that outlast a trip to memory. It
// fetches a round in the last block of the one before, and finds its rows' entries anew each time.
template <class T, class Operand, int kRows, int kLanePitch, bool kLean>
class EntryReader {
  using Layout = typename Operand::Scales;
  // A byte takes several instructions to widen, so only the lane that fetched it does that.
  using Held = Choose<sizeof(T) == 1, float, T>;
  static constexpr int kHeldRows = Layout::kUniform ? 1 : kRows;
  static constexpr int kRuns = Operand::kK / Layout::kK;

 public:
  struct Values {
    uint32_t bits[kRuns][kHeldRows];

    JAXGEMM_DEVICE float at(int row, int k, float) const {
      return from_bits<Held>(bits[k / Layout::kK][row % kHeldRows]);
    }
  };

  // row_of(i) is the thread's row i. Rows past the edge get the last entry, and K past it 0 bits.
  template <class RowOf>
  JAXGEMM_DEVICE EntryReader(const T* data, const Layout& layout, const Work& work, RowOf row_of)
      : layout_(layout),
        matrix_(data + work.batch[0] * layout.batch_stride[0] +
                work.batch[1] * layout.batch_stride[1]),
        block_(work.k_begin) {
#pragma unroll
    for (int row = 0; row < kHeldRows; ++row) {
      rows_[row] = row_of(row);
      offsets_[row] = offset_of(rows_[row]);
    }
    fetch();
  }

  JAXGEMM_DEVICE void start_round() {
    if constexpr (!kLean) held_ = ahead_;
    if constexpr (!kIsSame<Held, T>) {
#pragma unroll
      for (int i = 0; i < kRuns * kHeldRows; ++i) {
        uint32_t& bits = held_.bits[i / kHeldRows][i % kHeldRows];
        bits = to_bits<Held>(from_bits<T>(bits));
      }
    }
    if constexpr (!kLean) fetch();
  }
  JAXGEMM_DEVICE void end_round() {
    if constexpr (kLean) fetch();
  }

  // The entries of one block of the current round. The whole warp calls this.
  JAXGEMM_DEVICE Values of_slot(int slot) const {
    const int source = lane() + (slot - own_slot()) * kLanePitch;
    Values values;
#pragma unroll
    for (int i = 0; i < kRuns * kHeldRows; ++i) {
      const int run = i / kHeldRows, row = i % kHeldRows;
      values.bits[run][row] = ptx::shuffle(held_.bits[run][row], source);
    }
    return values;
  }

 private:
  static JAXGEMM_DEVICE int lane() { return ptx::thread_index() % kWarpSize; }
  static JAXGEMM_DEVICE int own_slot() { return lane() / kLanePitch % kRoundBlocks; }

  JAXGEMM_DEVICE uint32_t offset_of(int row) const {
    return layout_.block_rows.divide(min_of(row, layout_.rows - 1)).quotient * layout_.row_stride;
  }

  JAXGEMM_DEVICE void fetch() {
    if constexpr (kLean) {
      const int first = ptx::opaque(rows_[0]);  // The others lie at constant distances from it.
#pragma unroll
      for (int row = 0; row < kHeldRows; ++row) {
        offsets_[row] = offset_of(first + (rows_[row] - rows_[0]));
      }
    }
#pragma unroll
    for (int run = 0; run < kRuns; ++run) {
      const int k = (block_ + own_slot()) * Operand::kK + run * Layout::kK;
      const uint32_t offset = layout_.block_k.divide(k).quotient * layout_.k_stride;
#pragma unroll
      for (int row = 0; row < kHeldRows; ++row) {
        const T* const address = matrix_ + (offset + offsets_[row]);
        (kLean ? held_ : ahead_).bits[run][row] =
            ptx::load_global_if<sizeof(T)>(k < layout_.k, address);
      }
    }
    block_ += kRoundBlocks;
  }

  const Layout layout_;
  const T* const matrix_;
  int rows_[kHeldRows];
  uint32_t offsets_[kHeldRows];
  int block_;  // The first block whose entries have not been fetched.
  Values held_, ahead_;
};

// This form is for an array that the operand lacks.
template <class Operand, int kRows, int kLanePitch, bool kLean>
struct EntryReader<void, Operand, kRows, kLanePitch, kLean> {
  struct Values {
    JAXGEMM_DEVICE float at(int, int, float absent) const { return absent; }
  };

  template <class... Others>
  JAXGEMM_DEVICE EntryReader(const void*, const Others&...) {}
  JAXGEMM_DEVICE void start_round() {}
  JAXGEMM_DEVICE void end_round() {}
  JAXGEMM_DEVICE Values of_slot(int) const { return {}; }
};

// The scales and zero points of a thread's kRows rows of an operand, which may have neither.
template <class Operand, int kRows, int kLanePitch = 1, bool kLean = false>
class ScaleReader {
  using Layout = typename Operand::Scales;
  using ScaleEntries = EntryReader<typename Layout::Stored, Operand, kRows, kLanePitch, kLean>;
  using ZeroEntries = EntryReader<typename Layout::Zero, Operand, kRows, kLanePitch, kLean>;

 public:
  static constexpr bool kIsEmpty = !kIsScaled<Operand>;

  struct Values {
    typename ScaleEntries::Values scales;
    typename ZeroEntries::Values zero_points;

    JAXGEMM_DEVICE Scaling at(int row, int k) const {
      return {scales.at(row, k, 1), zero_points.at(row, k, 0)};
    }
  };

  template <class RowOf>
  JAXGEMM_DEVICE ScaleReader(const Layout& layout, const Work& work, RowOf row_of)
      : scales_(layout.data, layout, work, row_of),
        zero_points_(layout.zero_points, layout, work, row_of) {}

  JAXGEMM_DEVICE void start_round() {
    scales_.start_round();
    zero_points_.start_round();
  }
  JAXGEMM_DEVICE void end_round() {
    scales_.end_round();
    zero_points_.end_round();
  }
  JAXGEMM_DEVICE Values of_slot(int slot) const {
    return {scales_.of_slot(slot), zero_points_.of_slot(slot)};
  }

 private:
  ScaleEntries scales_;
  ZeroEntries zero_points_;
};

// Calls visit(block, slot) for the work's blocks. Rounds are a loop of their own: if one loop
// started them under a condition, every block would wait for the scales' loads.
template <class Visit, class... Readers>
JAXGEMM_DEVICE void for_each_block(const Work& work, Visit visit, Readers&... readers) {
  int block = work.k_begin;
#pragma unroll 1
  do {
    (readers.start_round(), ...);
    const int first = block;
    const int end =
        (Readers::kIsEmpty && ...) ? work.k_end : min_of(first + kRoundBlocks, work.k_end);
#pragma unroll 1
    do {
      visit(block, block - first);
    } while (++block < end);
  } while (block < work.k_end);
}

}  // namespace jaxgemm
