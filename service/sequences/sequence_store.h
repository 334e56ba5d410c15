// The sequences of each cache, and the weights that made them.
#ifndef ATTNPREP_SERVICE_SEQUENCES_SEQUENCE_STORE_H_
#define ATTNPREP_SERVICE_SEQUENCES_SEQUENCE_STORE_H_

#include <map>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <string_view>

#include "absl/status/statusor.h"
#include "absl/synchronization/mutex.h"
#include "attnprep/v1/sequences.pb.h"
#include "service/core/core.h"
#include "service/sequences/managed_cache.h"
#include "service/sequences/weights_record.h"

namespace attnprep::service {

// Thread-safe. A core has one, which must not outlive it.
class SequenceStore {
 public:
  struct State {
    State(const Cache& cache, runtime::Stream& stream, std::unique_ptr<ManagedCache> given)
        : managed(std::move(given)), weights(cache, stream, managed.get()) {}

    std::unique_ptr<ManagedCache> managed;  // Null unless the cache is managed.
    WeightsRecord weights;
  };
  // Keeps sequences elsewhere, and must not bring back a key that has come to mean other tokens.
  // It is told before the caller gets its reply.
  class Copies {
   public:
    virtual ~Copies() = default;
    // From position `kept` on, the key stands for other tokens. Without that it is new or released.
    virtual void KeyChanged(const std::string& cache, const std::string& key,
                            std::optional<uint32_t> kept) = 0;
    virtual void CacheDeleted(const std::string& cache) = 0;
  };
  // Keeps a cache and its state alive, even if the cache is deleted.
  struct Handle {
    std::shared_ptr<Cache> cache;
    std::shared_ptr<State> state;

    ManagedCache* managed() const { return state->managed.get(); }
  };
  // Takes over the sequences of adopted caches, and refuses a cache if they fail a check.
  static absl::StatusOr<std::unique_ptr<SequenceStore>> Create(Core& core);
  // As ManagedCache::Checkpoint, for all.
  void Checkpoint();

  absl::StatusOr<Handle> Open(std::shared_ptr<Cache> cache);
  absl::StatusOr<Handle> Open(const std::string& cache);
  // FAILED_PRECONDITION unless the cache is managed.
  absl::StatusOr<Handle> OpenManaged(const std::string& cache);

  // As DeleteCache.
  absl::Status Delete(const std::string& cache);
  // Refuses a write to device memory that would change the weights under a cache's sequences.
  absl::Status CheckWrite(std::span<const std::byte> to, std::string_view data);

  // Call it before any RPC runs. `copies` must outlive them all.
  void set_copies(Copies* copies) { copies_ = copies; }
  void KeyChanged(const std::string& cache, const std::string& key,
                  std::optional<uint32_t> kept = {}) {
    if (copies_ != nullptr) copies_->KeyChanged(cache, key, kept);
  }

  // For small copies. It never waits for a client.
  runtime::Stream& stream() { return *stream_; }

 private:
  explicit SequenceStore(Core& core);

  Core& core_;
  const StepCounters steps_;
  std::unique_ptr<runtime::Stream> stream_;  // Writes steps, and reads their outcomes.
  Copies* copies_ = nullptr;
  absl::Mutex mutex_;
  // Made on first use, and dropped some time after their caches.
  std::map<std::weak_ptr<Cache>, std::shared_ptr<State>, std::owner_less<>> states_
      ABSL_GUARDED_BY(mutex_);
};

}  // namespace attnprep::service

#endif  // ATTNPREP_SERVICE_SEQUENCES_SEQUENCE_STORE_H_
