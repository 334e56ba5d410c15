#ifndef ATTNPREP_SERVICE_TRANSFER_SNAPSHOT_SAVE_H_
#define ATTNPREP_SERVICE_TRANSFER_SNAPSHOT_SAVE_H_

#include <cstdint>
#include <filesystem>

#include "absl/status/statusor.h"
#include "attnprep/v1/snapshot.pb.h"
#include "service/transfer/transfer_store.h"

namespace attnprep::service {

// Writes a managed cache into an empty folder, each page once, and returns how many sequences that
// is. `index` says only what it replaces. No RPC may be running.
absl::StatusOr<uint32_t> SaveSnapshot(TransferStore& store, const SequenceStore::Handle& handle,
                                      const std::filesystem::path& folder, v1::SnapshotIndex index);

}  // namespace attnprep::service

#endif  // ATTNPREP_SERVICE_TRANSFER_SNAPSHOT_SAVE_H_
