#include "service/model/config.h"

#include <algorithm>
#include <string>
#include <vector>

#include "absl/status/status_macros.h"
#include "absl/strings/escaping.h"
#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "service/model/config_keys.h"
#include "service/model/family.h"

namespace attnprep::service {
namespace {

std::string ReadModelType(const Keys& file) {
  std::vector<std::string_view> types;
  for (const Family& family : Families()) {
    if (family.recognizes != nullptr && family.recognizes(file))
      return std::string(family.model_types[0]);
    types.insert(types.end(), family.model_types.begin(), family.model_types.end());
  }
  return file.OneOf("model_type", types);
}

}  // namespace

absl::StatusOr<v1::ModelConfig> ParseModelConfig(std::string_view json) {
  ABSL_ASSIGN_OR_RETURN(const nlohmann::json root, ParseConfigFile(json));
  absl::Status status;
  const Keys file(root, "", status);
  v1::ModelConfig config;
  const Keys keys = file.Truthy("text_config") ? file.Object("text_config") : file;
  if (keys.Has("dsa_config"))
    keys.Fail("dsa_config", "asks for Kimi K3.1's indexer, which attnprep lacks");
  config.set_model_type(ReadModelType(file));
  for (const Keys& object : {file, keys}) {
    if (object.Truthy("dspark_block_size") || object.Truthy("dspark_target_layer_ids")) {
      config.set_dspark(true);
    }
    object.Allow("is_causal", true);
    object.AllowNoOverrides("per_layer_config");
    object.Allow("llama_4_scaling", nullptr);
  }
  config.set_num_hidden_layers(keys.Integer("num_hidden_layers", 1, kMaxLayers));
  config.set_num_attention_heads(keys.Integer("num_attention_heads", 1, kMaxHeads));
  FamilyOf(config).read(file, keys, config);
  if (config.kv_source_layer_ids().empty()) {
    for (const Keys& object : {file, keys}) {
      object.Allow("kv_source_layer_ids", nullptr);
      object.Allow("index_source_layer_ids", nullptr);
    }
  }
  if (!status.ok()) return status;
  return config;
}

v1::ModelConfig StoredPart(v1::ModelConfig config) {
  config.mutable_layer_types()->Truncate(
      std::min<int64_t>(config.num_hidden_layers(), config.layer_types_size()));
  config.clear_max_position_embeddings();
  config.clear_vision();
  config.clear_dspark();
  return config;
}

absl::StatusOr<v1::ModelConfig> PresetConfig(std::string_view name) {
  std::vector<std::string_view> names;
  for (const Family& family : Families()) {
    for (const Preset& preset : family.presets) {
      if (absl::EqualsIgnoreCase(name, preset.name)) return ParseModelConfig(preset.config_json);
      names.push_back(preset.name);
    }
  }
  return absl::InvalidArgumentError(absl::StrCat("\"", absl::CHexEscape(name.substr(0, 64)),
                                                 "\" is not one of ", absl::StrJoin(names, ", ")));
}

}  // namespace attnprep::service
