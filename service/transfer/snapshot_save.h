#ifndef ATTNPREP_SERVICE_TRANSFER_SNAPSHOT_SAVE_H_
#define ATTNPREP_SERVICE_TRANSFER_SNAPSHOT_SAVE_H_

#include <cstdint>
#include <filesystem>

#include "absl/status/statusor.h"
#include "service/sequences/sequence_store.h"

namespace attnprep::service {

// Writes a managed cache into an empty folder, each page once, and returns how many sequences that
// is. No RPC may be running.
absl::StatusOr<uint32_t> SaveSnapshot(SequenceStore& store, const SequenceStore::Handle& handle,
                                      const std::filesystem::path& folder);

}  // namespace attnprep::service

#endif  // ATTNPREP_SERVICE_TRANSFER_SNAPSHOT_SAVE_H_
