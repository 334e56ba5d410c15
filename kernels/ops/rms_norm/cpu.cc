#include "kernels/ops/rms_norm/op.h"

namespace attnprep::kernels::cpu {

void Run(const RmsNorm& p, const Context&) {
  for (int32_t t = 0; t < p.tokens; ++t) {
    const Floats x = {p.x.At(t), true};
    double squares = 0;
    for (int i = 0; i < p.width; ++i) squares += double{x[i]} * x[i];
    const float gain = 1 / sqrtf(static_cast<float>(squares) / p.width + p.norm.eps);
    for (int i = 0; i < p.width; ++i)
      p.out.At<uint16_t>(t)[i] = ToHalf(x[i] * gain * p.norm.weight[i], Half::kBf16);
  }
}

}  // namespace attnprep::kernels::cpu
