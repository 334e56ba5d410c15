#include "kernels/common/numbers.h"

#include <algorithm>

namespace attnprep::kernels {
namespace {

// A binary floating-point format narrower than fp32, without its sign.
struct Minifloat {
  int mantissa_bits;
  int min_exponent;  // Of normal numbers.

  // `magnitude` is finite. The code grows past the format's last one if it does not fit.
  uint32_t Encode(float magnitude) const {
    const int exponent = std::max(static_cast<int>(Bits(magnitude) >> 23) - 127, min_exponent);
    // Adding this leaves the magnitude, rounded to whole steps, in the low mantissa bits.
    const float shifter = FromBits(std::min(exponent - mantissa_bits + 23 + 127, 254) << 23);
    const uint32_t steps = Bits(magnitude + shifter) - Bits(shifter);
    return ((exponent - min_exponent) << mantissa_bits) + steps;
  }

  float Decode(uint32_t code) const {
    const int binade = std::max(static_cast<int>(code >> mantissa_bits) - 1, 0);
    const float step = FromBits((binade + min_exponent - mantissa_bits + 127) << 23);
    return static_cast<float>(code - (binade << mantissa_bits)) * step;
  }
};

constexpr Minifloat kFp16{10, -14};
constexpr Minifloat kE4m3{3, -6};
constexpr uint32_t kFp16Infinity = 0x7C00;

}  // namespace

uint16_t ToHalf(float x, Half half) {
  if (std::isnan(x)) return 0x7FFF;
  if (half == Half::kBf16) return (Bits(x) + 0x7FFF + (Bits(x) >> 16 & 1)) >> 16;
  return std::signbit(x) << 15 | kFp16.Encode(std::min(fabsf(x), 65536.0f));
}

float FromHalf(uint16_t bits, Half half) {
  if (half == Half::kBf16) return FromBf16(bits);
  const uint32_t code = bits & 0x7FFF;
  if (code > kFp16Infinity) return NAN;
  const float magnitude = code == kFp16Infinity ? INFINITY : kFp16.Decode(code);
  return bits & 0x8000 ? -magnitude : magnitude;
}

uint8_t ToE4m3(float x) {
  if (std::isnan(x)) return 0x7F;
  return std::signbit(x) << 7 | kE4m3.Encode(std::min(fabsf(x), kE4m3Max));
}

float FromE4m3(uint8_t bits) {
  const uint32_t code = bits & 0x7F;
  if (code == 0x7F) return NAN;
  return bits & 0x80 ? -kE4m3.Decode(code) : kE4m3.Decode(code);
}

}  // namespace attnprep::kernels
