// The element types and layouts of the public interface.
#pragma once

#include "jaxgemm/math/number.cuh"

// CUDA's own 16-bit floats. Only their names are needed, and NVRTC may lack their headers.
struct __nv_bfloat16;
struct __half;

namespace jaxgemm {

template <class T, class Plain>
constexpr bool kIsMaybeConst = kIsSame<const T, const Plain>;

// The type that the kernels know a user's element type as, or void.
template <class T>
using Native = Choose<kIsMaybeConst<T, bf16> || kIsMaybeConst<T, __nv_bfloat16>, bf16,
                      Choose<kIsMaybeConst<T, f16> || kIsMaybeConst<T, __half>, f16,
                             Choose<kIsMaybeConst<T, float>, float, void>>>;

template <class T>
constexpr bool kIsElement = !kIsSame<Native<T>, void>;

namespace block {

using jaxgemm::bf16;
using jaxgemm::f16;

enum class Layout { kRowMajor, kColumnMajor };

}  // namespace block
}  // namespace jaxgemm
