// The epilogue for small results: each lane stores its own values, which fill no whole sectors.
#pragma once

#include "jaxgemm/math/pair.cuh"
#include "jaxgemm/ptx/memory.cuh"
#include "jaxgemm/ptx/thread.cuh"
#include "jaxgemm/tile/fusion.cuh"

namespace jaxgemm {

template <class Fusion, class... Ts>
struct DirectEpilogue {
  struct Writers {};  // No thread shares anything with another.
  static constexpr int kBytesPerWarp = 0;

  Fusion fusion;
  Tuple<GlobalTensor<Ts>...> tensors;

  JAXGEMM_DEVICE Writers start(SharedAddress, int) const { return {}; }

  template <class Acc>
  JAXGEMM_DEVICE void prepare(const Work& work, WarpOrigin origin, Writers) const {
    fusion.request(place<Acc>(work, origin));
  }

  template <class Acc>
  JAXGEMM_DEVICE void run(const Acc& acc, const Work& work, WarpOrigin origin, Writers) const {
    static_assert(Acc::kStrips == 1 && Acc::kProducts == 1);
    const Place<Writers> all = place<Acc>(work, origin);
    const auto inputs = fusion.template load<Acc::kColumns>(all);
    store_from<0, Acc::kValuesPerStrip>(
        [&](int index) { return fusion.apply(acc, 0, 0, inputs, index); }, all.position);
  }

  JAXGEMM_DEVICE void finish() const {}

 private:
  // Each lane's values are a subtile of their own.
  template <class Acc>
  static JAXGEMM_DEVICE Place<Writers> place(const Work& work, WarpOrigin origin) {
    const int lane = ptx::thread_index() % kWarpSize;
    const Element first =
        work.element(origin.row + lane_row(lane), origin.column + lane_column(lane));
    return {{}, work.in_result<false>(first.row, first.column), first, Acc::kColumns};
  }

  template <int kResult, int kCount, class Results>
  JAXGEMM_DEVICE void store_from(const Results& results, const Position& first) const {
    store<kCount / 2>(tensors.template get<kResult>(), first,
                      [&](int pair) { return results(2 * pair).template get<kResult>(); });
    if constexpr (kResult + 1 < sizeof...(Ts)) store_from<kResult + 1, kCount>(results, first);
  }

  // Neighbours of 16 bits leave as one word, if the result's rows are whole words.
  template <int kPairs, class T, class Values>
  static JAXGEMM_DEVICE void store(const GlobalTensor<T>& tensor, const Position& first,
                                   const Values& neighbours) {
    Pair<T> pairs[kPairs];
#pragma unroll
    for (int i = 0; i < kPairs; ++i) pairs[i] = to_pair<T>(neighbours(i));
    const Window<T> window = tensor.window(first);
    if (sizeof(T) == 2 && tensor.is_aligned(sizeof(uint32_t)) && tensor.inner % 2 == 0) {
#pragma unroll
      for (int i = 0; i < kPairs; ++i) put(window, 2 * i, static_cast<uint32_t>(pairs[i].bits));
    } else {
#pragma unroll
      for (int i = 0; i < 2 * kPairs; ++i) {
        put(window, i, static_cast<Bits<T>>(pairs[i / 2].bits >> i % 2 * Pair<T>::kBits));
      }
    }
  }

  template <class T, class Word>
  static JAXGEMM_DEVICE void put(const Window<T>& first, int index, Word bits) {
    const Window<T> to = first.moved(value_row(index), value_column(index));
    ptx::store_global_if(to.outer_left > 0 && to.inner_left > 0, to.origin, bits);
  }
};

}  // namespace jaxgemm
