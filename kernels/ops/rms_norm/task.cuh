#ifndef ATTNPREP_KERNELS_OPS_RMS_NORM_TASK_CUH_
#define ATTNPREP_KERNELS_OPS_RMS_NORM_TASK_CUH_

#include "kernels/cuda/specialized.cuh"
#include "kernels/cuda/vec8.cuh"
#include "kernels/ops/rms_norm/op.h"

namespace attnprep::kernels::cuda {

// One block for each token. A thread holds up to kVecs Vec8s, a block's width apart.
struct RmsNormTask : Task<RmsNorm> {
  static constexpr int kVecs = RmsNorm::kMaxWidth / kVecWidth / kThreads;

  float inverse_width = 0;

  RmsNormTask() = default;
  explicit RmsNormTask(const Params& params)
      : Task{.blocks = static_cast<uint32_t>(params.padded_tokens), .p = params},
        inverse_width(1.0f / p.width) {}

  ATTNPREP_HD void Assume(Assumptions& assumptions) {
    assumptions.Is(p.norm.weight.bf16, true);
    assumptions.Is(p.layout, RmsNorm::ScaleLayout::kNone);
  }

  ATTNPREP_DEVICE void Run(const Context&, uint32_t token) const {
    const auto column = [](int i) {
      return static_cast<int>(i * kThreads + threadIdx.x) * kVecWidth;
    };
    const bool fp8 = p.layout != RmsNorm::ScaleLayout::kNone;
    const int32_t width = fp8 && token >= p.tokens ? 0 : p.width;
    uint4 packed[kVecs] = {};
    Loaded4 weights[kVecs][2];
#pragma unroll
    for (int i = 0; i < kVecs; ++i) {
      if (column(i) >= width) continue;
      packed[i] = Read<uint4>(p.x.At<uint16_t>(token) + column(i));
      weights[i][0] = {p.norm.weight, column(i)};
      weights[i][1] = {p.norm.weight, column(i) + 4};
    }
    float squares[kVecs] = {};
#pragma unroll
    for (int i = 0; i < kVecs; ++i) {
      const Vec8 x = Vec8::Unpack(packed[i]);
#pragma unroll
      for (const float value : x.v) squares[i] = fmaf(value, value, squares[i]);
    }
    static_assert(kVecs == 2);
    const float gain = rsqrtf(SumOverBlock(squares[0] + squares[1]) * inverse_width + p.norm.eps);
#pragma unroll
    for (int i = 0; i < kVecs; ++i) {
      const bool bf16 = p.norm.weight.bf16;
      const Vec8 weight = Vec8::Join(weights[i][0].Get(bf16), weights[i][1].Get(bf16));
      Vec8 x = Vec8::Unpack(packed[i]).Times(gain);
#pragma unroll
      for (int j = 0; j < kVecWidth; ++j) x.v[j] *= weight.v[j];
      if (fp8) {
        StoreFp8(token, column(i), column(i) < width, Vec8::Unpack(x.Pack()));
      } else if (column(i) < width) {
        Write(p.out.At<uint16_t>(token) + column(i), x.Pack());
      }
    }
  }

 private:
  ATTNPREP_DEVICE void StoreFp8(uint32_t token, int column, bool within, const Vec8& y) const {
    const float amax = y.Amax();
    const Scale scale = RmsNorm::ScaleFor(p.group() == 32 ? MaxOver<32 / kVecWidth>(amax)
                                                          : MaxOver<128 / kVecWidth>(amax));
    if (within) Write(p.out.At(token) + column, y.Times(scale.Inverse()).ToE4m3());
    if (column < p.padded_width && (column & (p.group() - 1)) == 0)
      p.StoreScale(token, column, scale);
  }

  ATTNPREP_DEVICE static float SumOverBlock(float x) {
    static_assert(kThreads == 4 * kWarpLanes);
    __shared__ float sums[4];
    x = SumOver<kWarpLanes>(x);
    if (Lane() == 0) sums[Warp()] = x;
    __syncthreads();
    return (sums[0] + sums[1]) + (sums[2] + sums[3]);
  }
};

}  // namespace attnprep::kernels::cuda

#endif  // ATTNPREP_KERNELS_OPS_RMS_NORM_TASK_CUH_
