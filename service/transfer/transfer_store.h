#ifndef ATTNPREP_SERVICE_TRANSFER_TRANSFER_STORE_H_
#define ATTNPREP_SERVICE_TRANSFER_TRANSFER_STORE_H_

#include <map>
#include <memory>

#include "absl/status/statusor.h"
#include "absl/synchronization/mutex.h"
#include "service/sequences/sequence_store.h"
#include "service/transfer/page_mover.h"
#include "service/transfer/transfer_progress.h"

namespace attnprep::service {

// What all exports and imports share. Thread-safe. It must not outlive its sequences.
class TransferStore {
 public:
  static absl::StatusOr<std::unique_ptr<TransferStore>> Create(Core& core,
                                                               SequenceStore& sequences);

  SequenceStore& sequences() { return sequences_; }
  PageMover& mover() { return *mover_; }
  // It lives as long as the cache.
  TransferProgress& ProgressOf(const std::shared_ptr<Cache>& cache);

  prometheus::Counter& exported_bytes;
  prometheus::Counter& imported_bytes;

 private:
  TransferStore(Metrics& metrics, SequenceStore& sequences);

  SequenceStore& sequences_;
  std::unique_ptr<PageMover> mover_;
  absl::Mutex mutex_;
  // Made on first use, and dropped some time after their caches.
  std::map<std::weak_ptr<Cache>, TransferProgress, std::owner_less<>> progress_
      ABSL_GUARDED_BY(mutex_);
};

}  // namespace attnprep::service

#endif  // ATTNPREP_SERVICE_TRANSFER_TRANSFER_STORE_H_
