// Joins a cache's SequenceTable to its step buffers on the device.
#ifndef ATTNPREP_SERVICE_SEQUENCES_MANAGED_CACHE_H_
#define ATTNPREP_SERVICE_SEQUENCES_MANAGED_CACHE_H_

#include <array>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <string>

#include "absl/cleanup/cleanup.h"
#include "absl/status/statusor.h"
#include "absl/synchronization/mutex.h"
#include "absl/time/time.h"
#include "attnprep/v1/sequences.pb.h"
#include "kernels/common/step_layout.h"
#include "runtime/device.h"
#include "service/cache/cache.h"
#include "service/core/core.h"
#include "service/metrics.h"
#include "service/sequences/sequence_table.h"
#include "service/sequences/table_journal.h"

namespace attnprep::service {

// The timeout that a request's `timeout_ms` asks for.
absl::StatusOr<absl::Duration> Timeout(uint32_t timeout_ms);

struct StepCounters {
  explicit StepCounters(Metrics& metrics);

  Metrics& metrics;
  prometheus::Counter& committed;
  prometheus::Counter& failed;
  prometheus::Counter& moved_pages;
};

// Thread-safe. Its methods need the cache to be alive; its destructor does not.
class ManagedCache {
 public:
  // `cache` is managed, and has had no step in this service. `stream` never waits for a client.
  // DATA_LOSS if its journal fails a check.
  static absl::StatusOr<std::unique_ptr<ManagedCache>> Create(const Cache& cache,
                                                              runtime::Stream& stream,
                                                              StepCounters counters);

  // Returns what `body` does with the table, which it has to itself.
  template <typename Body>
  auto WithTable(const Body& body) {
    const absl::MutexLock lock(mutex_);
    const absl::Cleanup flush = [this]() ABSL_NO_THREAD_SAFETY_ANALYSIS { Flush(); };
    return body(table_);
  }
  // Leaves a durable cache's journal without calls that the next release would have to repeat.
  void Checkpoint();

  // These do what their RPCs say.
  absl::Status Append(const v1::AppendRequest& request, v1::Step& step);
  absl::Status Cancel(uint64_t ticket, v1::CancelResponse& response);
  absl::Status Commit(Core& core, const v1::CommitRequest& request, CallerCheck check,
                      v1::CommitResponse& response);
  absl::Status Recover(const Scheduler& scheduler, CallerCheck check,
                       v1::RecoverResponse& response);

 private:
  ManagedCache(const Cache& cache, runtime::Stream& stream, StepCounters counters);
  absl::Status Restore(KeptCache& kept);
  // After each change to the table, and before the device or a client hears of it.
  void Flush() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_) {
    if (journal_ != nullptr) journal_->Flush();
  }
  absl::Status WriteStarts(uint64_t step) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  uint64_t SlotOffset(uint64_t step) const {
    return layout_.ring + step % kernels::kStepSlots * layout_.slot_bytes;
  }
  absl::Status Write(uint64_t offset, const void* data, size_t bytes);
  absl::Status Read(uint64_t offset, void* data, size_t bytes);
  absl::Status MovePages(std::span<const Pools::Move> moves);
  // Each move is two copies, as TableJournal::Moves counts them.
  absl::Status CopyMoved(std::span<const Pools::Move> moves, size_t first_copy)
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  // Sets the member at `offset` of each view's kernels::ViewRecord to 0.
  absl::Status ClearRecords(size_t offset);
  // Lets the next rows decide the FP8 scales, if `descriptor` holds the only rows that there are.
  absl::Status ForgetScales(const SequenceTable::StepDescriptor& descriptor)
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  // Why a step that ended so must not count, or nothing.
  absl::StatusOr<std::string> Objection(kernels::StepOutcome outcome)
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  // Commits a step that has ended, and tells the device of the later steps that this moves.
  absl::Status Settle(const v1::CommitRequest& request, kernels::StepOutcome outcome,
                      v1::CommitResponse& response) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  // Whether no process is left that could end the next step.
  bool EngineIsDead(Core& core, const kernels::StepProgress& progress) const;
  void Describe(const SequenceTable::StepDescriptor& descriptor, v1::Step& step) const;

  const Cache& cache_;
  runtime::Stream& stream_;
  const StepCounters counters_;
  const kernels::StepShape shape_;
  const kernels::StepLayout layout_;
  const uint64_t steps_offset_;  // In the slab.

  uint32_t inherited_engine_ = 0;  // It may be running, though it has no connection here.

  absl::Mutex mutex_;
  SequenceTable table_ ABSL_GUARDED_BY(mutex_);
  std::unique_ptr<TableJournal> journal_ ABSL_GUARDED_BY(mutex_);  // Null unless it is durable.
  std::string slot_ ABSL_GUARDED_BY(mutex_);  // A slot of the ring, on its way to the device.
  struct Scheduled {
    absl::Time at;
    uint64_t tokens = 0;
  };
  std::array<Scheduled, kernels::kStepSlots> scheduled_ ABSL_GUARDED_BY(mutex_);  // For metrics.
  bool weights_set_ ABSL_GUARDED_BY(mutex_) = false;
};

}  // namespace attnprep::service

#endif  // ATTNPREP_SERVICE_SEQUENCES_MANAGED_CACHE_H_
