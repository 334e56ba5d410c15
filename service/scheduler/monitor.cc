// The scheduler's other half: retiring work, timeouts, failure and the thread that sees to them.
#include <algorithm>
#include <utility>

#include "absl/log/log.h"
#include "absl/status/status_macros.h"
#include "absl/strings/str_format.h"
#include "base/backoff.h"
#include "base/text.h"
#include "service/scheduler/queue.h"
#include "service/scheduler/scheduler.h"

namespace attnprep::service {
namespace {

using runtime::Load;
using runtime::Store;

// How long a closed queue's work may still wait for its client.
constexpr absl::Duration kClosingGrace = absl::Milliseconds(200);
// How long WhileNoStreamBlocks pauses the work that would block on a client: a few decode steps.
constexpr absl::Duration kLongestPause = absl::Milliseconds(250);
// The monitor stays up this long after the last call, so that the next need not wake it.
constexpr absl::Duration kLinger = absl::Milliseconds(100);
constexpr absl::Duration kUrgentInterval = absl::Microseconds(10);
constexpr absl::Duration kBusyInterval = absl::Milliseconds(1);
constexpr absl::Duration kLongestInterval = absl::Milliseconds(8);
// With no work to fail on it, only asking shows that the device is lost.
constexpr absl::Duration kIdleCheck = absl::Seconds(1);

}  // namespace

Scheduler::~Scheduler() {
  if (!monitor_.joinable()) return;
  Drain();
  {
    const absl::MutexLock lock(mutex_);
    stopping_ = true;
    wake_.Signal();
  }
  monitor_.join();
}

void Scheduler::Drain() {
  for (Backoff backoff;; backoff.Pause()) {
    Collect();
    const absl::MutexLock collecting(collect_mutex_);
    const absl::MutexLock lock(mutex_);
    if (active_.empty() && deferred_.empty()) return;
  }
}

void Scheduler::Close(const std::shared_ptr<Queue>& queue) {
  const absl::MutexLock lock(mutex_);
  queue->closed = true;
  Activate(queue);
}

void Scheduler::Abort(const std::shared_ptr<Queue>& queue, const absl::Status& why) {
  const absl::MutexLock lock(mutex_);
  Retire(*queue);
  Fail(*queue, why);
  Activate(queue);
}

bool Scheduler::Draining() const {
  const absl::MutexLock lock(mutex_);
  return std::ranges::any_of(active_, [](const auto& queue) {
    return (queue->closed || !queue->failure.ok()) && !queue->entries.empty();
  });
}

absl::Status Scheduler::health() const {
  if (!broken_) return absl::OkStatus();
  const absl::MutexLock lock(mutex_);
  return fatal_;
}

void Scheduler::CheckDevice() {
  const absl::MutexLock lock(mutex_);
  SetFatal(device_.Check());
}

void Scheduler::Retire(Queue& queue) {
  // After a fatal error nothing runs any more, launched or not.
  while (!queue.entries.empty() &&
         (!fatal_.ok() || queue.entries.front().number <= Load(&queue.words().done))) {
    Entry& entry = queue.entries.front();
    if (entry.work.on_done != nullptr && queue.failure.ok()) {
      if (const absl::Status status = entry.work.on_done(); !status.ok()) Fail(queue, status);
    }
    if (Queue::Sample& sample = queue.sample; sample.number == entry.number) {
      sample.number = 0;
      if (queue.failure.ok() && sample.ended->Reached()) {
        // The work can overtake the mark of its submission, which is on another stream.
        const double waited =
            sample.submitted->Reached() ? sample.started->SecondsSince(*sample.submitted) : 0;
        const double ran = sample.ended->SecondsSince(*sample.started);
        if (entry.work.unblock != nullptr) {  // It holds the engine's work between its stages too.
          metrics_.plan_step_seconds.Observe(ran);
        } else {
          metrics_.queue_seconds.Observe(std::max(0.0, waited));
          metrics_.device_seconds.Observe(ran);
        }
      }
    }
    if (queue.launched > 0) {
      --queue.launched;
      queue.launched_cost -= entry.work.cost;
    }
    deferred_.emplace_back([work = std::move(entry.work)] {});
    queue.entries.pop_front();
    queue.head_since = absl::Now();
    --queued_;
  }
  if (queue.launched == 0 && queue.stream != nullptr) {
    if (queue.stream != shared_.get()) free_lanes_.push_back(queue.stream);
    queue.stream = nullptr;
  }
}

// The client learns of the failure, and kernels of the abort, before any wait is let through.
void Scheduler::Fail(Queue& queue, const absl::Status& why) {
  if (!queue.failure.ok()) return;
  queue.failure = why;
  queue.first_failed = queue.last_submitted + 1 - queue.entries.size();
  if (uint64_t* timelines = queue.options.timelines) Store(timelines + runtime::kFailedTimeline, 1);
  if (!fatal_.ok()) return;
  absl::Status aborted = control_->Write(queue.options.abort, 1);
  aborted.Update(control_->Synchronize());
  SetFatal(aborted);
}

void Scheduler::SetFatal(const absl::Status& device_status) {
  if (device_status.ok() || !fatal_.ok()) return;
  fatal_ = absl::UnavailableError(
      absl::StrCat("the service has lost its device and must restart: ", device_status.message()));
  LOG(ERROR) << fatal_.message();
  for (const auto& queue : active_) Fail(*queue, fatal_);
  lane_line_.clear();
  broken_ = true;
  if (on_fatal_) deferred_.emplace_back([this, fatal = fatal_] { on_fatal_(fatal); });
  wake_.Signal();
}

// A client's late write may lower a word again, so this is repeated until the queue has drained.
absl::Status Scheduler::Unblock(Queue& queue) {
  Store(&queue.words().relay, runtime::kEndOfTime);
  for (size_t i = 0; i < queue.launched; ++i) {
    for (const Fence& fence : queue.entries[i].work.after) {
      if (fence.word != nullptr && !fence.Reached()) Store(fence.word, runtime::kEndOfTime);
    }
  }
  if (queue.launched == 0 || queue.entries.front().work.unblock == nullptr) return absl::OkStatus();
  ABSL_RETURN_IF_ERROR(queue.entries.front().work.unblock(*control_));
  return control_->Synchronize();
}

absl::Duration Scheduler::Poll(Queue& queue, absl::Time now) {
  Retire(queue);
  std::erase_if(queue.releases, [&](Queue::PendingRelease& release) {
    mutex_.AssertHeld();
    if (!Reached(release.after) && !(queue.closed && queue.entries.empty())) return false;
    deferred_.emplace_back([release = std::move(release)] {});
    return true;
  });
  if (queue.entries.empty()) {
    if (!queue.failure.ok() && queue.options.on_failure) {
      deferred_.emplace_back([notify = std::exchange(queue.options.on_failure, nullptr),
                              why = queue.failure] { notify(why); });
    }
    return queue.releases.empty() ? absl::InfiniteDuration() : kLongestInterval;
  }

  const absl::Duration age = now - queue.head_since;
  const absl::Duration timeout = std::min(queue.options.stall_timeout,
                                          queue.closed ? kClosingGrace : absl::InfiniteDuration());
  Entry& head = queue.entries.front();
  const bool awaits_client =
      head.AwaitsClient() || (queue.launched > 0 && head.work.unblock != nullptr);
  if (age > timeout && awaits_client && queue.failure.ok()) {
    if (!queue.closed) metrics_.stalls.Increment();
    Fail(queue,
         absl::AbortedError(absl::StrFormat(
             "the client kept the service waiting for %v, so its work was aborted", timeout)));
  }
  if (age > kLongestInterval) SetFatal(device_.Check());
  if (!fatal_.ok()) return kUrgentInterval;
  LaunchReady(queue);

  bool urgent = queue.launched < queue.entries.size() || !queue.failure.ok();
  if (!queue.failure.ok()) SetFatal(Unblock(queue));
  bool blocked = !queue.failure.ok();
  for (size_t i = 0; i < queue.launched; ++i) {
    Entry& entry = queue.entries[i];
    if (!entry.relayed) continue;
    blocked = blocked || !entry.FencesReached();
    if (!blocked) Store(&queue.words().relay, entry.number);
    entry.relayed = blocked;
    urgent = urgent || blocked;
  }
  return std::clamp(age / 32, urgent ? kUrgentInterval : kBusyInterval, kLongestInterval);
}

absl::Duration Scheduler::PollAll() {
  const absl::Time now = absl::Now();
  absl::Duration interval =
      now - last_submit_ < kLinger ? kLongestInterval : absl::InfiniteDuration();
  for (size_t i = 0; i < active_.size();) {
    const absl::Duration wanted = Poll(*active_[i], now);
    interval = std::min(interval, wanted);
    if (wanted != absl::InfiniteDuration()) {
      ++i;
      continue;
    }
    active_[i]->active = false;
    deferred_.emplace_back([queue = std::move(active_[i])] {});
    active_.erase(active_.begin() + i);
  }
  return interval;
}

void Scheduler::Collect() {
  const absl::MutexLock collecting(collect_mutex_);
  std::vector<absl::AnyInvocable<void()>> deferred;
  {
    const absl::MutexLock lock(mutex_);
    PollAll();
    deferred.swap(deferred_);
  }
  for (auto& item : deferred) item();
}

void Scheduler::Monitor() {
  while (true) {
    Collect();
    const absl::MutexLock lock(mutex_);
    if (stopping_) return;
    poll_interval_ = PollAll();
    if (deferred_.empty()) {
      const bool timed_out = wake_.WaitWithTimeout(&mutex_, std::min(poll_interval_, kIdleCheck));
      if (timed_out && poll_interval_ > kIdleCheck) SetFatal(device_.Check());
    }
    poll_interval_ = absl::ZeroDuration();
  }
}

bool Scheduler::WhileNoStreamBlocks(absl::FunctionRef<void()> body) {
  const absl::Time start = absl::Now();
  // When the longest of the waits that block a stream now began.
  const auto blocked_since = [this] {
    const absl::MutexLock lock(mutex_);
    absl::Time since = absl::InfiniteFuture();
    for (const auto& queue : active_) {
      Retire(*queue);
      if (queue->BlockedOnClient()) since = std::min(since, queue->head_since);
    }
    return since;
  };
  const auto pause = [this](int change) {
    const absl::MutexLock lock(mutex_);
    pauses_ += change;
    if (!active_.empty()) wake_.Signal();
  };
  pause(+1);
  absl::Time since;
  Backoff backoff;
  while ((since = blocked_since()) != absl::InfiniteFuture() &&
         absl::Now() - std::min(since, start) < kLongestPause) {
    backoff.Pause();
  }
  const bool unblocked = since == absl::InfiniteFuture();
  if (unblocked) body();
  {
    const absl::MutexLock lock(mutex_);
    for (const auto& queue : active_) {
      if (unblocked) {
        queue->paused_until = absl::InfinitePast();
      } else if (queue->BlockedOnClient()) {
        queue->paused_until = absl::Now() + kRetry + kLongestPause;
      }
    }
  }
  pause(-1);
  return unblocked;
}

}  // namespace attnprep::service
