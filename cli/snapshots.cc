#include <algorithm>
#include <filesystem>
#include <string>
#include <vector>

#include "absl/flags/declare.h"
#include "absl/flags/flag.h"
#include "absl/status/status_macros.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "base/text.h"
#include "cli/commands.h"
#include "cli/table.h"
#include "service/transfer/snapshot.h"

ABSL_DECLARE_FLAG(std::string, snapshot_dir);
ABSL_DECLARE_FLAG(bool, sequences);

namespace attnprep::cli {
namespace {

using service::Snapshot;

void PrintSnapshots(const std::vector<Snapshot>& snapshots, const std::vector<std::string>& names) {
  using absl::StrCat;
  std::vector<Row> rows = {
      {"SNAPSHOT", "VERSION", "CACHE", "MIB", "SEQUENCES", "SUPERSEDED", "PROBLEM"}};
  std::vector<Row> sequences = {{"SNAPSHOT", "NUMBER", "KEY", "LENGTH", "STATE"}};
  for (size_t i = 0; i < snapshots.size(); ++i) {
    const Snapshot& snapshot = snapshots[i];
    absl::Status problem = snapshot.problem();
    for (size_t n = 0; n < snapshot.sequences().size(); ++n) {
      const Snapshot::Sequence& sequence = snapshot.sequences()[n];
      if (sequence.state == Snapshot::State::kReleased) continue;
      problem.Update(sequence.problem);
      const v1::ExportedSequence& about = sequence.record.sequence();
      sequences.push_back({names[i], StrCat(n), Quoted(about.key()), StrCat(about.length()),
                           !sequence.problem.ok()                       ? "damaged"
                           : sequence.state == Snapshot::State::kStored ? "stored"
                                                                        : "superseded"});
    }
    const std::string& cache = snapshot.request().name();
    rows.push_back({names[i], StrCat(snapshot.version()), cache.empty() ? "-" : cache,
                    MiB(snapshot.Bytes()), StrCat(snapshot.In(Snapshot::State::kStored).size()),
                    StrCat(snapshot.In(Snapshot::State::kSuperseded).size()),
                    problem.ok() ? "-" : std::string(problem.message())});
  }
  absl::PrintF("Snapshots: %d.\n", snapshots.size());
  PrintTable(rows);
  if (absl::GetFlag(FLAGS_sequences)) PrintTable(sequences);
}

}  // namespace

absl::Status Snapshots(Arguments arguments) {
  namespace fs = std::filesystem;
  const fs::path dir = absl::GetFlag(FLAGS_snapshot_dir);
  std::error_code error;
  std::vector<fs::path> folders(fs::directory_iterator(dir, error), {});
  if (error) {
    return absl::InvalidArgumentError(absl::StrCat("--snapshot_dir is ", Quoted(dir.native()),
                                                   ", which cannot be read: ", error.message()));
  }
  // A service loads only those in "snapshot", but the others take room too.
  std::ranges::sort(folders);
  std::vector<Snapshot> snapshots;
  std::vector<std::string> names;
  for (const fs::path& folder : folders) {
    for (Snapshot& snapshot : Snapshot::List(folder)) {
      names.push_back(folder.filename() / snapshot.path().filename());
      snapshots.push_back(std::move(snapshot));
    }
  }
  ABSL_ASSIGN_OR_RETURN(const Arguments doomed, NamesToDelete(arguments, names));
  for (const std::string& name : doomed) {
    const Snapshot& snapshot = snapshots[std::ranges::find(names, name) - names.begin()];
    ABSL_RETURN_IF_ERROR(snapshot.Delete());
    absl::PrintF("Deleted %s%s.\n", name,
                 fs::exists(snapshot.path(), error) ? ", but for files that no service wrote" : "");
  }
  if (doomed.empty()) PrintSnapshots(snapshots, names);
  return absl::OkStatus();
}

}  // namespace attnprep::cli
