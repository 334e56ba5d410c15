#ifndef ATTNPREP_SERVICE_TRANSFER_TRANSFER_PROGRESS_H_
#define ATTNPREP_SERVICE_TRANSFER_TRANSFER_PROGRESS_H_

#include <cstdint>
#include <deque>
#include <limits>
#include <map>
#include <string>

#include "absl/container/flat_hash_map.h"
#include "absl/functional/function_ref.h"
#include "absl/status/statusor.h"
#include "absl/synchronization/mutex.h"
#include "absl/time/time.h"
#include "service/scheduler/scheduler.h"

namespace attnprep::service {

// How far the latest transfers into a cache have come. Thread-safe.
//
// Callers choose the names, so one may be shared, sent again or used again. Each sender therefore
// has its own progress, and a layer has arrived when all of a name's senders have delivered it. A
// name begins a new round when it gets a sender while no import is under way.
class TransferProgress {
 public:
  static constexpr uint32_t kAllLayers = std::numeric_limits<uint32_t>::max();
  // The sender that SignalLayer speaks for.
  static constexpr uint64_t kExternal = 0;

  // The other methods take only names that pass this.
  static absl::Status CheckName(const std::string& transfer);

  explicit TransferProgress(uint32_t last_layer) : last_layer_(last_layer) {}

  // Adds an import, and returns it as a sender, which must end in Fail, Leave or a Signal of
  // kAllLayers. `pages` stands for the pages that it writes, and is empty for a sequence.
  absl::StatusOr<uint64_t> Join(const std::string& transfer, const std::string& pages);
  // The import has its sequence, and takes the name over from those of earlier rounds.
  void Identify(const std::string& transfer, uint64_t sender, uint64_t sequence);
  // `layer` and all before it are in place.
  void Signal(const std::string& transfer, uint64_t sender, uint32_t layer);
  // No layer of it may be used any more.
  void Fail(const std::string& transfer, uint64_t sender, const absl::Status& why);
  // The import was refused before it wrote anything. It fails the name only if it is alone there.
  void Leave(const std::string& transfer, uint64_t sender, const absl::Status& why);

  // `exists` says whether an id still names a sequence.
  absl::Status Wait(const std::string& transfer, uint32_t layer, absl::Duration timeout,
                    absl::FunctionRef<bool(uint64_t)> exists, CallerCheck check);

 private:
  struct Sender {
    uint64_t layers = 0;
    absl::Status status;
    bool importing = false;
    bool first = false;  // It began its round.
    std::string pages;
    uint64_t sequence = 0;
  };
  struct Progress {
    bool Importing() const;
    uint64_t Layers() const;
    absl::Status Failure() const;

    std::map<uint64_t, Sender> senders;
    uint64_t round = 0;   // Below the numbers of its imports, and above earlier ones.
    uint64_t waited = 0;  // The layers that waits have been given in this round.
    bool failure_reported = false;
  };

  Progress& Touch(const std::string& transfer) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  void BeginRound(Progress& progress) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  // Whether the round has served its consumer, so that a wait for `layer` means the next.
  bool Spent(const Progress& progress, uint32_t layer) const;

  const uint32_t last_layer_;
  absl::Mutex mutex_;
  absl::CondVar changed_;  // With conditions, each unlock would evaluate every waiter's.
  uint64_t serial_ ABSL_GUARDED_BY(mutex_) = kExternal;  // Numbers rounds and senders.
  absl::flat_hash_map<std::string, Progress> transfers_ ABSL_GUARDED_BY(mutex_);
  std::deque<std::string> order_ ABSL_GUARDED_BY(mutex_);  // Oldest first.
};

}  // namespace attnprep::service

#endif  // ATTNPREP_SERVICE_TRANSFER_TRANSFER_PROGRESS_H_
