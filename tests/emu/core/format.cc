// Conversions between float and the 16-bit formats, from their definitions.
#include "emu/format.h"

#include <algorithm>
#include <cmath>
#include <vector>

namespace jaxgemm::emu {
namespace {

constexpr int kSignBit = 0x8000;
constexpr int kCanonicalNan = 0x7fff;

struct Fields {
  int fraction_bits;
  int bias;

  int infinity() const { return (2 * bias + 1) << fraction_bits; }
};

Fields fields_of(Format format) {
  return format == Format::kBf16 ? Fields{7, 127} : Fields{10, 15};
}

std::vector<float> tabulate(Format format) {
  const Fields fields = fields_of(format);
  const int one = 1 << fields.fraction_bits;
  std::vector<float> values(2 * kSignBit);
  for (int bits = 0; bits < kSignBit; ++bits) {
    const int exponent = bits / one;
    const float significand = bits % one + (exponent > 0 ? one : 0);
    float value =
        std::ldexp(significand, std::max(exponent, 1) - fields.bias - fields.fraction_bits);
    if (bits >= fields.infinity()) value = bits == fields.infinity() ? INFINITY : NAN;
    values[bits] = value;
    values[bits | kSignBit] = -value;
  }
  return values;
}

}  // namespace

uint16_t narrow(Format format, float value) {
  if (std::isnan(value)) return kCanonicalNan;
  const Fields fields = fields_of(format);
  const int sign = std::signbit(value) ? kSignBit : 0;
  if (std::isinf(value)) return sign | fields.infinity();
  const int exponent = value == 0 ? 1 - fields.bias : std::max(std::ilogb(value), 1 - fields.bias);
  const int significand = std::lrint(std::ldexp(std::fabs(value), fields.fraction_bits - exponent));
  // The leading one adds itself to the exponent, and so does a carry out of the rounding.
  const int bits = ((exponent + fields.bias - 1) << fields.fraction_bits) + significand;
  return sign | std::min(bits, fields.infinity());
}

const float* values_of(Format format) {
  static const std::vector<float> tables[] = {tabulate(Format::kBf16), tabulate(Format::kF16)};
  return tables[static_cast<int>(format)].data();
}

}  // namespace jaxgemm::emu
