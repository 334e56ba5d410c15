// The models that attnprep knows. Each family is one file of families/.
#ifndef ATTNPREP_SERVICE_MODEL_FAMILY_H_
#define ATTNPREP_SERVICE_MODEL_FAMILY_H_

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

#include "attnprep/v1/model.pb.h"

namespace attnprep::service {

class Keys;
class LayerBuilder;

struct Preset {
  std::string_view name;
  std::string config_json;
};

struct Family {
  std::vector<std::string_view> model_types;
  // Optional. Whether a file of another model_type is to be read as one of the first.
  bool (*recognizes)(const Keys& file) = nullptr;
  std::vector<Preset> presets;
  // The keys that only `read` asks for, between spaces. All others are dropped while parsing.
  std::string_view keys;
  // `config` has its type, layer count and heads. `keys` is the text model's part of `file`.
  void (*read)(const Keys& file, const Keys& keys, v1::ModelConfig& config);

  // The first is the default.
  std::vector<v1::PageFormat> kv_formats;
  // The formats that compressed rows may have beside another one.
  struct Mixed {
    v1::PageFormat kv;
    v1::PageFormat compressed;
  };
  std::vector<Mixed> mixed_formats;
  // The default of ModelSpec.hadamard.
  bool hadamard = false;
  // Of the context pool; the first is the default. DeepGEMM takes pages of 64 index keys.
  std::vector<uint32_t> page_tokens;
  // Gives a layer its parts, from parts.h.
  void (*add_layer)(LayerBuilder& layer);
};

// Call it only while the program starts, to initialize a constant.
bool RegisterFamily(Family family);

const std::vector<Family>& Families();

// `config` is from config.h.
const Family& FamilyOf(const v1::ModelConfig& config);

}  // namespace attnprep::service

#endif  // ATTNPREP_SERVICE_MODEL_FAMILY_H_
