// Reads the keys of a config.json, with errors that name them.
#ifndef ATTNPREP_SERVICE_MODEL_CONFIG_KEYS_H_
#define ATTNPREP_SERVICE_MODEL_CONFIG_KEYS_H_

#include <cstdint>
#include <initializer_list>
#include <optional>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "absl/status/statusor.h"
#include "absl/types/span.h"
#include "attnprep/v1/model.pb.h"
#include "nlohmann/json.hpp"

namespace attnprep::service {

inline constexpr uint32_t kMaxHeads = 1024;
inline constexpr uint32_t kMaxLayers = 512;
inline constexpr uint32_t kMaxPositions = 1 << 26;

// The file's object, with only the keys that bear on attention. So a quantizer's megabytes of
// settings take no memory.
absl::StatusOr<nlohmann::json> ParseConfigFile(std::string_view text);

// The keys of one object of such a file. The first error goes into the status, and reading goes on
// with values that are in range. A null counts as missing, as it does in Transformers.
class Keys {
 public:
  using Json = nlohmann::json;

  Keys(const Json& object, std::string path, absl::Status& status)
      : object_(&object), path_(std::move(path)), status_(&status) {}

  bool Has(const char* key) const { return Find(key) != nullptr; }
  bool Is(const char* key, const Json& value) const { return Has(key) && *Find(key) == value; }
  // Whether Python would take its value for true: it is neither 0, nor false, nor empty.
  bool Truthy(const char* key) const;
  void Fail(std::string_view key, std::string_view problem) const;

  // Empty if it is missing.
  Keys Object(const char* key) const;
  uint32_t Integer(const char* key, uint32_t least, uint32_t most,
                   std::optional<uint32_t> fallback = {}) const;
  double Positive(const char* key, std::optional<double> fallback = {}) const;
  bool Bool(const char* key, bool fallback) const;
  std::string OneOf(const char* key, absl::Span<const std::string_view> choices) const;
  // Translates a list, or a string of letters, that has an entry for each of `layers` or more.
  std::vector<v1::LayerType> List(
      const char* key, uint32_t layers,
      std::initializer_list<std::pair<Json, v1::LayerType>> meanings) const;

  // A list of numbers below `layers`, in any order. Returns them in order, each once.
  std::vector<uint32_t> LayerNumbers(const char* key, uint32_t layers) const;

  // For what the kernels fix. Expect needs the key; the others let it be missing.
  void Expect(const char* key, uint32_t value) const { Integer(key, value, value); }
  void Allow(const char* key, const Json& value) const;
  // Fails if an object below `key`, under a layer's number, sets a key that bears on attention.
  void AllowNoOverrides(const char* key) const;

 private:
  const Json* Find(const char* key) const;
  void Mismatch(std::string_view key, const Json* value, std::string_view wanted) const;

  const Json* object_;
  std::string path_;
  absl::Status* status_;
};

}  // namespace attnprep::service

#endif  // ATTNPREP_SERVICE_MODEL_CONFIG_KEYS_H_
