#include "service/model/config_keys.h"

#include <algorithm>
#include <cmath>
#include <limits>
#include <set>

#include "absl/container/flat_hash_set.h"
#include "absl/log/check.h"
#include "absl/strings/ascii.h"
#include "absl/strings/escaping.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "absl/strings/str_replace.h"
#include "absl/strings/str_split.h"
#include "service/model/family.h"

namespace attnprep::service {
namespace {

using Json = nlohmann::json;

// Far more than the values below those keys in any model's file.
constexpr int kMaxKeptValues = 20'000;
// Python writes Infinity and NaN, which are not JSON. They become this, which no key accepts.
constexpr double kNotFinite = 9e307;

// Whether it is one of the keys that are read, at any depth.
bool BearsOnAttention(std::string_view key) {
  constexpr std::string_view kShared =
      "attention_factor beta_fast beta_slow compress compress_rope_theta dsa_config "
      "dspark_block_size dspark_target_layer_ids factor head_dim index_head_dim index_n_heads "
      "index_skip_topk_offset index_source_layer_ids index_topk index_topk_freq index_topk_pattern "
      "indexer_types is_causal kv_lora_rank kv_source_layer_ids layer_types llama_4_scaling main "
      "max_position_embeddings model_type mscale mscale_all_dim n_mtp_layers num_attention_heads "
      "num_hidden_layers num_nextn_predict_layers original_max_position_embeddings "
      "partial_rotary_factor per_layer_config qk_nope_head_dim qk_rope_head_dim rms_norm_eps "
      "rope_parameters rope_scaling rope_theta rope_type sliding_window text_config truncate type";
  static const absl::flat_hash_set<std::string_view> kKeys = [&] {
    absl::flat_hash_set<std::string_view> all = absl::StrSplit(kShared, ' ');
    for (const Family& family : Families()) {
      for (const std::string_view own : absl::StrSplit(family.keys, ' ', absl::SkipEmpty()))
        all.insert(own);
    }
    return all;
  }();
  return kKeys.contains(key);
}

// A scalar as it is written in JSON. Containers may be nested too deeply to print.
std::string Show(const Json& value) {
  if (value.is_structured()) return absl::StrCat("an ", value.type_name());
  if (value.is_number() && std::abs(value.get<double>()) == kNotFinite) return "not finite";
  return value.dump(-1, ' ', /*ensure_ascii=*/true).substr(0, 64);
}

}  // namespace

absl::StatusOr<Json> ParseConfigFile(std::string_view text) {
  constexpr int kNone = std::numeric_limits<int>::max();
  int skipped_depth = kNone;  // That of the key whose value is being passed over.
  int kept = 0;
  const auto keep = [&](int depth, Json::parse_event_t event, const Json& value) {
    if (depth > skipped_depth) return false;
    if (event == Json::parse_event_t::key) {
      const auto& key = value.get_ref<const std::string&>();
      const bool layer_number = depth > 1 && std::ranges::all_of(key, absl::ascii_isdigit);
      skipped_depth = layer_number || BearsOnAttention(key) ? kNone : depth;
    } else if (depth < skipped_depth) {
      skipped_depth = kNone;
    }
    return skipped_depth == kNone && ++kept <= kMaxKeptValues;
  };
  // Within strings this changes only names that nothing here compares.
  const std::string number = Json(kNotFinite).dump();
  const std::string json = absl::StrReplaceAll(text, {{"Infinity", number}, {"NaN", number}});
  Json root;
  try {
    root = Json::parse(json, keep, /*allow_exceptions=*/true, /*ignore_comments=*/true);
  } catch (const Json::exception& error) {
    return absl::InvalidArgumentError(absl::StrCat(
        "is not JSON in UTF-8: ", absl::CHexEscape(std::string_view(error.what()).substr(0, 256))));
  }
  if (kept > kMaxKeptValues) {
    return absl::InvalidArgumentError(
        absl::StrCat("has over ", kMaxKeptValues, " values in the keys that describe attention"));
  }
  if (root.is_object()) return root;
  return absl::InvalidArgumentError(absl::StrCat("holds ", Show(root), ", not an object"));
}

const Json* Keys::Find(const char* key) const {
  CHECK(BearsOnAttention(key)) << key;
  const auto it = object_->find(key);
  return it == object_->end() || it->is_null() ? nullptr : &*it;
}

bool Keys::Truthy(const char* key) const {
  const Json* value = Find(key);
  return value != nullptr && !value->empty() && *value != 0 && *value != false;
}

void Keys::Fail(std::string_view key, std::string_view problem) const {
  status_->Update(absl::InvalidArgumentError(absl::StrCat("\"", path_, key, "\" ", problem)));
}

void Keys::Mismatch(std::string_view key, const Json* value, std::string_view wanted) const {
  Fail(key, absl::StrCat("is ", value != nullptr ? Show(*value) : "missing",
                         ", but attnprep needs ", wanted));
}

Keys Keys::Object(const char* key) const {
  static const Json kEmpty = Json::object();
  const Json* value = Find(key);
  if (value != nullptr && !value->is_object()) Mismatch(key, value, "an object");
  return {value != nullptr ? *value : kEmpty, absl::StrCat(path_, key, "."), *status_};
}

uint32_t Keys::Integer(const char* key, uint32_t least, uint32_t most,
                       std::optional<uint32_t> fallback) const {
  const Json* value = Find(key);
  if (value == nullptr && fallback) return *fallback;
  if (value != nullptr && value->is_number()) {
    const auto x = value->get<double>();
    if (x >= least && x <= most && x == std::floor(x)) return static_cast<uint32_t>(x);
  }
  Mismatch(
      key, value,
      least == most ? absl::StrCat(least) : absl::StrCat("an integer from ", least, " to ", most));
  return least;
}

double Keys::Positive(const char* key, std::optional<double> fallback) const {
  const Json* value = Find(key);
  if (value == nullptr && fallback) return *fallback;
  if (value != nullptr && value->is_number()) {
    const auto x = value->get<double>();
    if (x > 0 && x < 1e30) return x;
  }
  Mismatch(key, value, "a positive number");
  return 1;
}

bool Keys::Bool(const char* key, bool fallback) const {
  const Json* value = Find(key);
  if (value == nullptr) return fallback;
  if (value->is_boolean()) return value->get<bool>();
  Mismatch(key, value, "true or false");
  return fallback;
}

std::string Keys::OneOf(const char* key, absl::Span<const std::string_view> choices) const {
  const Json* value = Find(key);
  if (value != nullptr && value->is_string()) {
    std::string text = value->get<std::string>();
    if (std::ranges::find(choices, text) != choices.end()) return text;
  }
  Mismatch(key, value, absl::StrCat("one of ", absl::StrJoin(choices, ", ")));
  return std::string(*choices.begin());
}

std::vector<v1::LayerType> Keys::List(
    const char* key, uint32_t layers,
    std::initializer_list<std::pair<Json, v1::LayerType>> meanings) const {
  const Json* list = Find(key);
  Json letters = Json::array();
  if (list != nullptr && list->is_string()) {
    for (const char c : list->get_ref<const std::string&>().substr(0, kMaxLayers)) {
      letters.push_back(absl::CHexEscape(std::string(1, c)));
    }
    list = &letters;
  }
  std::vector<v1::LayerType> types(layers);
  if (list == nullptr || !list->is_array()) {
    Mismatch(key, list, "a list");
    return types;
  }
  if (list->size() < layers) {
    Fail(key,
         absl::StrCat("has ", list->size(), " entries, but the model has ", layers, " layers"));
    return types;
  }
  types.resize(std::min<size_t>(list->size(), kMaxLayers));
  for (size_t i = 0; i < types.size(); ++i) {
    const auto* meaning =
        std::ranges::find_if(meanings, [&](const auto& pair) { return pair.first == (*list)[i]; });
    if (meaning != meanings.end()) {
      types[i] = meaning->second;
      continue;
    }
    const auto show = [](std::string* out, const auto& pair) { *out += Show(pair.first); };
    Mismatch(absl::StrCat(key, "[", i, "]"), &(*list)[i],
             absl::StrCat("one of ", absl::StrJoin(meanings, ", ", show)));
  }
  return types;
}

std::vector<uint32_t> Keys::LayerNumbers(const char* key, uint32_t layers) const {
  const Json* list = Find(key);
  if (list == nullptr || !list->is_array()) {
    Mismatch(key, list, "a list");
    return {};
  }
  std::set<uint32_t> numbers;
  for (int i = 0; const Json& entry : *list) {
    if (entry.is_number_unsigned() && entry.get<uint64_t>() < layers) {
      numbers.insert(entry.get<uint32_t>());
    } else {
      Mismatch(absl::StrCat(key, "[", i, "]"), &entry,
               absl::StrCat("a layer's number, from 0 to ", layers - 1));
    }
    ++i;
  }
  return {numbers.begin(), numbers.end()};
}

void Keys::Allow(const char* key, const Json& value) const {
  const Json* given = Find(key);
  if (given == nullptr || *given == value) return;
  Mismatch(key, given, value.is_null() ? "it absent" : Show(value));
}

void Keys::AllowNoOverrides(const char* key) const {
  const Keys layers = Object(key);
  for (const auto& layer : layers.object_->items()) {
    if (!layer.value().is_object() || layer.value().empty()) continue;
    layers.Fail(absl::StrCat(layer.key(), ".", layer.value().begin().key()),
                "is set for one layer, but attnprep needs the same value in all");
  }
}

}  // namespace attnprep::service
