// What lies between the products and the results: an elementwise function, and its other inputs.
#pragma once

#include "jaxgemm/ptx/cp_async.cuh"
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

// Inputs are read in one of two ways. The first `apply` fetches them for a single element. For a
// whole piece, `request` and `load` fetch them ahead, and the second `apply` picks from those. Both
// give a tuple with one element of each result.
template <class Function, class... Inputs>
struct Fusion {
  static constexpr int kBuffers = (0 + ... + Inputs::kBuffers);  // In shared memory.

  Tuple<Inputs...> inputs;

  template <int kCount, class T>
  JAXGEMM_DEVICE auto apply(const Products<kCount, T>& products, const Element& element) const {
    return inputs.unpack(
        [&](const Inputs&... input) { return call(products, input.at(element)...); });
  }

  // Starts a piece's inputs on their way, for the next `load`.
  template <class Place>
  JAXGEMM_DEVICE void request(const Place& place) const {
    inputs.unpack([&](const Inputs&... input) { (input.request(place), ...); });
    if constexpr (kBuffers > 0) ptx::cp_async_commit();
  }

  // On return, the buffers are free for the next request.
  template <int kWidth, class Place>
  JAXGEMM_DEVICE auto load(const Place& place) const {
    if constexpr (kBuffers > 0) {
      ptx::cp_async_wait<0>();
      place.writers.sync();
    }
    const auto loaded = inputs.unpack([&](const Inputs&... input) {
      return Tuple<typename Inputs::template Fragment<kWidth>...>{
          input.template fragment<kWidth>(place)...};
    });
    if constexpr (kBuffers > 0) place.writers.sync();
    return loaded;
  }

  // For the lane's value with this index.
  template <int kCount, class T, class... Fragments>
  static JAXGEMM_DEVICE auto apply(const Products<kCount, T>& products,
                                   const Tuple<Fragments...>& loaded, int index) {
    return loaded.unpack(
        [&](const Fragments&... fragment) { return call(products, fragment[index]...); });
  }

 private:
  template <int kCount, class T, class... Values>
  static JAXGEMM_DEVICE auto call(const Products<kCount, T>& products, Values... values) {
    if constexpr (kCount == 1) {
      return Function::apply(products.values[0], values...);
    } else {
      return Function::apply(products.values[0], products.values[1], values...);
    }
  }
};

}  // namespace jaxgemm
