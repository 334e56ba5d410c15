#include "service/transfer/transfer_store.h"

#include "absl/status/status_macros.h"

namespace attnprep::service {
namespace {

prometheus::Counter& TransferCounter(Metrics& metrics, const std::string& direction) {
  return metrics.Counter("transfer_bytes_total", "Bytes of complete exports and imports.",
                         {{"direction", direction}});
}

}  // namespace

TransferStore::TransferStore(Metrics& metrics, SequenceStore& sequences)
    : exported_bytes(TransferCounter(metrics, "export")),
      imported_bytes(TransferCounter(metrics, "import")),
      sequences_(sequences) {}

absl::StatusOr<std::unique_ptr<TransferStore>> TransferStore::Create(Core& core,
                                                                     SequenceStore& sequences) {
  std::unique_ptr<TransferStore> store(new TransferStore(core.metrics(), sequences));
  ABSL_ASSIGN_OR_RETURN(store->mover_, PageMover::Create(core));
  return store;
}

TransferProgress& TransferStore::ProgressOf(const std::shared_ptr<Cache>& cache) {
  const uint32_t last_layer =
      cache->model() != nullptr ? cache->model()->layers().rbegin()->index() : 0;
  const absl::MutexLock lock(mutex_);
  std::erase_if(progress_, [](const auto& entry) { return entry.first.expired(); });
  return progress_.try_emplace(cache, last_layer).first->second;
}

}  // namespace attnprep::service
