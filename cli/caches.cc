#include <vector>

#include "absl/status/status_macros.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "cli/commands.h"
#include "cli/table.h"
#include "cli/target.h"

namespace attnprep::cli {
namespace {

using CacheStub = v1::AttnPrepService::Stub;

}  // namespace

absl::Status Caches(Arguments arguments) {
  ABSL_ASSIGN_OR_RETURN(const auto listed, AskService(&CacheStub::ListCaches, {}));
  std::vector<Row> rows = {{"CACHE", "MODEL", "PAGES", "MIB", "OPEN"}};
  std::vector<std::string> names;
  for (const v1::CacheInfo& cache : listed.caches()) {
    names.push_back(cache.name());
    rows.push_back({cache.name(), cache.has_model() ? cache.model().config().model_type() : "-",
                    cache.model().spec().managed() ? "managed" : "engine's", MiB(cache.bytes()),
                    absl::StrCat(cache.open_count())});
  }
  for (const auto& [name, why] : listed.refused()) names.push_back(name);
  ABSL_ASSIGN_OR_RETURN(const Arguments doomed, NamesToDelete(arguments, names));
  for (const std::string& name : doomed) {
    v1::DeleteCacheRequest request;
    request.set_name(name);
    ABSL_RETURN_IF_ERROR(AskService(&CacheStub::DeleteCache, request).status());
    absl::PrintF("Deleted cache %s.\n", name);
  }
  if (!doomed.empty()) return absl::OkStatus();
  absl::PrintF("Caches: %d.\n", listed.caches_size());
  PrintTable(rows);
  for (const auto& [name, why] : listed.refused()) {
    absl::PrintF("The keeper also holds %s, which this service cannot adopt: %s\n", name, why);
  }
  return absl::OkStatus();
}

}  // namespace attnprep::cli
