// An operand whose stored rows are picked from a source by indices. This is the only code that
// turns an index into an address, and it lets none leave the source.
#pragma once

#include "jaxgemm/ptx/convert.cuh"
#include "jaxgemm/ptx/memory.cuh"
#include "jaxgemm/tile/global_tensor.cuh"

namespace jaxgemm {

// A pick says what a stored row of a tile holds: the source's row of that number, or one of these.
constexpr int kFillRow = -1;
constexpr int kZeroRow = -2;

// A Window on gathered rows. `outer` counts indices.
template <class T, bool kHasFill>
struct GatheredWindow {
  const int* indices;
  const T* source;  // These two point to the window's first column, in the source's first row
  const T* fill;    // and in the fill.
  int rows;
  uint32_t stride_bytes;
  int outer_left;
  int inner_left;

  JAXGEMM_DEVICE GatheredWindow moved(int outer, int inner) const {
    return {
        indices + outer,    source + inner,    kHasFill ? fill + inner : fill, rows, stride_bytes,
        outer_left - outer, inner_left - inner};
  }

  // Loading an index and using it are two steps, so that a copy need not wait in between.
  JAXGEMM_DEVICE int load_index(int outer, bool is_inside) const {
    return ptx::load_global_if<sizeof(int)>(is_inside, indices + outer);
  }
  JAXGEMM_DEVICE int pick(int index, bool is_inside) const {
    const int otherwise = kHasFill ? kFillRow : clamp(index, rows - 1);
    const bool is_in_source = kHasFill && uint32_t(index) < uint32_t(rows);
    return !is_inside ? kZeroRow : is_in_source ? index : otherwise;
  }
  JAXGEMM_DEVICE int load_pick(int outer) const {
    return pick(load_index(outer, outer < outer_left), outer < outer_left);
  }

  JAXGEMM_DEVICE const T* source_row(int number) const {
    // `opaque` keeps this one multiply-add, which the optimiser would spread over a loop as four.
    const char* const first = reinterpret_cast<const char*>(ptx::opaque(source));
    return reinterpret_cast<const T*>(first +
                                      uint64_t{uint32_t(number)} * ptx::opaque(stride_bytes));
  }
  JAXGEMM_DEVICE const T* row(int pick) const {
    const T *const in_source = source_row(max_of(pick, 0)), *const in_fill = fill;
    return kHasFill && pick < 0 ? in_fill : in_source;
  }
};

// An index outside the source's rows gives the fill, or without one is clamped. The operand's
// tensor has the source's data and stride, and a stored row for each index.
template <class T, bool kHasFill>
struct Gather {
  using Window = GatheredWindow<T, kHasFill>;

  const int* indices;
  int rows;
  const T* fill = nullptr;

  JAXGEMM_DEVICE bool is_aligned() const { return bytes_past_chunk(fill) == 0; }

  JAXGEMM_DEVICE Window window(const GlobalTensor<const T>& tensor, const Position& at) const {
    const uint32_t stride_bytes = tensor.stride * sizeof(T);
    const int outer = min_of(tensor.outer, at.outer_limit);
    return Window{indices, tensor.data, fill, rows, stride_bytes, outer, tensor.inner}.moved(
        at.outer, at.inner);
  }
};

struct NoGather {
  static JAXGEMM_CONSTEXPR bool is_aligned() { return true; }

  template <class T>
  static JAXGEMM_DEVICE Window<T> window(const GlobalTensor<T>& tensor, const Position& at) {
    return tensor.window(at);
  }
};
template <class Operand>
constexpr bool kIsGathered = !kIsSame<typename Operand::Gather, NoGather>;

}  // namespace jaxgemm
