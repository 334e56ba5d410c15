#include <chrono>
#include <vector>

#include "absl/status/status_macros.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "base/text.h"
#include "cli/commands.h"
#include "cli/table.h"
#include "cli/target.h"

namespace attnprep::cli {
namespace {

using CacheStub = v1::AttnPrepService::Stub;

// These calls need no connection, and so no device.
template <typename Request, typename Response>
absl::StatusOr<Response> AskService(grpc::Status (CacheStub::*method)(grpc::ClientContext*,
                                                                      const Request&, Response*),
                                    const Request& request) {
  const std::string address = ServiceAddress();
  CacheStub stub(OpenChannel({.address = address}));
  grpc::ClientContext context;
  context.set_deadline(std::chrono::system_clock::now() + std::chrono::minutes(1));
  Response response;
  ABSL_RETURN_IF_ERROR(
      Prefixed(address + ": ", FromGrpc((stub.*method)(&context, request, &response))));
  return response;
}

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
  ABSL_ASSIGN_OR_RETURN(const Arguments doomed, NamesToDelete(arguments, names));
  for (const std::string& name : doomed) {
    v1::DeleteCacheRequest request;
    request.set_name(name);
    ABSL_RETURN_IF_ERROR(AskService(&CacheStub::DeleteCache, request).status());
    absl::PrintF("Deleted cache %s.\n", name);
  }
  if (!doomed.empty()) return absl::OkStatus();
  absl::PrintF("Caches: %d.\n", names.size());
  PrintTable(rows);
  return absl::OkStatus();
}

}  // namespace attnprep::cli
