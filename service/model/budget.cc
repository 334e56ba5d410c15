#include "service/model/budget.h"

#include <algorithm>
#include <limits>
#include <ranges>

#include "absl/status/status_macros.h"
#include "absl/strings/str_cat.h"
#include "base/round.h"
#include "kernels/common/step_layout.h"
#include "runtime/chunk_bytes.h"
#include "service/model/pool_rule.h"
#include "service/model/spec.h"

namespace attnprep::service {
namespace {

// CUDA allocates in multiples of this.
constexpr uint64_t kGranule = 2 << 20;

// A budget that is short still lets a step be scheduled while another runs.
constexpr uint64_t kFewestStepsInFlight = 2;

// The most new pages of a window or state pool that one step of `sequences` sequences takes.
uint64_t StepPages(const v1::Pool& pool, const v1::ModelSpec& spec, uint64_t sequences) {
  const PoolRule rule = PoolRule::Of(pool);
  const uint64_t members =
      std::min<uint64_t>({sequences, spec.max_step_sequences(), spec.max_step_tokens()});
  // Each member's first token may open a page. A state pool keeps only a long step's end.
  const uint64_t of_all_tokens = members + (spec.max_step_tokens() - members) / rule.page_tokens();
  const uint64_t each = pool.state()
                            ? std::max(rule.MostNeeded(), rule.Pages(spec.max_draft_tokens()))
                            : rule.Pages(spec.max_context());
  return std::min(of_all_tokens, members * each);
}

// What such a pool needs in all, with page 0.
uint64_t TrailingPages(const v1::Pool& pool, const v1::ModelSpec& spec, uint64_t sequences,
                       uint64_t steps) {
  // Each sequence can go on from its last commit and from the one before.
  const uint64_t points = 2 * sequences + spec.expected_checkpoints();
  return 1 + points * PoolRule::Of(pool).MostNeeded() + steps * StepPages(pool, spec, sequences);
}

// What the slab takes with all pools but the context's.
uint64_t OtherBytes(uint64_t fixed_bytes, const v1::Model& model, uint64_t sequences,
                    uint64_t steps) {
  uint64_t bytes = fixed_bytes;
  for (const v1::Pool& pool : model.pools() | std::views::drop(1)) {
    bytes += TrailingPages(pool, model.spec(), sequences, steps) * pool.page_bytes();
  }
  return bytes;
}

uint64_t Need(uint64_t fixed_bytes, const v1::Model& model, uint64_t sequences, uint64_t steps,
              uint64_t context_pages) {
  return RoundUp(OtherBytes(fixed_bytes, model, sequences, steps) +
                     (1 + context_pages) * model.pools(0).page_bytes(),
                 kGranule);
}

uint64_t TypicalPages(const v1::Model& model) {
  return PoolRule::Of(model.pools(0)).Pages(model.spec().expected_context());
}

// After a fork or a truncation, a sequence holds its last page twice.
uint64_t LongestPages(const v1::Model& model) {
  return PoolRule::Of(model.pools(0)).Pages(model.spec().max_context()) + 1;
}

uint64_t ContextPages(const v1::Model& model) {
  return std::max(model.spec().max_sequences() * TypicalPages(model), LongestPages(model));
}

// What the spec's limits take.
uint64_t Ample(uint64_t fixed_bytes, const v1::Model& model) {
  return Need(fixed_bytes, model, model.spec().max_sequences(), kernels::kStepSlots,
              ContextPages(model));
}

absl::Status CheckBudget(uint64_t fixed_bytes, const v1::Model& model) {
  const uint64_t budget = model.spec().budget_bytes();
  const uint64_t least = Need(fixed_bytes, model, 1, kFewestStepsInFlight, 1);
  if (budget >= least) return absl::OkStatus();
  return absl::InvalidArgumentError(absl::StrCat(
      "budget_bytes is ", budget, ", but one short sequence needs ", least, ", of which ",
      fixed_bytes, " are tables and weights; raise it, or lower max_context or max_step_tokens"));
}

// Layers with only a window have no view in the context pool, so its pages cost nothing.
absl::Status SetPages(uint64_t bytes, const v1::Model& model, v1::Pool& pool) {
  const uint64_t most = std::numeric_limits<int32_t>::max() / pool.page_tokens();
  const uint64_t pages =
      pool.page_bytes() > 0
          ? bytes / pool.page_bytes()
          : std::min(1 + model.spec().max_sequences() * LongestPages(model), most);
  if (pages > most) {
    return absl::InvalidArgumentError(absl::StrCat("budget_bytes is ", model.spec().budget_bytes(),
                                                   ", which gives pool \"", pool.name(),
                                                   "\" more slots than an int32 index reaches"));
  }
  pool.set_pages(static_cast<uint32_t>(pages));
  return absl::OkStatus();
}

}  // namespace

absl::Status SplitBudget(uint64_t fixed_bytes, v1::Model& model) {
  v1::ModelSpec& spec = *model.mutable_spec();
  const uint64_t ample = Ample(fixed_bytes, model);
  if (spec.budget_bytes() == 0) spec.set_budget_bytes(ample);
  ABSL_RETURN_IF_ERROR(CheckBudget(fixed_bytes, model));
  const uint64_t budget = spec.budget_bytes() / kGranule * kGranule;
  const uint64_t steps = budget < ample ? kFewestStepsInFlight : kernels::kStepSlots;
  uint64_t sequences = spec.max_sequences();
  while (sequences > 1 &&
         Need(fixed_bytes, model, sequences, steps, sequences * TypicalPages(model)) > budget) {
    --sequences;
  }
  for (int p = 0; p < model.pools_size(); ++p) {
    v1::Pool& pool = *model.mutable_pools(p);
    const uint64_t bytes = p == 0 ? budget - OtherBytes(fixed_bytes, model, sequences, steps)
                                  : TrailingPages(pool, spec, sequences, steps) * pool.page_bytes();
    ABSL_RETURN_IF_ERROR(SetPages(bytes, model, pool));
  }
  return absl::OkStatus();
}

uint64_t PageExtent(const v1::Pool& pool) {
  return pool.page_stride() > 0 ? RoundUp(pool.page_bytes(), pool.page_stride()) : 0;
}

absl::Status ShareBudget(uint64_t fixed_bytes, v1::Model& model) {
  v1::ModelSpec& spec = *model.mutable_spec();
  if (spec.budget_bytes() == 0) {
    const uint64_t gaps = OtherBytes(0, model, spec.max_sequences(), kernels::kStepSlots) / 4;
    const v1::Pool& context = model.pools(0);
    const uint64_t padding = ContextPages(model) * (PageExtent(context) - context.page_bytes());
    spec.set_budget_bytes(Ample(fixed_bytes + gaps + padding, model));
  }
  ABSL_RETURN_IF_ERROR(CheckBudget(fixed_bytes, model));
  const uint64_t bytes = spec.budget_bytes() / kGranule * kGranule - fixed_bytes;
  for (v1::Pool& pool : *model.mutable_pools()) {
    // Slots are int32, so a huge budget has fewer places for a page.
    while (pool.page_stride() < pool.page_bytes() &&
           bytes / pool.page_stride() >= INT32_MAX / pool.page_tokens()) {
      pool.set_page_stride(2 * pool.page_stride());
    }
  }
  // Readers map a whole stride for a view's last page too.
  model.set_shared_bytes(bytes -
                         std::ranges::max(model.pools(), {}, &v1::Pool::page_stride).page_stride());
  for (v1::Pool& pool : *model.mutable_pools()) {
    const uint64_t places =
        (model.shared_bytes() - PageExtent(pool)) / std::max<uint64_t>(pool.page_stride(), 1) + 1;
    ABSL_RETURN_IF_ERROR(SetPages(places * pool.page_bytes(), model, pool));
  }
  return absl::OkStatus();
}

void FitMaxSequences(v1::Model& model) {
  uint64_t shortest = 0;
  for (const v1::Pool& pool : model.pools()) shortest += pool.page_bytes();
  const uint64_t each = std::max(shortest, 100 * sizeof(int32_t) * LongestPages(model));
  v1::ModelSpec& spec = *model.mutable_spec();
  spec.set_max_sequences(
      std::clamp<uint64_t>(spec.budget_bytes() / each, spec.max_sequences(), kMaxSequences));
}

uint64_t WorkspaceBytes(const v1::Model& model) {
  const v1::ModelConfig& config = model.config();
  const uint64_t tokens = model.spec().max_step_tokens();
  const uint64_t context = model.spec().max_context();
  uint64_t most = 0;
  for (const v1::Layer& layer : model.layers()) {
    const auto rows = [&](uint32_t ratio) { return ratio > 0 ? context / ratio : 0; };
    const uint64_t compressed = rows(layer.compressed_ratio());
    const uint64_t chunk = runtime::ChunkBytes(
        layer, {{"chunk.requests", 1},
                {"chunk.tokens", tokens},
                {"chunk.rows", context},
                {"chunk.keys", rows(layer.index_ratio())},
                {"chunk.window_offset", compressed},
                {"chunk.request_rows", compressed + tokens + config.sliding_window()}});
    most = std::max(most, tokens * layer.token_bytes() + chunk);
  }
  return 2 * most;
}

}  // namespace attnprep::service
