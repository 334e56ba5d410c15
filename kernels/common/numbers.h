// Number formats and scale rules. docs/layouts.md defines them.
#ifndef ATTNPREP_KERNELS_COMMON_NUMBERS_H_
#define ATTNPREP_KERNELS_COMMON_NUMBERS_H_

#include <bit>
#include <cmath>
#include <cstdint>

#include "kernels/common/host_device.h"

namespace attnprep::kernels {

inline constexpr float kE4m3Max = 448.0f;
inline constexpr float kE2m1Max = 6.0f;

ATTNPREP_HD uint32_t Bits(float x) { return std::bit_cast<uint32_t>(x); }
ATTNPREP_HD float FromBits(uint32_t bits) { return std::bit_cast<float>(bits); }
ATTNPREP_HD bool IsFinite(float x) { return fabsf(x) < INFINITY; }

ATTNPREP_HD float FromBf16(uint16_t bits) { return FromBits(uint32_t{bits} << 16); }
ATTNPREP_HD float FromUe8m0(uint8_t byte) {
  return FromBits(byte ? uint32_t{byte} << 23 : 1 << 22);
}

// The two 16-bit formats of activations.
enum class Half : uint8_t { kBf16, kFp16 };

// The CPU's conversions: to nearest, ties to even. The GPU has instructions for them.
uint16_t ToHalf(float x, Half half);
float FromHalf(uint16_t bits, Half half);
uint8_t ToE4m3(float x);  // Saturates.
float FromE4m3(uint8_t bits);

// Saturates. From a magnitude to its code is the concave function min(2x, x + 2, x / 2 + 4). Adding
// 2^23 rounds each of those to an integer, with ties to even, and leaves it in the low bits.
ATTNPREP_HD uint8_t ToE2m1(float x) {
  constexpr float kShift = 0x1p23f;
  const float a = fminf(fabsf(x), kE2m1Max);
  const float code = fminf(fminf(fmaf(a, 2, kShift), a + (kShift + 2)), fmaf(a, 0.5f, kShift + 4));
  return Bits(x) >> 31 << 3 | (Bits(code) & 7);
}
// Of the low four bits.
ATTNPREP_HD float FromE2m1(uint32_t bits) {
  const uint32_t code = bits & 7;
  return FromBits((bits & 8) << 28 | (code < 2 ? code * (126 << 23) : (code + 252) << 22));
}

enum class ScaleRule : uint8_t { kPow2Amax, kPow2Scale, kPow2Tiny, kLinear, kLinearMin };

// A group's values are stored divided by its scale.
struct Scale {
  float value;
  bool power_of_two;

  // The least power of two that is at least `x`, a positive normal number.
  ATTNPREP_HD static Scale RoundedUp(float x) {
    const uint32_t exponent = (Bits(x) + 0x7FFFFF) >> 23;
    return {FromBits((exponent < 253 ? exponent : 253) << 23), true};
  }

  ATTNPREP_HD static Scale ForE4m3(ScaleRule rule, float amax) {
    if (rule < ScaleRule::kLinear) return PowerOfTwoForE4m3(rule, amax);
    const float scale = fmaxf(amax, rule == ScaleRule::kLinear ? 1e-4f : 0) / kE4m3Max;
    return {fmaxf(scale, 0x1p-126f), false};
  }

  // Multiplying by the rounded 1/448 gives the same power of two as dividing, for 16-bit `amax`.
  ATTNPREP_HD static Scale PowerOfTwoForE4m3(ScaleRule rule, float amax) {
    const float least = rule == ScaleRule::kPow2Amax    ? 1e-4f / kE4m3Max
                        : rule == ScaleRule::kPow2Scale ? 1e-4f
                                                        : 1e-10f / kE4m3Max;
    return RoundedUp(fmaxf(amax * (1 / kE4m3Max), least));
  }

  ATTNPREP_HD static Scale ForE2m1(float amax) {
    return RoundedUp(fmaxf(amax * (1 / kE2m1Max), 0x1p-126f));
  }

  // amax / 6, rounded to the nearest positive e4m3.
  ATTNPREP_HD static Scale E4m3ForE2m1(float amax) {
    const float x = fminf(fmaxf(amax * (1 / kE2m1Max), 0x1p-9f), kE4m3Max);
    // The sum's last place is the step of e4m3 at x.
    const float shift = FromBits(Bits(fmaxf(x, 0x1p-6f)) & 0x7F800000) * 0x1p20f;
    return {(x + shift) - shift, false};
  }

  // These two need a power of two, for which they are exact.
  ATTNPREP_HD float Inverse() const { return FromBits((254u << 23) - Bits(value)); }
  ATTNPREP_HD uint8_t Ue8m0() const { return Bits(value) >> 23; }
};

}  // namespace attnprep::kernels

#endif  // ATTNPREP_KERNELS_COMMON_NUMBERS_H_
