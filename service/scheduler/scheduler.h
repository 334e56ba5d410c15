// Runs clients' work on a few streams, so that a client that stalls stalls only itself.
#ifndef ATTNPREP_SERVICE_SCHEDULER_SCHEDULER_H_
#define ATTNPREP_SERVICE_SCHEDULER_SCHEDULER_H_

#include <atomic>
#include <cstdint>
#include <deque>
#include <functional>
#include <memory>
#include <thread>
#include <vector>

#include "absl/functional/function_ref.h"
#include "absl/status/statusor.h"
#include "absl/synchronization/mutex.h"
#include "absl/time/time.h"
#include "runtime/device.h"
#include "service/metrics.h"
#include "service/options.h"
#include "service/scheduler/arena.h"
#include "service/scheduler/work.h"

namespace attnprep::service {

// Polled while a request waits. Its error ends the wait.
using CallerCheck = absl::FunctionRef<absl::Status()>;

// The most time between two polls of a request that has waited long. There may be thousands.
inline constexpr absl::Duration kLongestCallerPoll = absl::Milliseconds(250);

// Work in order, and one piece of it. Only the scheduler looks inside: see queue.h.
struct Queue;
struct Entry;

struct QueueOptions {
  // The queue fails if its oldest work waits this long for the client.
  absl::Duration stall_timeout;
  // Optional. The client's timelines, where progress and failure are published.
  uint64_t* timelines = nullptr;
  // Optional. A device word to use as the abort word, instead of one of the scheduler's.
  uint32_t* abort = nullptr;
  // Kept as long as the queue: whatever holds those words.
  std::shared_ptr<void> keep;
  // Optional. Called once, without the scheduler's lock, when the queue has failed and drained.
  std::function<void(const absl::Status&)> on_failure;
};

// A queue with work in flight borrows a lane: a stream with a hardware queue to itself, which may
// therefore block on a client's word. Without a lane, work waits on the host until its
// fences are reached, and then runs on a shared stream. The service can write every word that a
// lane waits on, which is how a failed queue drains, with its abort word set.
//
// Work is launched by the thread that submits it. A monitor thread retires work, launches what had
// to wait, and enforces timeouts; without work it only checks the device now and then. Thread-safe.
class Scheduler {
 public:
  // `on_fatal` is called once if the device becomes unusable. The references must outlive it.
  static absl::StatusOr<std::unique_ptr<Scheduler>> Create(
      runtime::Device& device, const Options& options, Metrics& metrics,
      std::function<void(const absl::Status&)> on_fatal);
  ~Scheduler();

  // Waits until all queues, which must have been closed, are empty and hold nothing.
  void Drain();

  absl::StatusOr<std::shared_ptr<Queue>> NewQueue(QueueOptions options);
  // Takes no more work. What is queued still runs, unless it waits more than briefly for a client.
  void Close(const std::shared_ptr<Queue>& queue);
  // Aborts what is queued, and refuses more.
  void Abort(const std::shared_ptr<Queue>& queue, const absl::Status& why);

  // Returns the work's number in its queue, from 1. Never blocks.
  absl::StatusOr<uint64_t> Submit(const std::shared_ptr<Queue>& queue, Work work);
  // The number that Submit gave last, or 0.
  uint64_t LastSubmitted(const Queue& queue) const;
  // Whether the queue would take so much more work now.
  absl::Status CheckRoom(Queue& queue, uint32_t count);
  // Keeps `holds` until `after` is reached or the queue is closed. It does not delay later work.
  absl::Status HoldUntil(const std::shared_ptr<Queue>& queue, Fences after, Holds holds);
  // Whether the queue has work or holds that are yet to end.
  bool Holding(const Queue& queue) const;

  enum class Until { kLaunched, kEnded };
  // Returns the queue's error if the work was aborted. `check` is polled, and its error ends the
  // wait but not the work.
  absl::Status Wait(Queue& queue, uint64_t number, absl::FunctionRef<absl::Status()> check,
                    Until until = Until::kEnded);

