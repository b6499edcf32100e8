// The number formats that tensor cores multiply.
#pragma once

#include "jaxgemm/types.cuh"

namespace jaxgemm::emu {

enum class Format { kBf16, kF16, kE4m3, kE5m2, kInt8, kTf32 };

template <class T>
extern const Format kFormat;
template <>
inline constexpr Format kFormat<bf16> = Format::kBf16;
template <>
inline constexpr Format kFormat<f16> = Format::kF16;
template <>
inline constexpr Format kFormat<f8e4m3> = Format::kE4m3;
template <>
inline constexpr Format kFormat<f8e5m2> = Format::kE5m2;
template <>
inline constexpr Format kFormat<i8> = Format::kInt8;
template <>
inline constexpr Format kFormat<float> = Format::kTf32;

// Whether an instruction multiplies A by B into sums of this type.
template <class A, class B, class Sum>
constexpr bool kMultiplies = (kIsSame<A, B> || (kIsFloat8<A> && kIsFloat8<B>)) &&
                             kIsSame<Sum, Choose<kIsSame<A, i8>, int, float>>;

constexpr int bytes_of(Format format) {
  return format == Format::kTf32 ? 4 : format == Format::kBf16 || format == Format::kF16 ? 2 : 1;
}

// Rounds to the nearest value of a 16-bit format, ties to even.
uint16_t narrow(Format format, double value);

// Rounds to the nearest finite value of an 8-bit float format, ties to even. NaN stays NaN.
uint8_t saturate_to_8(Format format, float value);

// Rounds to TF32. Ties go to even, or else away from zero.
uint32_t round_to_tf32(uint32_t bits, bool to_even);

// The value of every bit pattern of a format of 8 or 16 bits.
const float* values_of(Format format);

// Reads `bytes` of elements, and writes their values `stride` apart.
void widen(Format format, const void* elements, int bytes, float* values, int stride);

}  // namespace jaxgemm::emu
