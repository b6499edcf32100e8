// The 16-bit float formats.
#pragma once

#include "jaxgemm/types.cuh"

namespace jaxgemm::emu {

enum class Format { kBf16, kF16 };

template <class T>
constexpr Format kFormat = kIsSame<T, bf16> ? Format::kBf16 : Format::kF16;

// Rounds to nearest even.
uint16_t narrow(Format format, float value);

// The value of every bit pattern.
const float* values_of(Format format);

}  // namespace jaxgemm::emu
