// What lies between the products and the results: an elementwise function, and its other inputs.
#pragma once

#include "jaxgemm/ptx/thread.cuh"
#include "jaxgemm/tile/input.cuh"
#include "jaxgemm/tuple.cuh"

namespace jaxgemm {

// The function of a plain GEMM.
struct Identity {
  template <class... Products>
  static JAXGEMM_DEVICE Tuple<Products...> apply(Products... products) {
    return {products...};
  }
};

// Both kinds of `apply` give a tuple with one element of each result.
template <class Function, class... Inputs>
struct Fusion {
  Tuple<Inputs...> inputs;

  template <int kCount>
  JAXGEMM_DEVICE auto apply(const Products<kCount>& products, const Element& element) const {
    return inputs.unpack(
        [&](const Inputs&... input) { return call(products, input.at(element)...); });
  }

  // A lane's inputs for `width` columns of a strip. `first` is the lane's own first element.
  template <int kWidth>
  JAXGEMM_DEVICE auto load(const Element& first, int width) const {
    return inputs.unpack([&](const Inputs&... input) {
      return Tuple<typename Inputs::template Fragment<kWidth>...>{
          input.template fragment<kWidth>(first, width)...};
    });
  }

  // For the lane's value with this index.
  template <int kCount, class... Fragments>
  static JAXGEMM_DEVICE auto apply(const Products<kCount>& products,
                                   const Tuple<Fragments...>& loaded, int index) {
    return loaded.unpack(
        [&](const Fragments&... fragment) { return call(products, fragment[index]...); });
  }

  // For a whole warp, ahead of its mainloop. Each lane takes a row.
  template <class Acc>
  JAXGEMM_DEVICE void prefetch(const Work& work, WarpOrigin origin) const {
    constexpr int kStripsAtOnce = kWarpSize / kStripRows;
    const int lane = ptx::thread_index() % kWarpSize;
#pragma unroll
    for (int first = 0; first < Acc::kStrips; first += kStripsAtOnce) {
      const int strip = min_of(first + lane / kStripRows, Acc::kStrips - 1);
      const Element start =
          work.element(origin.row + strip * Acc::kStripPitch + lane % kStripRows, origin.column);
      inputs.unpack(
          [&](const Inputs&... input) { (input.template prefetch<Acc::kColumns>(start), ...); });
    }
  }

 private:
  template <int kCount, class... Values>
  static JAXGEMM_DEVICE auto call(const Products<kCount>& products, Values... values) {
    if constexpr (kCount == 1) {
      return Function::apply(products.values[0], values...);
    } else {
      return Function::apply(products.values[0], products.values[1], values...);
    }
  }
};

}  // namespace jaxgemm
