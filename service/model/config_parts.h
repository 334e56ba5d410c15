// Reads the groups of keys that families share.
#ifndef ATTNPREP_SERVICE_MODEL_CONFIG_PARTS_H_
#define ATTNPREP_SERVICE_MODEL_CONFIG_PARTS_H_

#include <cstdint>
#include <optional>
#include <vector>

#include "attnprep/v1/model.pb.h"
#include "service/model/config_keys.h"

namespace attnprep::service {

using LayerTypes = std::vector<v1::LayerType>;

// The norms' epsilon and the longest context, with what stands in for a missing key.
void ReadLimits(const Keys& keys, v1::ModelConfig& config, std::optional<double> eps = {},
                std::optional<uint32_t> positions = {});
// Sets the types, with `extra` for the multi-token-prediction layers that `types` leaves out.
void SetLayerTypes(const Keys& keys, LayerTypes types, v1::LayerType extra,
                   v1::ModelConfig& config);
// Whether each layer has sparse attention, under the names that Transformers has had for it.
LayerTypes ReadAttention(const Keys& keys, uint32_t layers);

// The indexer's sizes. One of its keys stands for `ratio` tokens.
void ReadIndexer(const Keys& keys, uint32_t ratio, v1::ModelConfig& config);
// Which layers have an indexer of their own. Transformers takes the same keys in the same order.
LayerTypes ReadIndexerTypes(const Keys& keys, uint32_t layers);

// The sizes of latent attention, and with a rotary part its frequencies. Call it after ReadLimits.
void ReadLatent(const Keys& keys, uint32_t rope_width, v1::ModelConfig& config);
// The sizes of attention over a window and compressed rows, and the frequencies of both RoPE
// tables. Call it after ReadLimits.
void ReadWindow(const Keys& keys, v1::ModelConfig& config);

// Published files keep YaRN in rope_scaling, and Transformers moves it to rope_parameters.
Keys RopeKeys(const Keys& keys);
// In these two, `rope` is an object within `keys`.
double RopeBase(const Keys& rope, const Keys& keys, const char* key);
v1::RopeSpec ReadRope(const Keys& rope, const Keys& keys, double base, uint32_t positions);

}  // namespace attnprep::service

#endif  // ATTNPREP_SERVICE_MODEL_CONFIG_PARTS_H_