  // Drops, before it returns, all that ended work and reached fences still hold. Call it before
  // refusing a request for lack of room, with no lock held that a Resource's destructor takes.
  void Collect();

  // Runs `body` at a moment when no lane is blocked on a client, and lets none block meanwhile.
  // Returns false without running it if that would take long. The queues that were in the way then
  // launch no more such work for a while, so a caller that tries again within kRetry gets its turn
  // once their lanes have drained. For calls that wait for the whole device, as unmapping does.
  bool WhileNoStreamBlocks(absl::FunctionRef<void()> body);
  static constexpr absl::Duration kRetry = absl::Milliseconds(50);

  // The shared stream, for the service's own work. Never make it wait for a client.
  runtime::Stream& stream() { return *shared_; }
  // For programs launched on it.
  kernels::Context context() const;

  // Not OK once the device is unusable.
  absl::Status health() const;
  // Asks the device, and makes a sticky error fatal.
  void CheckDevice();
  // Whether a queue that was closed or has failed still has work that has not ended.
  bool Draining() const;
  // Work that has been submitted and has not ended, in all queues.
  int64_t queued() const { return queued_; }

 private:
  Scheduler(runtime::Device& device, const Options& options, Metrics& metrics,
            std::function<void(const absl::Status&)> on_fatal);
  absl::Status Init();

  void Activate(const std::shared_ptr<Queue>& queue) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  void Retire(Queue& queue) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  void LaunchReady(Queue& queue) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  bool Admit(Queue& queue, Entry& entry) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  absl::Status Launch(Queue& queue, Entry& entry) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  absl::Status Unblock(Queue& queue) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  void Fail(Queue& queue, const absl::Status& why) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  void SetFatal(const absl::Status& device_status) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  // These return how soon they want to be called again.
  absl::Duration Poll(Queue& queue, absl::Time now) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  absl::Duration PollAll() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  void Monitor();

  runtime::Device& device_;
  const Options& options_;
  Metrics& metrics_;
  const std::function<void(const absl::Status&)> on_fatal_;
  std::unique_ptr<Arena> host_words_;
  std::unique_ptr<Arena> device_words_;
  std::shared_ptr<Arena::Block> counters_;
  std::unique_ptr<runtime::Stream> shared_;
  std::unique_ptr<runtime::Stream> control_;  // Only ever writes words, so it is never busy.
  std::vector<std::unique_ptr<runtime::Stream>> lanes_;
  std::atomic<int64_t> queued_ = 0;
  std::atomic<bool> broken_ = false;

  absl::Mutex collect_mutex_;  // PendingRelease while deferred_ is run. Taken before mutex_.
  mutable absl::Mutex mutex_;
  absl::CondVar wake_;
  absl::Status fatal_ ABSL_GUARDED_BY(mutex_);
  // The queues that need polling.
  std::vector<std::shared_ptr<Queue>> active_ ABSL_GUARDED_BY(mutex_);
  std::vector<runtime::Stream*> free_lanes_ ABSL_GUARDED_BY(mutex_);
  // Queues whose next work cannot start without a lane, in order of arrival.
  std::deque<Queue*> lane_line_ ABSL_GUARDED_BY(mutex_);
  int pauses_ ABSL_GUARDED_BY(mutex_) = 0;
  // To call and destroy without the lock.
  std::vector<absl::AnyInvocable<void()>> deferred_ ABSL_GUARDED_BY(mutex_);
  absl::Time last_submit_ ABSL_GUARDED_BY(mutex_);
  absl::Duration poll_interval_ ABSL_GUARDED_BY(mutex_);
  bool stopping_ ABSL_GUARDED_BY(mutex_) = false;
  std::thread monitor_;
};

}  // namespace attnprep::service

#endif  // ATTNPREP_SERVICE_SCHEDULER_SCHEDULER_H_
