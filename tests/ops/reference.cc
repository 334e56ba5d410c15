#include "tests/ops/reference.h"

#include <bit>
#include <cmath>
#include <cstring>
#include <numeric>

#include "gtest/gtest.h"

namespace attnprep::tests {
namespace {

constexpr v1::DataType kE4m3 = v1::DATA_TYPE_FLOAT8_E4M3, kF32 = v1::DATA_TYPE_FLOAT32;

struct Format {
  int exponent_bits, mantissa_bits;

  int bias() const { return (1 << (exponent_bits - 1)) - 1; }
  uint32_t sign() const { return 1u << (exponent_bits + mantissa_bits); }
  // The distance between neighbouring values near x.
  double Step(double x) const {
    return std::ldexp(1.0, std::max(std::ilogb(x), 1 - bias()) - mantissa_bits);
  }
};

Format FormatOf(v1::DataType dtype) {
  if (dtype == kE4m3) return {4, 3};
  if (dtype == kF32) return {8, 23};
  return dtype == v1::DATA_TYPE_FLOAT16 ? Format{5, 10} : Format{8, 7};
}

uint32_t Word(const uint8_t* at, int bytes) {
  uint32_t word = 0;
  std::memcpy(&word, at, bytes);
  return word;
}

}  // namespace

double ValueOf(v1::DataType dtype, uint32_t code) {
  const Format f = FormatOf(dtype);
  const uint32_t magnitude = code & (f.sign() - 1), one = 1u << f.mantissa_bits;
  const int exponent = magnitude / one;
  double value = std::ldexp(magnitude % one + (exponent ? one : 0),
                            std::max(exponent, 1) - f.bias() - f.mantissa_bits);
  if (dtype == kE4m3 ? magnitude == 0x7F : exponent == 2 * f.bias() + 1)
    value = magnitude % one ? NAN : INFINITY;
  return code & f.sign() ? -value : value;
}

uint32_t CodeOf(v1::DataType dtype, double value) {
  const Format f = FormatOf(dtype);
  if (std::isnan(value)) return f.sign() - 1;
  const uint32_t sign = std::signbit(value) ? f.sign() : 0;
  const double magnitude = std::min<double>(std::abs(value), dtype == kE4m3 ? 448 : INFINITY);
  if (std::isinf(magnitude)) return sign | (2 * f.bias() + 1) << f.mantissa_bits;
  const uint32_t binade = std::max(std::ilogb(magnitude), 1 - f.bias()) + f.bias() - 1;
  return sign | ((binade << f.mantissa_bits) + std::lrint(magnitude / f.Step(magnitude)));
}

Reals Rounded(Reals x, v1::DataType dtype) {
  for (double& value : x) value = ValueOf(dtype, CodeOf(dtype, value));
  return x;
}

double ValueOfE2m1(int code) {
  constexpr double kMagnitudes[] = {0, 0.5, 1, 1.5, 2, 3, 4, 6};
  return code & 8 ? -kMagnitudes[code & 7] : kMagnitudes[code & 7];
}

Reals Slice(const Reals& x, int64_t row, int64_t width) {
  return {x.begin() + row * width, x.begin() + (row + 1) * width};
}

Reals Joined(Reals a, const Reals& b) {
  a.insert(a.end(), b.begin(), b.end());
  return a;
}

Reals Times(Reals x, double gain) {
  for (double& value : x) value *= gain;
  return x;
}

Reals RmsNorm(Reals x, double eps, const Reals& weight) {
  x = Times(x,
            1 / std::sqrt(std::inner_product(x.begin(), x.end(), x.begin(), 0.0) / x.size() + eps));
  for (size_t i = 0; i < weight.size(); ++i) x[i] *= weight[i];
  return x;
}

Reals LayerNorm(Reals x, double eps, const Reals& weight, const Reals& bias) {
  const double mean = std::accumulate(x.begin(), x.end(), 0.0) / x.size();
  for (double& value : x) value -= mean;
  x = RmsNorm(x, eps, weight);
  for (size_t i = 0; i < x.size(); ++i) x[i] += bias[i];
  return x;
}

Reals Rope(Reals x, const Reals& angles, int first, bool split) {
  for (int i = 0; i < 32; ++i) {
    double &a = x[first + (split ? i : 2 * i)], &b = x[first + (split ? i + 32 : 2 * i + 1)];
    std::tie(a, b) =
        std::pair(a * angles[i] - b * angles[32 + i], b * angles[i] + a * angles[32 + i]);
  }
  return x;
}

// By the matrix's definition, and not by butterflies.
Reals Hadamard(const Reals& x) {
  Reals y(x.size());
  const double* in = x.data();
  for (unsigned i = 0, n = x.size(); i < n; ++i) {
    double sum = 0;
    for (unsigned j = 0; j < n; ++j) sum += __builtin_parity(i & j) ? -in[j] : in[j];
    y[i] = sum / std::sqrt(n);
  }
  return y;
}

void Decoded::Add(v1::DataType dtype, uint32_t code, double scale) {
  const double value = ValueOf(dtype, code);
  values.push_back(value * scale);
  errors.push_back(std::isfinite(value) ? FormatOf(dtype).Step(value) / 2 * scale : 0);
}

void Decoded::AddE2m1(int code, double scale) {
  const double value = ValueOfE2m1(code);
  values.push_back(value * scale);
  errors.push_back((std::abs(value) < 2 ? 0.25 : std::abs(value) < 4 ? 0.5 : 1) * scale);
}

void Decoded::AddMxfp4(const uint8_t* codes, const uint8_t* scales) {
  for (int i = 0; i < 128; ++i)
    AddE2m1(codes[i / 2] >> i % 2 * 4, std::ldexp(1.0, scales[i / 32] - 127));
}

RowBytes Locate(const v1::View& view, int64_t slot) {
  const uint64_t page = view.offset() + slot / view.page_rows() * view.page_stride();
  const uint64_t row = slot % view.page_rows();
  const auto split = [&](uint64_t values, uint64_t scales) {
    return RowBytes{page + row * values, values, page + view.page_rows() * values + row * scales,
                    scales};
  };
  const auto whole = [&](uint64_t bytes) {
    return RowBytes{page + row * view.row_stride(), bytes, 0, 0};
  };
  switch (view.format()) {
    case v1::PAGE_FORMAT_KV584:
      return split(576, 8);
    case v1::PAGE_FORMAT_INDEX_FP8:
    case v1::PAGE_FORMAT_INDEX_FP8_PACKED:
      return split(128, 4);
    case v1::PAGE_FORMAT_INDEX_MXFP4:
      return split(64, 4);
    case v1::PAGE_FORMAT_KV656:
      return whole(656);
    case v1::PAGE_FORMAT_KV528:
      return whole(528);
    case v1::PAGE_FORMAT_KV288:
      return whole(288);
    case v1::PAGE_FORMAT_BF16:
      return whole(2 * view.width());
    case v1::PAGE_FORMAT_FP8:
    case v1::PAGE_FORMAT_OPAQUE:
      return whole(view.width());
    case v1::PAGE_FORMAT_STATE:
      return whole(4 * view.width());
    default:
      return whole(6144);
  }
}

Decoded DecodeRow(const v1::View& view, std::span<const uint8_t> slab, int64_t slot) {
  const RowBytes at = Locate(view, slot);
  const uint8_t *values = &slab[at.values_at], *scales = &slab[at.scales_at];
  Decoded row;
  const auto add_wide = [&](const uint8_t* from, uint64_t n, v1::DataType dtype, int bytes) {
    for (uint64_t i = 0; i < n; ++i) row.Add(dtype, Word(from + i * bytes, bytes));
  };
  switch (view.format()) {
    case v1::PAGE_FORMAT_KV584:
      for (int i = 0; i < 448; ++i)
        row.Add(kE4m3, values[i], std::ldexp(1.0, scales[i / 64] - 127));
      add_wide(values + 448, 64, v1::DATA_TYPE_BFLOAT16, 2);
      break;
    case v1::PAGE_FORMAT_KV656:
      for (int i = 0; i < 512; ++i)
        row.Add(kE4m3, values[i], ValueOf(kF32, Word(values + 512 + i / 128 * 4, 4)));
      add_wide(values + 528, 64, v1::DATA_TYPE_BFLOAT16, 2);
      break;
    case v1::PAGE_FORMAT_INDEX_FP8:
      for (int i = 0; i < 128; ++i) row.Add(kE4m3, values[i], ValueOf(kF32, Word(scales, 4)));
      break;
    case v1::PAGE_FORMAT_INDEX_FP8_PACKED:
      for (int i = 0; i < 128; ++i)
        row.Add(kE4m3, values[i], std::ldexp(1.0, scales[i / 32] - 127));
      break;
    case v1::PAGE_FORMAT_KV528:
      for (int i = 0; i < 512; ++i)
        row.Add(kE4m3, values[i], std::ldexp(1.0, values[512 + i / 32] - 127));
      break;
    case v1::PAGE_FORMAT_KV288:
      for (int i = 0; i < 512; ++i)
        row.AddE2m1(values[i / 2] >> i % 2 * 4, ValueOf(kE4m3, values[256 + i / 16]));
      break;
    case v1::PAGE_FORMAT_INDEX_MXFP4:
      row.AddMxfp4(values, scales);
      break;
    case v1::PAGE_FORMAT_BF16:
      add_wide(values, at.values / 2, v1::DATA_TYPE_BFLOAT16, 2);
      break;
    case v1::PAGE_FORMAT_FP8:
      add_wide(values, at.values, kE4m3, 1);
      break;
    default:
      add_wide(values, at.values / 4, kF32, 4);
  }
  return row;
}

void ExpectNear(const Decoded& got, const Reals& want, double slack) {
  ASSERT_EQ(got.values.size(), want.size());
  for (size_t i = 0; i < want.size(); ++i) {
    if (std::abs(got.values[i] - want[i]) <= got.errors[i] + slack * (1 + std::abs(want[i])))
      continue;
    FAIL() << "value " << i << " is " << got.values[i] << " +- " << got.errors[i] << ", not "
           << want[i];
  }
}

}  // namespace attnprep::tests
