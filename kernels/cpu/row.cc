#include "kernels/cpu/row.h"

#include <algorithm>

namespace attnprep::kernels::cpu {

Row Row::Load(const std::byte* from, int width, Half half) {
  Row row(width);
  for (int i = 0; i < width; ++i)
    row[i] = FromHalf(reinterpret_cast<const uint16_t*>(from)[i], half);
  return row;
}

Row Row::Decode(const Pages& pages, RowAddress from, float kv_scale) {
  const PageFormat format = pages.encoding.format;
  if (format == PageFormat::kBf16) return Load(from.values, pages.width);
  const bool kv584 = format == PageFormat::kKv584, kv656 = format == PageFormat::kKv656;
  Row row(kv584 ? Kv584::kQuantized : kv656 ? kKvWidth : pages.width);
  for (int i = 0; i < row.width_; ++i) {
    float scale = kv_scale;
    if (kv584) scale = FromUe8m0(static_cast<uint8_t>(from.scales[i / Kv584::kGroup]));
    if (kv656) scale = Floats{from.values + Kv656::kScalesAt}[i / Kv656::kGroup];
    row[i] = FromE4m3(static_cast<uint8_t>(from.values[i])) * scale;
  }
  if (kv584) row.Append(Load(from.values + Kv584::kQuantized, kRopeWidth));
  if (kv656) row.Append(Load(from.values + Kv656::kRopeAt, kRopeWidth));
  return row;
}

bool Row::Finite() const { return std::ranges::all_of(values(), IsFinite); }

void Row::Append(const Row& tail) {
  std::ranges::copy(tail.values(), values_.begin() + width_);
  width_ += tail.width_;
}

void Row::Multiply(float gain) {
  for (float& x : values()) x *= gain;
}

void Row::Divide(float divisor) {
  for (float& x : values()) x /= divisor;
}

void Row::Round(Half half) {
  for (float& x : values()) x = FromHalf(ToHalf(x, half), half);
}

bool Row::RmsNorm(float eps, const Floats& weight) {
  double sum = 0;
  for (float x : values()) sum += double{x} * x;
  const float squares = sum;
  Multiply(1 / sqrtf(squares / width_ + eps));
  for (int i = 0; weight.data && i < width_; ++i) values_[i] *= weight[i];
  return IsFinite(squares);
}

void Row::LayerNorm(const Norm& norm) {
  double sum = 0;
  for (float x : values()) sum += x;
  const float mean = sum / width_;
  for (float& x : values()) x -= mean;
  RmsNorm(norm.eps);
  for (int i = 0; i < width_; ++i) values_[i] = fmaf(values_[i], norm.weight[i], norm.bias[i]);
}

void Row::Rotate(const RopeTable& table, int64_t position, Rotation rotation) {
  if (!table.data) return;
  constexpr int kPairs = kRopeWidth / 2;
  const Floats angles = table.At(position);
  float* x = &values_[rotation == Rotation::kLastAdjacent ? width_ - kRopeWidth : 0];
  const bool split = rotation == Rotation::kFirstSplit;
  for (int i = 0; i < kPairs; ++i) {
    RotatePair(x[split ? i : 2 * i], x[split ? i + kPairs : 2 * i + 1], angles[i],
               angles[kPairs + i]);
  }
}

void Row::Hadamard() {
  for (int stride = 1; stride < width_; stride *= 2) {
    for (int i = 0; i < width_; ++i) {
      if (i & stride) continue;
      const float a = values_[i], b = values_[i + stride];
      values_[i] = a + b;
      values_[i + stride] = a - b;
    }
  }
  Multiply(kHadamardGain);
}

float Row::Amax(int first, int count) const {
  float amax = 0;
  for (float x : values().subspan(first, count)) amax = std::max(amax, fabsf(x));
  return amax;
}

Scale Row::QuantizeGroup(ScaleRule rule, int first, int count, std::byte* values) const {
  const Scale scale = Scale::ForE4m3(rule, Amax(first, count));
  for (int i = first; i < first + count; ++i)
    values[i] = std::byte{ToE4m3(values_[i] / scale.value)};
  return scale;
}

void Row::StoreTail(int first, std::byte* to, Half half) const {
  for (int i = first; i < width_; ++i) {
    reinterpret_cast<uint16_t*>(to)[i - first] = ToHalf(values_[i], half);
  }
}

void Row::Store(std::byte* to, Half half) const { StoreTail(0, to, half); }

void Row::StoreE4m3(std::byte* to) const {
  for (float x : values()) *to++ = std::byte{ToE4m3(x)};
}

void Row::StoreKv(const Encoding& encoding, RowAddress to) {
  if (encoding.format == PageFormat::kFp8) return StoreE4m3(to.values);
  if (encoding.format == PageFormat::kBf16) return Store(to.values);
  if (!encoding.round_once) Round();
  if (encoding.format == PageFormat::kKv584) {
    std::memset(to.scales, 0, Kv584::kScaleBytes);
    for (int g = 0; g < Kv584::kQuantized / Kv584::kGroup; ++g) {
      const Scale scale = QuantizeGroup(encoding.rule, g * Kv584::kGroup, Kv584::kGroup, to.values);
      to.scales[g] = std::byte{scale.Ue8m0()};
    }
    return StoreTail(Kv584::kQuantized, to.values + Kv584::kQuantized);
  }
  auto* scales = reinterpret_cast<float*>(to.values + Kv656::kScalesAt);
  for (int g = 0; g < kKvWidth / Kv656::kGroup; ++g) {
    scales[g] = QuantizeGroup(encoding.rule, g * Kv656::kGroup, Kv656::kGroup, to.values).value;
  }
  StoreTail(kKvWidth, to.values + Kv656::kRopeAt);
}

float Row::StoreIndex(const Encoding& encoding, RowAddress to) {
  if (!encoding.round_once) Round();
  if (encoding.hadamard) {
    Hadamard();
    Round();
  }
  if (encoding.format == PageFormat::kIndexFp8) {
    const float scale = QuantizeGroup(encoding.rule, 0, width_, to.values).value;
    if (to.scales) *reinterpret_cast<float*>(to.scales) = scale;
    return scale;
  }
  for (int first = 0; first < width_; first += kMxGroup) {
    const Scale scale = Scale::ForE2m1(Amax(first, kMxGroup));
    to.scales[first / kMxGroup] = std::byte{scale.Ue8m0()};
    for (int i = first; i < first + kMxGroup; i += 2) {
      to.values[i / 2] = static_cast<std::byte>(ToE2m1(values_[i] / scale.value) |
                                                ToE2m1(values_[i + 1] / scale.value) << 4);
    }
  }
  return 1;
}

}  // namespace attnprep::kernels::cpu
