// A list of values of different types.
#pragma once

#include "jaxgemm/types.cuh"

namespace jaxgemm {

template <class... Members>
struct Tuple {
  template <class F, class... Earlier>
  JAXGEMM_DEVICE auto unpack(F f, const Earlier&... earlier) const {
    return f(earlier...);
  }
};

template <class First, class... Rest>
struct Tuple<First, Rest...> {
  First first;
  Tuple<Rest...> rest;

  JAXGEMM_DEVICE Tuple(const First& first, const Rest&... rest) : first(first), rest{rest...} {}

  template <int kIndex>
  JAXGEMM_DEVICE const auto& get() const {
    if constexpr (kIndex == 0) {
      return first;
    } else {
      return rest.template get<kIndex - 1>();
    }
  }

  // Calls f with the members as its arguments. NVRTC takes a generic lambda for host code, so
  // `f` must name its parameters' types.
  template <class F, class... Earlier>
  JAXGEMM_DEVICE auto unpack(F f, const Earlier&... earlier) const {
    return rest.unpack(f, earlier..., first);
  }
};

}  // namespace jaxgemm
