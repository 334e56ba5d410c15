#include "service/model/budget.h"

#include <algorithm>
#include <limits>

#include "absl/strings/str_cat.h"
#include "base/round.h"
#include "kernels/common/step_layout.h"
#include "runtime/chunk_bytes.h"
#include "service/model/pool_rule.h"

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

}  // namespace

absl::Status SplitBudget(uint64_t fixed_bytes, v1::Model& model) {
  v1::ModelSpec& spec = *model.mutable_spec();
  v1::Pool& context = *model.mutable_pools(0);
  uint64_t steps = kernels::kStepSlots;
  const auto other_bytes = [&](uint64_t sequences) {
    uint64_t bytes = fixed_bytes;
    for (int p = 1; p < model.pools_size(); ++p) {
      bytes += TrailingPages(model.pools(p), spec, sequences, steps) * model.pools(p).page_bytes();
    }
    return bytes;
  };
  const auto need = [&](uint64_t sequences, uint64_t context_pages) {
    const uint64_t bytes = other_bytes(sequences) + (1 + context_pages) * context.page_bytes();
    return RoundUp(bytes, kGranule);
  };
  const uint64_t typical_pages = PoolRule::Of(context).Pages(spec.expected_context());
  // After a fork or a truncation, a sequence holds its last page twice.
  const uint64_t longest_pages = PoolRule::Of(context).Pages(spec.max_context()) + 1;

  uint64_t sequences = spec.max_sequences();
  const uint64_t ample = need(sequences, std::max(sequences * typical_pages, longest_pages));
  if (spec.budget_bytes() == 0) spec.set_budget_bytes(ample);
  const uint64_t budget = spec.budget_bytes() / kGranule * kGranule;
  if (budget < ample) steps = kFewestStepsInFlight;
  if (budget < need(1, 1)) {
    return absl::InvalidArgumentError(
        absl::StrCat("budget_bytes is ", spec.budget_bytes(), ", but one short sequence needs ",
                     need(1, 1), ", of which ", fixed_bytes,
                     " are tables and weights; raise it, or lower max_context or "
                     "max_step_tokens"));
  }
  while (sequences > 1 && need(sequences, sequences * typical_pages) > budget) --sequences;

  // Layers with only a window have no view in the context pool, so its pages cost nothing.
  const uint64_t context_pages =
      context.page_bytes() > 0
          ? (budget - other_bytes(sequences)) / context.page_bytes()
          : std::min<uint64_t>(1 + spec.max_sequences() * longest_pages,
                               std::numeric_limits<int32_t>::max() / context.page_tokens());
  for (int p = 0; p < model.pools_size(); ++p) {
    v1::Pool& pool = *model.mutable_pools(p);
    const uint64_t pages = p == 0 ? context_pages : TrailingPages(pool, spec, sequences, steps);
    if (pages > std::numeric_limits<int32_t>::max() / pool.page_tokens()) {
      return absl::InvalidArgumentError(absl::StrCat("budget_bytes is ", spec.budget_bytes(),
                                                     ", which gives pool \"", pool.name(),
                                                     "\" more slots than an int32 index reaches"));
    }
    pool.set_pages(static_cast<uint32_t>(pages));
  }
  return absl::OkStatus();
}

uint64_t WorkspaceBytes(const v1::Model& model) {
  const v1::ModelConfig& config = model.config();
  const uint64_t tokens = model.spec().max_step_tokens();
  const uint64_t context = model.spec().max_context();
  uint64_t most = 0;
  for (const v1::Layer& layer : model.layers()) {
    const uint64_t compressed = layer.ratio() > 1 ? context / layer.ratio() : 0;
    const uint64_t chunk = runtime::ChunkBytes(
        layer, {{"chunk.requests", 1},
                {"chunk.tokens", tokens},
                {"chunk.rows", context},
                {"chunk.keys", config.index_ratio() > 0 ? context / config.index_ratio() : 0},
                {"chunk.window_offset", compressed},
                {"chunk.request_rows", compressed + tokens + config.sliding_window()}});
    most = std::max(most, tokens * layer.token_bytes() + chunk);
  }
  return 2 * most;
}

}  // namespace attnprep::service
