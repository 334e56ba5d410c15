#ifndef ATTNPREP_SERVICE_TRANSFER_SNAPSHOT_LOAD_H_
#define ATTNPREP_SERVICE_TRANSFER_SNAPSHOT_LOAD_H_

#include "absl/functional/function_ref.h"
#include "absl/status/status.h"
#include "service/transfer/snapshot.h"
#include "service/transfer/transfer_store.h"

namespace attnprep::service {

// Loads a snapshot's weights and stored sequences into the cache of its name, and warns of each
// sequence that is damaged or does not fit. An error means that the cache can take none of it, or
// is that of `check`. No RPC may be running.
absl::Status LoadSnapshot(TransferStore& store, Snapshot& snapshot,
                          absl::FunctionRef<absl::Status()> check);

}  // namespace attnprep::service

#endif  // ATTNPREP_SERVICE_TRANSFER_SNAPSHOT_LOAD_H_
