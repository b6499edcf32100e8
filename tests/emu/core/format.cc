// Conversions between float and the narrower formats, from their definitions.
#include "emu/format.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <vector>

namespace jaxgemm::emu {
namespace {

constexpr int kSignBit = 0x8000;
constexpr int kCanonicalNan = 0x7fff;
constexpr uint32_t kTf32Unit = 1 << 13;

struct Fields {
  int fraction_bits;
  int bias;

  int infinity() const { return (2 * bias + 1) << fraction_bits; }
};

Fields fields_of(Format format) {
  constexpr Fields kFields[] = {{7, 127}, {10, 15}, {3, 7}, {2, 15}};
  return kFields[static_cast<int>(format)];
}

std::vector<float> tabulate(Format format) {
  const int sign_bit = 1 << (8 * bytes_of(format) - 1);
  std::vector<float> values(2 * sign_bit);
  if (format == Format::kInt8) {
    for (int bits = 0; bits < 2 * sign_bit; ++bits) values[bits] = static_cast<i8>(bits);
    return values;
  }
  const Fields fields = fields_of(format);
  const int one = 1 << fields.fraction_bits;
  // e4m3 has no infinity, and only its last pattern is NaN.
  const int first_special = format == Format::kE4m3 ? sign_bit - 1 : fields.infinity();
  for (int bits = 0; bits < sign_bit; ++bits) {
    const int exponent = bits / one;
    const float significand = bits % one + (exponent > 0 ? one : 0);
    float value =
        std::ldexp(significand, std::max(exponent, 1) - fields.bias - fields.fraction_bits);
    if (bits >= first_special) value = bits == fields.infinity() ? INFINITY : NAN;
    values[bits] = value;
    values[bits | sign_bit] = -value;
  }
  return values;
}

// The bits of the nearest magnitude, as if the exponent had no upper bound.
int nearest_bits(const Fields& fields, double value) {
  const int exponent = value == 0 ? 1 - fields.bias : std::max(std::ilogb(value), 1 - fields.bias);
  const int significand = std::lrint(std::ldexp(std::fabs(value), fields.fraction_bits - exponent));
  // The leading one adds itself to the exponent, and so does a carry out of the rounding.
  return ((exponent + fields.bias - 1) << fields.fraction_bits) + significand;
}

}  // namespace

uint16_t narrow(Format format, double value) {
  if (std::isnan(value)) return kCanonicalNan;
  const Fields fields = fields_of(format);
  const int sign = std::signbit(value) ? kSignBit : 0;
  if (std::isinf(value)) return sign | fields.infinity();
  return sign | std::min(nearest_bits(fields, value), fields.infinity());
}

uint8_t saturate_to_8(Format format, float value) {
  if (std::isnan(value)) return kCanonicalNan >> 8;
  const float magnitude = std::min(std::fabs(value), format == Format::kE4m3 ? 448.0f : 57344.0f);
  return (std::signbit(value) ? kSignBit >> 8 : 0) | nearest_bits(fields_of(format), magnitude);
}

uint32_t round_to_tf32(uint32_t bits, bool to_even) {
  if (std::isnan(std::bit_cast<float>(bits))) return ~0u >> 1 & -kTf32Unit;
  const bool ties_go_down = to_even && !(bits & kTf32Unit);
  return (bits + kTf32Unit / 2 - ties_go_down) & -kTf32Unit;
}

const float* values_of(Format format) {
  static const std::vector<float> tables[] = {tabulate(Format::kBf16), tabulate(Format::kF16),
                                              tabulate(Format::kE4m3), tabulate(Format::kE5m2),
                                              tabulate(Format::kInt8)};
  return tables[static_cast<int>(format)].data();
}

void widen(Format format, const void* elements, int bytes, float* values, int stride) {
  const auto each = [&]<class Bits>(Bits, auto value_of) {
    for (int i = 0; i < bytes / static_cast<int>(sizeof(Bits)); ++i) {
      values[i * stride] = value_of(static_cast<const Bits*>(elements)[i]);
    }
  };
  if (format == Format::kTf32) {
    return each(uint32_t{}, [](uint32_t bits) { return std::bit_cast<float>(bits & -kTf32Unit); });
  }
  const auto look_up = [table = values_of(format)](int bits) { return table[bits]; };
  bytes_of(format) == 2 ? each(uint16_t{}, look_up) : each(uint8_t{}, look_up);
}

}  // namespace jaxgemm::emu
