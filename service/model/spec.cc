#include "service/model/spec.h"

#include <algorithm>
#include <string>
#include <string_view>
#include <vector>

#include "absl/status/status_macros.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "base/text.h"
#include "runtime/ops/view.h"
#include "service/model/config.h"
#include "service/model/config_keys.h"
#include "service/model/family.h"

namespace attnprep::service {
namespace {

constexpr uint32_t kMaxStepSequences = 4096;
constexpr uint32_t kMaxStepTokens = 1 << 20;
constexpr uint64_t kMaxBudget = uint64_t{1} << 39;

absl::StatusOr<v1::ModelConfig> ReadSource(const v1::ModelSpec& spec) {
  if (!spec.has_preset() && !spec.has_config_json()) {
    return absl::InvalidArgumentError("preset or config_json must be set");
  }
  absl::StatusOr<v1::ModelConfig> config =
      spec.has_preset() ? PresetConfig(spec.preset()) : ParseModelConfig(spec.config_json());
  ABSL_RETURN_IF_ERROR(Prefixed(spec.has_preset() ? "preset " : "config_json ", config.status()));
  return config;
}

// The first of `offered` is the default.
absl::StatusOr<v1::PageFormat> ChooseFormat(std::string_view field, v1::PageFormat given,
                                            std::string_view model_type,
                                            absl::Span<const v1::PageFormat> offered) {
  if (given == v1::PAGE_FORMAT_UNSPECIFIED) return offered[0];
  if (std::ranges::count(offered, given) > 0) return given;
  const auto name = [](std::string* out, v1::PageFormat format) {
    *out += v1::PageFormat_Name(format);
  };
  return absl::InvalidArgumentError(absl::StrCat(field, " is ", v1::PageFormat_Name(given),
                                                 ", but ", model_type, " takes ",
                                                 absl::StrJoin(offered, " or ", name)));
}

absl::Status CompleteFormats(const v1::ModelConfig& config, v1::ModelSpec& spec) {
  const Family& family = FamilyOf(config);
  ABSL_ASSIGN_OR_RETURN(
      const v1::PageFormat kv,
      ChooseFormat("kv_format", spec.kv_format(), config.model_type(), family.kv_formats));
  spec.set_kv_format(kv);
  ABSL_ASSIGN_OR_RETURN(const v1::PageFormat index,
                        ChooseFormat("index_format", spec.index_format(), config.model_type(),
                                     {v1::PAGE_FORMAT_INDEX_FP8, v1::PAGE_FORMAT_INDEX_FP8_PACKED,
                                      v1::PAGE_FORMAT_INDEX_MXFP4}));
  spec.set_index_format(index);
  if (!spec.has_hadamard()) spec.set_hadamard(family.hadamard);

  // The defaults of these two stay unset, as they are in stored specs.
  std::vector beside = {kv};
  for (const Family::Mixed& mixed : family.mixed_formats) {
    if (mixed.kv == kv) beside.push_back(mixed.compressed);
  }
  const std::string with = absl::StrCat(config.model_type(), " with ", v1::PageFormat_Name(kv));
  ABSL_RETURN_IF_ERROR(
      ChooseFormat("compressed_format", spec.compressed_format(), with, beside).status());
  if (spec.compressed_format() == kv) spec.clear_compressed_format();
  if (spec.page_tokens() != 0 && std::ranges::count(family.page_tokens, spec.page_tokens()) == 0) {
    return absl::InvalidArgumentError(absl::StrCat("page_tokens is ", spec.page_tokens(), ", but ",
                                                   config.model_type(), " takes ",
                                                   absl::StrJoin(family.page_tokens, " or ")));
  }
  if (spec.page_tokens() == family.page_tokens[0]) spec.clear_page_tokens();
  return absl::OkStatus();
}

// Settles the attention that is not causal, or refuses it. The spec has its layers.
absl::Status CompleteTwoWay(v1::ModelConfig& config, v1::ModelSpec& spec) {
  const bool drafts =
      config.dspark() && spec.first_layer() + spec.layer_count() > config.num_hidden_layers();
  if (!config.vision() && !drafts) {
    spec.clear_causal_only();  // It changes nothing, so open_existing must not tell it apart.
    return absl::OkStatus();
  }
  if (spec.causal_only()) return absl::OkStatus();
  if (config.vision()) {
    return absl::InvalidArgumentError(
        "config_json is a vision checkpoint's, in which an image's tokens see each other both "
        "ways, but the layer calls are causal; set causal_only to serve text alone");
  }
  if (config.sliding_window() == 0) {
    return absl::InvalidArgumentError(
        absl::StrCat("first_layer and layer_count reach DSpark's draft layers, which need a "
                     "sliding window, but ",
                     config.model_type(), " has none; take only the first ",
                     config.num_hidden_layers(), " layers"));
  }
  config.set_block_window(true);
  return absl::OkStatus();
}

absl::Status CheckRecurrentState(const v1::ModelConfig& config, uint32_t bytes) {
  if (bytes == 0) return absl::OkStatus();
  if (std::ranges::count(config.layer_types(), v1::LAYER_TYPE_UNSPECIFIED) == 0) {
    return absl::InvalidArgumentError(
        "recurrent_state_bytes is set, but the model has no layer with linear attention");
  }
  v1::View view;
  view.set_format(v1::PAGE_FORMAT_OPAQUE);
  view.set_width(bytes);
  view.set_page_rows(1);
  view.set_pages(1);
  return Prefixed("recurrent_state_bytes: ", runtime::CompleteView(view).status());
}

// Users add YaRN to go past max_position_embeddings, and often leave that key as it was.
uint32_t LongestContext(const v1::ModelConfig& config) {
  const v1::RopeSpec& rope = config.has_compress_rope() ? config.compress_rope() : config.rope();
  const double stretched = rope.yarn().factor() * rope.yarn().original_max_positions();
  return static_cast<uint32_t>(
      std::clamp<double>(stretched, config.max_position_embeddings(), kMaxPositions));
}

}  // namespace

absl::StatusOr<v1::Model> CompleteSpec(const v1::ModelSpec& given) {
  v1::Model model;
  ABSL_ASSIGN_OR_RETURN(*model.mutable_config(), ReadSource(given));
  const v1::ModelConfig& config = model.config();
  v1::ModelSpec& spec = *model.mutable_spec() = given;
  spec.clear_source();
  spec.DiscardUnknownFields();
  ABSL_RETURN_IF_ERROR(CompleteFormats(config, spec));
  ABSL_RETURN_IF_ERROR(CheckRecurrentState(config, spec.recurrent_state_bytes()));

  absl::Status status;  // Of the first value outside its range.
  const auto complete = [&](std::string_view field, uint32_t value, uint32_t fallback,
                            uint32_t least, uint32_t most) {
    if (value == 0) return fallback;
    if (value >= least && value <= most) return value;
    status.Update(absl::InvalidArgumentError(
        absl::StrCat(field, " is ", value, ", but must be from ", least, " to ", most)));
    return fallback;
  };
  const uint32_t heads = config.num_attention_heads();
  spec.set_tensor_parallel_size(
      complete("tensor_parallel_size", spec.tensor_parallel_size(), 1, 1, heads));
  if (heads % spec.tensor_parallel_size() != 0) {
    return absl::InvalidArgumentError(
        absl::StrCat("tensor_parallel_size is ", spec.tensor_parallel_size(),
                     ", which does not divide the model's ", heads, " heads"));
  }
  model.set_heads(heads / spec.tensor_parallel_size());
  // FlashMLA, which reads the packed formats, takes 64 or 128 heads.
  const bool flat =
      spec.kv_format() == v1::PAGE_FORMAT_BF16 || spec.kv_format() == v1::PAGE_FORMAT_FP8;
  spec.set_padded_heads(complete("padded_heads", spec.padded_heads(),
                                 flat ? model.heads() : (model.heads() + 63) / 64 * 64,
                                 model.heads(), 1024));

  const uint32_t layers = config.layer_types_size();
  const uint32_t first = complete("first_layer", spec.first_layer(), 0, 0, layers - 1);
  const uint32_t end = first < config.num_hidden_layers() ? config.num_hidden_layers() : layers;
  spec.set_layer_count(complete("layer_count", spec.layer_count(), end - first, 1, layers - first));

  status.Update(CompleteTwoWay(*model.mutable_config(), spec));

  spec.set_max_context(complete("max_context", spec.max_context(), config.max_position_embeddings(),
                                1, LongestContext(config)));
  spec.set_expected_context(complete("expected_context", spec.expected_context(),
                                     std::min(8192U, spec.max_context()), 1, spec.max_context()));
  spec.set_max_sequences(complete("max_sequences", spec.max_sequences(), 256, 1, kMaxSequences));
  spec.set_max_step_sequences(complete("max_step_sequences", spec.max_step_sequences(),
                                       std::min(512U, spec.max_sequences()), 1, kMaxStepSequences));
  spec.set_max_step_tokens(
      complete("max_step_tokens", spec.max_step_tokens(), 8192, 1, kMaxStepTokens));
  complete("max_draft_tokens", spec.max_draft_tokens(), 0, 0, kMaxDraftTokens);
  complete("expected_checkpoints", spec.expected_checkpoints(), 0, 0, kMaxSequences);
  if (spec.budget_bytes() > kMaxBudget) {
    status.Update(absl::InvalidArgumentError(
        absl::StrCat("budget_bytes is ", spec.budget_bytes(), ", but the limit is ", kMaxBudget)));
  }
  ABSL_RETURN_IF_ERROR(status);
  return model;
}

}  // namespace attnprep::service
