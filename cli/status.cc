#include <algorithm>
#include <string>
#include <vector>

#include "absl/flags/flag.h"
#include "absl/status/status_macros.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_join.h"
#include "attnprep/v1/prefixes.grpc.pb.h"
#include "base/text.h"
#include "cli/commands.h"
#include "cli/table.h"
#include "cli/target.h"
#include "client/cpp/sequences.h"
#include "google/protobuf/util/json_util.h"

ABSL_FLAG(
    bool, json, false,
    "Print JSON: a GetStatusResponse, in which keys are base64 and 64-bit numbers are strings.");
ABSL_FLAG(bool, sequences, false, "List every sequence too.");

namespace attnprep::cli {
namespace {

void PrintTables(const v1::GetStatusResponse& status) {
  using absl::StrCat;
  std::vector<Row> caches = {{"CACHE", "MODEL", "MIB", "SEQUENCES", "TOKENS", "CHECKPOINTS",
                              "STEPS", "UNCOMMITTED", "FAILED"}};
  std::vector<Row> pools = {{"CACHE", "POOL", "MIB", "PAGES", "USED"}};
  std::vector<Row> sequences = {{"CACHE", "KEY", "LENGTH", "SCHEDULED", "PREVIOUS", "CHECKPOINTS"}};
  for (const v1::CacheStatus& cache : status.caches()) {
    const auto figure = [&](uint64_t n) { return cache.managed() ? StrCat(n) : "-"; };
    caches.push_back({cache.name(), cache.model_type().empty() ? "-" : cache.model_type(),
                      MiB(cache.bytes()), figure(cache.sequences()), figure(cache.tokens()),
                      figure(cache.checkpoints()), figure(cache.committed_steps()),
                      figure(cache.uncommitted_steps()), figure(cache.failed_steps())});
    for (const v1::PoolStatus& pool : cache.pools()) {
      pools.push_back({cache.name(), pool.name(), MiB(pool.pages() * pool.page_bytes()),
                       StrCat(pool.pages()), figure(pool.used_pages())});
    }
    for (const v1::Sequence& sequence : cache.listed()) {
      sequences.push_back(
          {cache.name(), Quoted(sequence.key()), StrCat(sequence.length()),
           StrCat(sequence.scheduled_length()), StrCat(sequence.previous_length()),
           sequence.checkpoints().empty() ? "-" : absl::StrJoin(sequence.checkpoints(), ",")});
    }
  }
  std::vector<Row> prefixes = {{"CACHE", "BLOCKS", "KEPT", "ADOPTED", "REUSED", "HOLDERS"}};
  for (const v1::DirectoryInfo& directory : status.directories()) {
    prefixes.push_back({directory.cache(), StrCat(directory.blocks()),
                        StrCat(directory.published()), StrCat(directory.adopted()),
                        StrCat(directory.reused()), StrCat(directory.holders_size())});
  }
  std::vector<Row> connections = {{"CLIENT", "IDS"}};
  for (const v1::ConnectionStatus& connection : status.connections()) {
    connections.push_back({Quoted(connection.client_name()), StrCat(connection.ids())});
  }
  absl::PrintF("Caches: %d. Connections: %d.\n", status.caches_size(), status.connections_size());
  for (const std::vector<Row>& table : {caches, pools, prefixes, sequences, connections})
    PrintTable(table);
}

}  // namespace

absl::Status ShowStatus(Arguments) {
  const std::string address = ServiceAddress();
  const auto channel = OpenChannel({.address = address});
  absl::StatusOr<v1::GetStatusResponse> status = Sequences(channel, "", kProbeTimeout).GetStatus();
  ABSL_RETURN_IF_ERROR(Prefixed(absl::StrCat("no answer from ", address, ": "), status.status()));
  ABSL_ASSIGN_OR_RETURN(auto kept,
                        AskService(&v1::PrefixService::Stub::ListDirectories, {}, kProbeTimeout));
  status->mutable_directories()->Swap(kept.mutable_directories());
  for (v1::CacheStatus& cache : *status->mutable_caches()) {
    if (!cache.managed() || !absl::GetFlag(FLAGS_sequences)) continue;
    ABSL_ASSIGN_OR_RETURN(const auto listed,
                          Sequences(channel, cache.name(), kProbeTimeout).List());
    cache.mutable_listed()->Assign(listed.begin(), listed.end());
  }
  if (!absl::GetFlag(FLAGS_json)) {
    PrintTables(*status);
    return absl::OkStatus();
  }
  std::string json;
  ABSL_RETURN_IF_ERROR(
      google::protobuf::util::MessageToJsonString(*status, &json,
                                                  {.add_whitespace = true,
                                                   .always_print_fields_with_no_presence = true,
                                                   .preserve_proto_field_names = true}));
  absl::PrintF("%s", json);
  return absl::OkStatus();
}

}  // namespace attnprep::cli
