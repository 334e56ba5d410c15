// Keeps the managed caches across restarts.
#ifndef ATTNPREP_SERVICE_TRANSFER_SNAPSHOT_DIR_H_
#define ATTNPREP_SERVICE_TRANSFER_SNAPSHOT_DIR_H_

#include <cstdint>
#include <filesystem>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "absl/functional/function_ref.h"
#include "absl/status/statusor.h"
#include "absl/synchronization/mutex.h"
#include "attnprep/v1/service.pb.h"
#include "base/files.h"
#include "service/transfer/snapshot.h"
#include "service/transfer/transfer_store.h"

namespace attnprep::service {

// The folder of --snapshot_dir, held against other services. Each save of a cache adds a numbered
// snapshot, and only then are the sequences that were loaded taken out of the earlier ones. What
// was not loaded stays, and every start tries it again.
//
// The methods of Copies are thread-safe. While the others run, no RPC may.
class SnapshotDir final : public SequenceStore::Copies {
 public:
  struct SavedCache {
    v1::CreateCacheRequest request;
    bool failed_before;  // The last start could not load it either.
  };

  // Makes the folder if it is missing.
  static absl::StatusOr<std::unique_ptr<SnapshotDir>> Open(const std::string& path);

  // The saved caches whose names are not declared. Create both kinds before Load.
  std::vector<SavedCache> CachesBesides(const std::vector<v1::CreateCacheRequest>& declared) const;
  // Warns of what it cannot load, and from then on follows the store's keys. An error of `check`
  // ends it.
  absl::Status Load(Core& core, TransferStore& store, absl::FunctionRef<absl::Status()> check);
  // Call it once clients can change the weights that were loaded. RPCs may be running.
  void MarkInUse();
  // A cache that fails keeps its last snapshot, and does not stop the others.
  absl::Status Save(Core& core, TransferStore& store);

  void KeyChanged(const std::string& cache, const std::string& key,
                  std::optional<uint32_t> kept) override;
  void CacheDeleted(const std::string& cache) override;

 private:
  struct Place {
    Snapshot* snapshot;
    uint32_t sequence;
  };

  SnapshotDir(std::filesystem::path path, std::unique_ptr<File> lock)
      : path_(std::move(path)), lock_(std::move(lock)) {}
  absl::Status SaveCache(TransferStore& store, const SequenceStore::Handle& handle);
  // Takes what the running cache had of them out of its snapshots.
  absl::Status Retire(const std::string& cache);

  const std::filesystem::path path_;  // That of the snapshots.
  const std::unique_ptr<File> lock_;
  uint64_t next_number_ = 0;

  absl::Mutex mutex_;                // Guards all below while RPCs run.
  std::vector<Snapshot> snapshots_;  // As at start, newest first.
  std::vector<Snapshot*> loaded_;    // Those that their caches took, whole or in part.
  std::multimap<std::pair<std::string, std::string>, Place> places_;  // By cache and key.
};

}  // namespace attnprep::service

#endif  // ATTNPREP_SERVICE_TRANSFER_SNAPSHOT_DIR_H_
