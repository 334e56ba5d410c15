#include "kernels/cuda/encode.cuh"
#include "kernels/ops/compress/groups.cuh"
#include "kernels/ops/compress_latent/op.h"

namespace attnprep::kernels::cuda {
namespace {

// One warp for each token, and then those that save state.
template <int kRatio>
struct CompressLatentTask : Task<CompressLatent> {
  static constexpr int kRegisters = kRatio == 1 ? 64 : 96;  // For two tokens' values and scores.

  RowSaver saver;

  explicit CompressLatentTask(const Params& params)
      : Task{.prefetch_warps = PrefetchWarps(params.groups.tokens), .p = params},
        saver(kRatio > 1 ? RowSaver(p.groups) : RowSaver()) {
    blocks = BlocksOfWarps(p.groups.tokens + saver.warps());
  }

  ATTNPREP_HD void Assume(Assumptions& assumptions) {
    AssumeGroups(p.groups, kRatio, false, assumptions);
    assumptions.Fp32(p.rope);
    assumptions.Is(p.norm.weight.bf16, true);
    if (kRatio == 1) assumptions.Is(p.groups.stamps, nullptr);
  }

  ATTNPREP_DEVICE void PrefetchFor(int32_t t) const {
    const Token token = TokenToPrefetch(p.groups, t);
    if (t == 0) PrefetchFloats(p.norm.weight, kKvWidth);
    if (!p.groups.Emits(token)) return;
    PrefetchAngles(p.rope, token.position - (p.groups.ratio - 1));
    PrefetchSaved(p.groups, token, kRatio - 1);
  }

  ATTNPREP_DEVICE void Run(const Context& context, uint32_t block) const {
    const int32_t warp = GridWarp(block);
    if (warp < p.groups.tokens) return Emit(warp, context);
    if (kRatio > 1) saver.Run(p, context, warp - p.groups.tokens);
  }

 private:
  ATTNPREP_DEVICE static KvRow Load(const float* from) {
    const auto half = [&](int i) {
      const float* at = from + KvRow::Column(i);
      return Vec8::Join(Read<float4>(at), Read<float4>(at + 4));
    };
    return {{half(0), half(1)}};
  }

  ATTNPREP_DEVICE void Emit(int32_t t, const Context& context) const {
    // Its own row loads while the token finds out whether it emits, or else serves the next token.
    const float* own = p.kv_score.At<float>(t);
    KvRow row = Load(own);
    const KvRow scores = kRatio > 1 ? Load(own + kKvWidth) : KvRow{};
    if (kRatio > 1 && p.groups.tokens > kFewTokens) PrefetchRun(t, p.groups);
    const CompressLatent::Work work = p.WorkOf(t, context, Lane() == 0);
    // An abort can come between two lanes' looks, and the row needs all of them.
    if (!__all_sync(kAllLanes, work.to.values != nullptr))
      return KvRow::Packed{}.Store(p.latent_out.At(t));
    if (kRatio > 1 && work.earlier) {
      const KvRow first = Load(work.earlier), first_scores = Load(work.earlier + kKvWidth);
      KvRow::Each([&](int i) {
        row.at(i) =
            CompressLatent::Pooled(first.at(i), first_scores.at(i), row.at(i), scores.at(i));
      });
    }
    const KvRow::Weights weight(p.norm.weight);
    const Angles angles = KvRow::LoadAngles(p.rope, work.position);
    const bool finite = row.RmsNorm(p.norm.eps);
    row.Multiply(weight.Get());
    row.Round();
    row.Pack().Store(p.latent_out.At(t));
    context.CountIf(!(row.Finite() & finite) & (Lane() == 0), Fault::kNonFinite);
    row.RotateTail(angles);
    CompressedLatentFormats::Visit(p.pages.encoding.format, [&]<typename F>(F) {
      if (F::kViewScale) row.Round();
      const auto view_scaled = [&](const Vec8& vec) { return vec.Times(p.kv_gain); };
      Encode<F>(row, p.pages.encoding.rule, view_scaled, work.to);
    });
  }
};

}  // namespace

int Launch(const CompressLatent& p, const LaunchTarget& to) {
  return p.groups.ratio == 1 ? LaunchSpecializedOrGeneral(to, CompressLatentTask<1>(p))
                             : LaunchSpecializedOrGeneral(to, CompressLatentTask<2>(p));
}

}  // namespace attnprep::kernels::cuda
