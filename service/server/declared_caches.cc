#include "service/server/declared_caches.h"

#include <filesystem>
#include <optional>
#include <string>

#include "absl/status/status_macros.h"
#include "base/files.h"
#include "base/text.h"
#include "google/protobuf/json/json.h"
#include "google/protobuf/struct.pb.h"
#include "service/options.h"

namespace attnprep::service {
namespace {

namespace json = google::protobuf::json;

// Takes a config.json out of a model, unless it is in base64, as protobuf's JSON would have it.
absl::StatusOr<std::optional<std::string>> TakeConfig(google::protobuf::Struct& model) {
  auto& spec = *model.mutable_fields();
  std::string config;
  if (const auto file = spec.find("config_file"); file != spec.end()) {
    std::filesystem::path path = file->second.string_value();
    if (std::error_code ignored; std::filesystem::is_directory(path, ignored))
      path /= "config.json";
    ABSL_ASSIGN_OR_RETURN(config, ReadFile(path, MiB(1024)));
    spec.erase(file);
    return config;
  }
  const auto given = spec.find("config_json");
  if (given == spec.end()) return std::nullopt;
  if (given->second.has_struct_value()) {
    ABSL_RETURN_IF_ERROR(json::MessageToJsonString(given->second, &config));
  } else {
    config = given->second.string_value();
    if (config.find('{') == std::string::npos) return std::nullopt;
  }
  spec.erase(given);
  return config;
}

absl::StatusOr<v1::CreateCacheRequest> ParseCache(google::protobuf::Value cache) {
  std::optional<std::string> config;
  auto& fields = *cache.mutable_struct_value()->mutable_fields();
  if (const auto model = fields.find("model");
      model != fields.end() && model->second.has_struct_value()) {
    ABSL_ASSIGN_OR_RETURN(config, TakeConfig(*model->second.mutable_struct_value()));
  }
  std::string text;
  v1::CreateCacheRequest request;
  ABSL_RETURN_IF_ERROR(json::MessageToJsonString(cache, &text));
  ABSL_RETURN_IF_ERROR(json::JsonStringToMessage(text, &request));
  if (request.source_case() == v1::CreateCacheRequest::SOURCE_NOT_SET) {
    return absl::InvalidArgumentError(R"(it needs a "model" or a "layout")");
  }
  if (config) {
    if (request.model().source_case() != v1::ModelSpec::SOURCE_NOT_SET) {
      return absl::InvalidArgumentError("give only one of preset, config_json and config_file");
    }
    request.mutable_model()->set_config_json(*std::move(config));
  }
  return request;
}

}  // namespace

absl::StatusOr<std::vector<v1::CreateCacheRequest>> ParseDeclaredCaches(std::string_view text) {
  std::vector<v1::CreateCacheRequest> requests;
  if (text.empty()) return requests;
  google::protobuf::Struct caches;
  ABSL_RETURN_IF_ERROR(Prefixed(R"(--caches must be JSON such as {"kv": {"model": {...}}}: )",
                                json::JsonStringToMessage(text, &caches)));
  for (const auto& [name, cache] : caches.fields()) {
    absl::StatusOr<v1::CreateCacheRequest> request = ParseCache(cache);
    ABSL_RETURN_IF_ERROR(Prefixed("--caches: cache " + Quoted(name) + ": ", request.status()));
    request->set_name(name);
    requests.push_back(*std::move(request));
  }
  return requests;
}

}  // namespace attnprep::service
