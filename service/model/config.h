// Reads what attnprep needs of a model from a preset or a Hugging Face config.json.
#ifndef ATTNPREP_SERVICE_MODEL_CONFIG_H_
#define ATTNPREP_SERVICE_MODEL_CONFIG_H_

#include <string_view>

#include "absl/status/statusor.h"
#include "attnprep/v1/model.pb.h"

namespace attnprep::service {

// Takes a file as it is published or as Transformers saves it. An error names the key.
absl::StatusOr<v1::ModelConfig> ParseModelConfig(std::string_view json);

// The fields in which a cache must equal the one that stored some rows, in order to take them. The
// stored views say which draft layers they hold, and a longer context changes no row.
v1::ModelConfig StoredPart(v1::ModelConfig config);

// Ignores case. An error lists the presets.
absl::StatusOr<v1::ModelConfig> PresetConfig(std::string_view name);

}  // namespace attnprep::service

#endif  // ATTNPREP_SERVICE_MODEL_CONFIG_H_
