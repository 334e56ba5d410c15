#include <algorithm>
#include <vector>

#include "kernels/ops/rms_norm/op.h"

namespace attnprep::kernels::cpu {
namespace {

void Normalize(const RmsNorm& p, int32_t t, uint16_t* y) {
  const Floats x = {p.x.At(t), true};
  double squares = 0;
  for (int i = 0; i < p.width; ++i) squares += double{x[i]} * x[i];
  const float gain = 1 / sqrtf(static_cast<float>(squares) / p.width + p.norm.eps);
  for (int i = 0; i < p.width; ++i) y[i] = ToHalf(x[i] * gain * p.norm.weight[i], Half::kBf16);
}

void NormalizeToFp8(const RmsNorm& p, int32_t t) {
  std::vector<uint16_t> y(p.padded_width);
  if (t < p.tokens) Normalize(p, t, y.data());
  for (int first = 0; first < p.padded_width; first += p.group()) {
    float amax = 0;
    for (int i = first; i < first + p.group(); ++i) amax = std::max(amax, fabsf(FromBf16(y[i])));
    const Scale scale = RmsNorm::ScaleFor(amax);
    p.StoreScale(t, first, scale);
    for (int i = first; t < p.tokens && i < std::min(first + p.group(), p.width); ++i)
      p.out.At<uint8_t>(t)[i] = ToE4m3(FromBf16(y[i]) * scale.Inverse());
  }
}

}  // namespace

void Run(const RmsNorm& p, const Context&) {
  for (int32_t t = 0; t < p.padded_tokens; ++t) {
    p.layout == RmsNorm::ScaleLayout::kNone ? Normalize(p, t, p.out.At<uint16_t>(t))
                                            : NormalizeToFp8(p, t);
  }
}

}  // namespace attnprep::kernels::cpu
