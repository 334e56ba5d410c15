#include "service/transfer/snapshot_dir.h"

#include <fcntl.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <set>

#include "absl/log/log.h"
#include "absl/status/status_macros.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "base/text.h"
#include "service/transfer/snapshot_files.h"
#include "service/transfer/snapshot_load.h"
#include "service/transfer/snapshot_save.h"

namespace attnprep::service {
namespace {

namespace files = snapshot_files;
namespace fs = std::filesystem;

// Ends the name of a snapshot's folder until it is complete.
constexpr std::string_view kPartial = ".partial";

void WarnIfFailed(const absl::Status& status) {
  LOG_IF(WARNING, !status.ok()) << "--snapshot_dir: " << status.message();
}

}  // namespace

absl::StatusOr<std::unique_ptr<SnapshotDir>> SnapshotDir::Open(const std::string& path) {
  const fs::path snapshots = fs::path(path) / "snapshot";
  ABSL_RETURN_IF_ERROR(files::MakeFolder(path));
  ABSL_ASSIGN_OR_RETURN(auto lock, File::Open(path, O_RDONLY | O_DIRECTORY));
  const fs::path written = (files::Exists(snapshots) ? snapshots : fs::path(path)) / ".";
  if (access(written.c_str(), R_OK | W_OK) != 0) {
    return absl::ErrnoToStatus(errno, "cannot write to " + Quoted(written.parent_path().native()));
  }
  // Some network file systems have no locks.
  if (absl::IsUnavailable(lock->Lock())) {
    return absl::AlreadyExistsError("another service uses " + Quoted(path));
  }
  std::unique_ptr<SnapshotDir> dir(new SnapshotDir(snapshots, std::move(lock)));
  for (const fs::path& entry : files::Entries(snapshots)) {
    uint32_t number = 0;
    if (!absl::SimpleAtoi(entry.stem().native(), &number)) continue;
    if (entry.extension() == kPartial && files::Exists(entry / files::kVersionFile)) {
      LOG(WARNING) << "Removing " << entry << ", which a service died while saving";
      WarnIfFailed(files::RemoveOwnFiles(entry));
    }
    dir->next_number_ = std::max(dir->next_number_, uint64_t{number} + 1);
  }
  std::vector<Snapshot> found = Snapshot::List(snapshots);
  for (Snapshot& snapshot : found) WarnIfFailed(snapshot.Sweep(found));
  for (Snapshot& snapshot : found) {
    // All that is left of it are weights, which the engine may since have replaced.
    if (snapshot.empty() && files::Exists(snapshot.path() / files::kInUseFile)) {
      WarnIfFailed(snapshot.Delete());
      continue;
    }
    dir->snapshots_.push_back(std::move(snapshot));
  }
  return dir;
}

std::vector<SnapshotDir::SavedCache> SnapshotDir::CachesBesides(
    const std::vector<v1::CreateCacheRequest>& declared) const {
  std::set<std::string> names;
  for (const v1::CreateCacheRequest& request : declared) names.insert(request.name());
  std::vector<SavedCache> caches;
  for (const Snapshot& snapshot : snapshots_) {
    // So it is after DeleteCache.
    const bool superseded = !snapshot.empty() && snapshot.In(Snapshot::State::kStored).empty();
    if (superseded || !names.insert(snapshot.request().name()).second) continue;
    caches.push_back({snapshot.request(), files::Exists(snapshot.path() / files::kFailedFile)});
  }
  return caches;
}

absl::Status SnapshotDir::Load(Core& core, TransferStore& store,
                               absl::FunctionRef<absl::Status()> check) {
  size_t all_loaded = 0;
  size_t all_left = 0;
  for (Snapshot& snapshot : snapshots_) {
    const std::string& cache = snapshot.request().name();
    absl::Status status = LoadSnapshot(store, snapshot, check);
    if (absl::IsCancelled(status)) return status;
    if (status.ok()) loaded_.push_back(&snapshot);
    if (snapshot.problem().ok()) {
      const fs::path failed = snapshot.path() / files::kFailedFile;
      WarnIfFailed(status.ok() ? files::Remove(failed) : files::Mark(failed));
    }
    for (uint32_t n = 0; n < snapshot.sequences().size(); ++n) {
      places_.emplace(std::pair(cache, snapshot.sequences()[n].record.sequence().key()),
                      Place{&snapshot, n});
    }

    const size_t loaded = snapshot.In(Snapshot::State::kLoaded).size();
    const size_t left =
        snapshot.sequences().size() - snapshot.In(Snapshot::State::kReleased).size() - loaded;
    all_loaded += loaded;
    all_left += left;
    LOG_IF(INFO, status.ok()) << "Loaded " << loaded << " sequences of cache " << Quoted(cache)
                              << " from " << snapshot.path();
    LOG_IF(WARNING, !status.ok()) << "Skipped " << snapshot.path() << ": " << status.message();
    LOG_IF(WARNING, left > 0) << left << " sequences of " << snapshot.path() << " are not loaded. "
                              << "They stay there until `attnprep snapshots delete`";
  }
  const auto report = [&](const std::string& name, const std::string& help, size_t value) {
    core.metrics().Gauge(name, help).Set(static_cast<double>(value));
  };
  report("snapshot_loaded_sequences", "Sequences that the start loaded.", all_loaded);
  report("snapshot_skipped_sequences", "Saved sequences that it could not load.", all_left);
  report("snapshots_skipped", "Snapshots of which it could load nothing.",
         snapshots_.size() - loaded_.size());
  store.sequences().set_copies(this);
  return core.device().Check();
}

void SnapshotDir::MarkInUse() {
  const absl::MutexLock lock(mutex_);
  for (const Snapshot* snapshot : loaded_) {
    WarnIfFailed(files::Mark(snapshot->path() / files::kInUseFile));
  }
}

void SnapshotDir::KeyChanged(const std::string& cache, const std::string& key,
                             std::optional<uint32_t> kept) {
  const absl::MutexLock lock(mutex_);
  for (auto [it, end] = places_.equal_range({cache, key}); it != end;) {
    const Place& place = it->second;
    if (kept && place.snapshot->sequences()[place.sequence].record.sequence().length() <= *kept) {
      ++it;
      continue;
    }
    WarnIfFailed(place.snapshot->Withdraw({&place.sequence, 1}));
    it = places_.erase(it);
  }
}

absl::Status SnapshotDir::Retire(const std::string& cache) {
  absl::Status status;
  std::erase_if(loaded_, [&](Snapshot* snapshot) {
    if (snapshot->request().name() != cache) return false;
    status.Update(snapshot->Retire());
    return true;
  });
  return status;
}

void SnapshotDir::CacheDeleted(const std::string& cache) {
  const absl::MutexLock lock(mutex_);
  WarnIfFailed(Retire(cache));
  for (Snapshot& snapshot : snapshots_) {
    if (snapshot.request().name() != cache) continue;
    WarnIfFailed(snapshot.empty() ? snapshot.Delete()
                                  : snapshot.Withdraw(snapshot.In(Snapshot::State::kStored)));
  }
}

absl::Status SnapshotDir::SaveCache(TransferStore& store, const SequenceStore::Handle& handle) {
  const auto folder = [&](std::string_view suffix) {
    return path_ / absl::StrCat(next_number_, suffix);
  };
  while (files::Exists(folder("")) || files::Exists(folder(kPartial))) ++next_number_;
  const fs::path partial = folder(kPartial);
  const fs::path complete = folder("");
  ++next_number_;
  v1::SnapshotIndex index;
  for (const Snapshot* earlier : loaded_) {
    // Version 1 has no id, and so could be mistaken for another.
    if (earlier->request().name() != handle.cache->name() || earlier->version() == 1) continue;
    v1::ReplacedSequences& replaced = *index.add_replaced();
    replaced.set_id(earlier->index().id());
    replaced.set_snapshot(earlier->number());
    for (const uint32_t n : earlier->In(Snapshot::State::kLoaded)) replaced.add_sequences(n);
  }
  ABSL_RETURN_IF_ERROR(files::MakeFolder(partial));
  const absl::StatusOr<uint32_t> saved = SaveSnapshot(store, handle, partial, std::move(index));
  if (absl::Status status = saved.ok() ? files::Rename(partial, complete) : saved.status();
      !status.ok()) {
    WarnIfFailed(files::RemoveOwnFiles(partial));
    return status;
  }
  ABSL_RETURN_IF_ERROR(files::SyncFolder(path_));
  ABSL_RETURN_IF_ERROR(lock_->Sync());
  LOG(INFO) << "Saved " << *saved << " sequences of cache " << Quoted(handle.cache->name())
            << " in " << complete;
  WarnIfFailed(Retire(handle.cache->name()));
  return absl::OkStatus();
}

absl::Status SnapshotDir::Save(Core& core, TransferStore& store) {
  absl::Status status = files::MakeFolder(path_);
  for (const std::shared_ptr<Cache>& cache : core.caches().List()) {
    ABSL_ASSIGN_OR_RETURN(const SequenceStore::Handle handle,
                          store.sequences().Open(cache->name()));
    if (handle.managed() == nullptr) continue;
    status.Update(Prefixed("cache " + Quoted(cache->name()) + ": ", SaveCache(store, handle)));
  }
  return status;
}

}  // namespace attnprep::service
