// Signatures of the operations that prepare attention's query, its KV and their RoPE table.
#include <algorithm>
#include <cmath>
#include <numbers>

#include "runtime/ops/fields.h"
#include "runtime/ops/signatures.h"

namespace attnprep::runtime {
namespace {

using kernels::kKvWidth;
using kernels::kRopeWidth;

int32_t PaddedHeads(Checker& c, uint32_t padded_heads, const Size& heads) {
  return padded_heads ? c.InRange("padded_heads", padded_heads, *heads, kMaxHeads) : *heads;
}

// Engines pass a tensor of width 0 for a model without a rotary part.
bool HasRotaryPart(const v1::Tensor& tensor) {
  return Given(tensor) && (tensor.shape().empty() || *tensor.shape().rbegin() != 0);
}

// How far YaRN moves frequency `i` from the original (0) to the stretched one (1).
double YarnRamp(const v1::RopeSpec& spec, int i) {
  const v1::Yarn& yarn = spec.yarn();
  const auto pair_that_turns = [&](double times) {
    return kernels::BuildRopeTable::kPairs *
           std::log(yarn.original_max_positions() / (2 * std::numbers::pi * times)) /
           std::log(spec.base());
  };
  const double fast = pair_that_turns(yarn.beta_fast() ? yarn.beta_fast() : 32);
  const double slow = pair_that_turns(yarn.beta_slow() ? yarn.beta_slow() : 1);
  const double low = std::max(yarn.exact_ramp() ? fast : std::floor(fast), 0.0);
  double high = std::min(yarn.exact_ramp() ? slow : std::ceil(slow), kRopeWidth - 1.0);
  if (high == low) high += 0.001;
  return std::clamp((i - low) / (high - low), 0.0, 1.0);
}

}  // namespace

void Check(const v1::QNormRopeKvInsert& op, Checker& c) {
  Size tokens = Size::Tokens(), heads = Size::Heads();
  kernels::QNormRopeKvInsert p = {};
  const bool has_q = Given(op.q()), has_kv = Given(op.kv());
  c.Require(has_q || has_kv, "q", "is missing, and so is kv");
  const Bound q = has_q ? c.In("q", op.q(), {kBf16, kFp16}, {tokens, heads, kKvWidth}) : Bound{};
  v1::DataType dtype = q.dtype;
  if (has_kv) {
    const Bound kv = has_q ? c.In("kv", op.kv(), {dtype}, {tokens, kKvWidth})
                           : c.In("kv", op.kv(), {kBf16, kFp16}, {tokens, kKvWidth});
    dtype = kv.dtype;
    p.kv = kv.rows();
    p.slots = SlotsIn(c, "slots", op.slots(), tokens);
    if (Given(op.kv_norm_weight())) {
      p.kv_norm_weight = WeightIn(c, "kv_norm_weight", op.kv_norm_weight(), kKvWidth);
    }
  }
  if (has_kv || op.has_view()) {
    p.pages = c.View("view", op.view(), has_kv ? Checker::kInsert : Checker::kGeometry,
                     {v1::PAGE_FORMAT_KV584, v1::PAGE_FORMAT_BF16, v1::PAGE_FORMAT_FP8});
    c.Require(p.pages.width == kKvWidth, "view", "has width %d, but must have 512", p.pages.width);
    RefuseRoundOnce(c, p.pages);
    c.Require(!has_kv || dtype == kBf16 || p.pages.encoding.format != kernels::PageFormat::kBf16,
              "kv",
              "has dtype float16, but the rows of a PAGE_FORMAT_BF16 view are read as bfloat16");
  }
  RopeIn(c, op, Given(op.rope_table()) || Given(op.positions()), tokens, p);
  if (has_q || p.kv_norm_weight.data) p.eps = Epsilon(c, op.eps());
  p.kv_gain = 1 / KvScale(c, op, p.pages);
  p.q_gain = ScaleOr1(c, "q_scale_inv", op.has_q_scale_inv(), op.q_scale_inv());
  c.Require(p.q_gain == 1 || p.fp8(), "q_scale_inv",
            "is %g, but the query is FP8 only beside a PAGE_FORMAT_FP8 view", p.q_gain);
  if (has_q) {
    p.q = q.rows();
    p.padded_heads = PaddedHeads(c, op.padded_heads(), heads);
    p.q_out = c.Out("q_out", op.q_out(), {p.fp8() ? kFp8 : dtype},
                    {tokens, p.padded_heads, kKvWidth}, Checker::kVectors, &q)
                  .rows();
  }
  p.has_kv = has_kv;
  p.tokens = *tokens;
  p.heads = *heads;
  p.half = dtype == kFp16 ? kernels::Half::kFp16 : kernels::Half::kBf16;
  c.CountTokens(*tokens);
  if (p.q_out.data || p.slots.size > 0) c.Emit(p);
}

void Check(const v1::RmsNorm& op, Checker& c) {
  Size tokens = Size::Tokens(), width("columns", kernels::RmsNorm::kMaxWidth);
  kernels::RmsNorm p = {};
  p.x = c.In("x", op.x(), {kBf16}, {tokens, width}).rows();
  c.Require(*width > 0 && *width % 8 == 0, "x", "has %d columns, but must have a multiple of 8",
            *width);
  p.norm = {.weight = WeightIn(c, "weight", op.weight(), *width), .eps = Epsilon(c, op.eps())};
  p.out = c.Out("out", op.out(), {kBf16}, {tokens, width}).rows();
  p.tokens = *tokens;
  p.width = *width;
  c.CountTokens(*tokens);
  if (p.out.data) c.Emit(p);
}

void Check(const v1::MlaInsert& op, Checker& c) {
  Size tokens = Size::Tokens();
  kernels::MlaInsert p = {};
  p.latent = c.In("latent", op.latent(), {kBf16}, {tokens, kKvWidth}).rows();
  const bool rotary = HasRotaryPart(op.k_rope());
  if (rotary) p.k_rope = c.In("k_rope", op.k_rope(), {kBf16}, {tokens, kRopeWidth}).rows();
  p.slots = SlotsIn(c, "slots", op.slots(), tokens);
  p.pages = c.View("view", op.view(), Checker::kInsert,
                   {v1::PAGE_FORMAT_KV656, v1::PAGE_FORMAT_BF16, v1::PAGE_FORMAT_FP8});
  const int width = kKvWidth + (rotary ? kRopeWidth : 0);
  c.Require(p.pages.width == width || p.pages.encoding.format == kernels::PageFormat::kKv656,
            "view", "has width %d, but latent and k_rope have %d", p.pages.width, width);
  p.kv_scale = p.pages.encoding.format == kernels::PageFormat::kFp8 ? KvScale(c, op, p.pages) : 1;
  if (Given(op.norm_weight())) {
    p.norm = {.weight = WeightIn(c, "norm_weight", op.norm_weight(), kKvWidth),
              .eps = Epsilon(c, op.eps())};
  }
  c.Require(rotary || !Given(op.rope_table()), "rope_table",
            "is given, but there is no k_rope to rotate");
  RopeIn(c, op, Given(op.rope_table()), tokens, p);
  if (Given(op.latent_out())) {
    p.latent_out = c.Out("latent_out", op.latent_out(), {kBf16}, {tokens, kKvWidth}).rows();
  }
  if (Given(op.k_rope_out())) {
    c.Require(rotary, "k_rope_out", "is given, but there is no k_rope");
    p.k_rope_out = c.Out("k_rope_out", op.k_rope_out(), {kBf16}, {tokens, kRopeWidth}).rows();
  }
  p.tokens = p.latent_out.data || p.k_rope_out.data ? *tokens : p.slots.size;
  c.CountTokens(*tokens);
  if (p.tokens > 0) c.Emit(p);
}

void Check(const v1::RotateQuery& op, Checker& c) {
  Size tokens = Size::Tokens(), heads = Size::Heads();
  kernels::RotateQuery p = {};
  const Bound q = c.In("q_rope", op.q_rope(), {kBf16}, {tokens, heads, kRopeWidth});
  p.q = q.rows();
  RopeIn(c, op, true, tokens, p);
  p.live = ValidIn(c, op.valid(), tokens);
  p.q_out = c.Out("q_out", op.q_out(), {kBf16}, {tokens, heads, kRopeWidth}, Checker::kVectors, &q)
                .rows();
  p.tokens = *tokens;
  p.heads = *heads;
  c.CountTokens(*tokens);
  if (p.q_out.data) c.Emit(p);
}

void Check(const v1::PackQuery& op, Checker& c) {
  Size tokens = Size::Tokens(), heads = Size::Heads();
  kernels::PackQuery p = {};
  p.q_nope = c.In("q_nope", op.q_nope(), {kBf16}, {tokens, heads, kKvWidth}).rows();
  const bool rotary = HasRotaryPart(op.q_rope());
  if (rotary) p.q_rope = c.In("q_rope", op.q_rope(), {kBf16}, {tokens, heads, kRopeWidth}).rows();
  c.Require(rotary || !Given(op.rope_table()), "rope_table",
            "is given, but there is no q_rope to rotate");
  RopeIn(c, op, Given(op.rope_table()), tokens, p);
  p.live = ValidIn(c, op.valid(), tokens);
  p.fp8 = op.has_q_scale();
  p.scale = ScaleOr1(c, "q_scale", op.has_q_scale(), op.q_scale());
  p.gain = 1 / p.scale;
  if (op.has_view()) {
    const kernels::Pages pages =
        c.View("view", op.view(), Checker::kGeometry,
               {v1::PAGE_FORMAT_KV656, v1::PAGE_FORMAT_BF16, v1::PAGE_FORMAT_FP8});
    p.round_once = p.fp8 && pages.encoding.round_once;
  }
  p.rope_out = rotary || op.pad_rope();
  p.padded_heads = PaddedHeads(c, op.padded_heads(), heads);
  p.q_out = c.Out("q_out", op.q_out(), {p.fp8 ? kFp8 : kBf16},
                  {tokens, p.padded_heads, kKvWidth + (p.rope_out ? kRopeWidth : 0)})
                .rows();
  p.tokens = *tokens;
  p.heads = *heads;
  c.CountTokens(*tokens);
  if (p.q_out.data) c.Emit(p);
}

void Check(const v1::BuildRopeTable& op, Checker& c) {
  const v1::RopeSpec& spec = op.spec();
  const v1::Yarn& yarn = spec.yarn();
  kernels::BuildRopeTable p = {};
  p.positions =
      c.InRange("spec.max_positions", spec.max_positions(), 1, 1 << 24);  // Exact in fp32.
  c.Require(spec.base() > 1 && std::isfinite(spec.base()), "spec.base",
            "is %g, but must be above 1", spec.base());
  if (spec.has_yarn()) {
    c.Require(yarn.factor() >= 1 && std::isfinite(yarn.factor()), "spec.yarn.factor",
              "is %g, but must be at least 1", yarn.factor());
    c.InRange("spec.yarn.original_max_positions", yarn.original_max_positions(), 1, INT32_MAX);
    for (const auto& [field, beta] : {std::pair("spec.yarn.beta_fast", yarn.beta_fast()),
                                      std::pair("spec.yarn.beta_slow", yarn.beta_slow())}) {
      c.Require(beta == 0 || (beta > 1e-9 && beta < 1e9), field,
                "is %g, but must be from 1e-9 to 1e9", beta);
    }
  }
  const auto or_one = [&](const char* field, double value) {
    c.Require(value == 0 || (value > 1e-9 && value < 1e9), field,
              "is %g, but must be from 1e-9 to 1e9", value);
    return value != 0 ? value : 1;
  };
  p.amplitude = or_one("spec.amplitude", spec.amplitude());
  const double stretch = or_one("spec.linear_factor", spec.linear_factor());
  p.out = c.Out("table_out", op.table_out(), {kFp32}, {p.positions, kRopeWidth}).rows();
  if (!c.ok()) return;
  for (int i = 0; i < kernels::BuildRopeTable::kPairs; ++i) {
    const double frequency = std::pow(spec.base(), -2.0 * i / kRopeWidth) / stretch;
    p.frequencies[i] = spec.has_yarn()
                           ? std::lerp(frequency, frequency / yarn.factor(), YarnRamp(spec, i))
                           : frequency;
  }
  c.Emit(p);
}

}  // namespace attnprep::runtime
