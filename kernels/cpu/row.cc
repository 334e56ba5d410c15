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
  Row row(pages.width);
  KvFormats::Visit(pages.encoding.format, [&]<typename F>(F) {
    const int quantized = std::min(F::kQuantized, pages.width);
    for (int i = 0; i < quantized; ++i) {
      float scale = kv_scale;
      if constexpr (F::HasGroups()) scale = F::ScaleType::Decode(*F::ScaleAt(from, i));
      const auto byte = static_cast<uint8_t>(*F::ElementAt(from, i));
      row[i] = (F::IsE4m3() ? FromE4m3(byte) : FromE2m1(byte >> i % 2 * 4)) * scale;
    }
    for (int i = quantized; i < pages.width; ++i)
      row[i] = FromBf16(*reinterpret_cast<const uint16_t*>(F::TailAt(from, i)));
  });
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

template <typename F>
float Row::Encode(ScaleRule rule, RowAddress to) const {
  Scale scale = {1, true};
  for (int i = 0; const float x : values()) {
    if constexpr (F::HasGroups()) {
      if (F::StartsScale(i)) {
        scale = F::ScaleFor(rule, Amax(i, F::kGroup));
        if (!F::kScalesApart || to.scales) *F::ScaleAt(to, i) = F::StoredScale(scale, i);
      }
    }
    if (i >= F::kQuantized) {
      *reinterpret_cast<uint16_t*>(F::TailAt(to, i)) = ToHalf(x, Half::kBf16);
    } else if constexpr (F::IsE4m3()) {
      *F::ElementAt(to, i) = std::byte{ToE4m3(x / scale.value)};
    } else {
      static_assert(std::is_same_v<typename F::Element, E2m1>);
      const std::byte code{ToE2m1(x / scale.value)};
      *F::ElementAt(to, i) = i % 2 ? *F::ElementAt(to, i) | code << 4 : code;
    }
    ++i;
  }
  return scale.value;
}

void Row::Store(std::byte* to, Half half) const {
  for (int i = 0; i < width_; ++i) reinterpret_cast<uint16_t*>(to)[i] = ToHalf(values_[i], half);
}

void Row::StoreE4m3(std::byte* to) const { Encode<Fp8Rows>({}, {to}); }

void Row::StoreKv(const Encoding& encoding, RowAddress to) {
  KvFormats::Visit(encoding.format, [&]<typename F>(F) {
    if (F::HasGroups() && !encoding.round_once) Round();
    Encode<F>(encoding.rule, to);
  });
}

float Row::StoreIndex(const Encoding& encoding, RowAddress to) {
  if (!encoding.round_once) Round();
  if (encoding.hadamard) {
    Hadamard();
    Round();
  }
  float only_scale = 1;
  IndexFormats::Visit(encoding.format, [&]<typename F>(F) {
    const float scale = Encode<F>(encoding.rule, to);
    if (F::kScales == 1) only_scale = scale;
  });
  return only_scale;
}

}  // namespace attnprep::kernels::cpu
