#ifndef ATTNPREP_SERVICE_SERVER_DECLARED_CACHES_H_
#define ATTNPREP_SERVICE_SERVER_DECLARED_CACHES_H_

#include <string_view>
#include <vector>

#include "absl/status/statusor.h"
#include "attnprep/v1/service.pb.h"

namespace attnprep::service {

// Reads the value of --caches: a JSON object from names to {"model": ModelSpec} or
// {"layout": CacheLayout}. A model may have "config_file", a path, in place of config_json.
absl::StatusOr<std::vector<v1::CreateCacheRequest>> ParseDeclaredCaches(std::string_view text);

}  // namespace attnprep::service

#endif  // ATTNPREP_SERVICE_SERVER_DECLARED_CACHES_H_
