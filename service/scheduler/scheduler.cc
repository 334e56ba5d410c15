// The scheduler's request path: submitting, launching and waiting. monitor.cc has the rest.
#include "service/scheduler/scheduler.h"

#include <algorithm>
#include <utility>

#include "absl/status/status_macros.h"
#include "absl/strings/str_format.h"
#include "base/backoff.h"
#include "service/scheduler/queue.h"

namespace attnprep::service {
namespace {

using runtime::Load;

// A stream takes about a thousand commands before a launch blocks, which it must never do behind a
// wait for a client.
constexpr int kMaxLaunchedCost = 192;
// Besides its own commands, an entry has a wait and two writes.
constexpr int kEntryCost = 3;
constexpr uint64_t kMaxQueues = 8192;

absl::Status CheckTakes(const Queue& queue, uint64_t count, uint32_t max_queued) {
  if (queue.closed) return absl::FailedPreconditionError("the connection or plan is closed");
  ABSL_RETURN_IF_ERROR(queue.failure);
  const uint64_t waiting = queue.entries.size() + queue.releases.size();
  if (waiting + count <= max_queued) return absl::OkStatus();
  return absl::ResourceExhaustedError(absl::StrFormat(
      "%d calls, releases or steps are waiting, and %d more would pass --max_queued, which is %d",
      waiting, count, max_queued));
}

}  // namespace

absl::StatusOr<std::unique_ptr<Scheduler>> Scheduler::Create(
    runtime::Device& device, const Options& options, Metrics& metrics,
    std::function<void(const absl::Status&)> on_fatal) {
  std::unique_ptr<Scheduler> scheduler(
      new Scheduler(device, options, metrics, std::move(on_fatal)));
  ABSL_RETURN_IF_ERROR(scheduler->Init());
  return scheduler;
}

Scheduler::Scheduler(runtime::Device& device, const Options& options, Metrics& metrics,
                     std::function<void(const absl::Status&)> on_fatal)
    : device_(device), options_(options), metrics_(metrics), on_fatal_(std::move(on_fatal)) {}

absl::Status Scheduler::Init() {
  constexpr uint64_t kBytes = kMaxQueues * Arena::kAlignment;
  const std::string name = "table of connections and plans";
  const std::string cure = "release some plans";
  ABSL_ASSIGN_OR_RETURN(auto host, device_.AllocateHost(kBytes));
  host_words_ = std::make_unique<Arena>(std::move(host), name, cure);
  ABSL_ASSIGN_OR_RETURN(auto memory, device_.Allocate(kBytes));
  device_words_ = std::make_unique<Arena>(std::move(memory), name, cure);
  ABSL_ASSIGN_OR_RETURN(counters_, device_words_->Allocate(sizeof(kernels::Counters)));
  ABSL_ASSIGN_OR_RETURN(shared_, device_.NewStream());
  ABSL_ASSIGN_OR_RETURN(control_, device_.NewStream());
  const absl::MutexLock lock(mutex_);
  for (uint32_t i = 0; i < options_.lanes; ++i) {
    ABSL_ASSIGN_OR_RETURN(lanes_.emplace_back(), device_.NewStream());
    free_lanes_.push_back(lanes_.back().get());
  }
  monitor_ = std::thread([this] { Monitor(); });
  return absl::OkStatus();
}

kernels::Context Scheduler::context() const {
  return {.counters = reinterpret_cast<kernels::Counters*>(counters_->bytes().data())};
}

absl::StatusOr<std::shared_ptr<Queue>> Scheduler::NewQueue(QueueOptions options) {
  auto queue = std::make_shared<Queue>();
  ABSL_ASSIGN_OR_RETURN(queue->host_block, host_words_->Allocate(sizeof(Queue::Words)));
  queue->words() = {};
  if (options.abort == nullptr) {
    ABSL_ASSIGN_OR_RETURN(queue->device_block, device_words_->Allocate(sizeof(uint32_t)));
    options.abort = reinterpret_cast<uint32_t*>(queue->device_block->bytes().data());
    ABSL_RETURN_IF_ERROR(control_->Write(options.abort, 0));
    ABSL_RETURN_IF_ERROR(control_->Synchronize());
  }
  for (auto* event : {&queue->sample.submitted, &queue->sample.started, &queue->sample.ended}) {
    ABSL_ASSIGN_OR_RETURN(*event, device_.NewEvent());
  }
  queue->options = std::move(options);
  return queue;
}

absl::StatusOr<uint64_t> Scheduler::Submit(const std::shared_ptr<Queue>& queue, Work work) {
  const absl::MutexLock lock(mutex_);
  ABSL_RETURN_IF_ERROR(fatal_);
  Retire(*queue);
  ABSL_RETURN_IF_ERROR(CheckTakes(*queue, 1, options_.max_queued));
  const uint64_t number = ++queue->last_submitted;
  last_submit_ = absl::Now();
  if (queue->entries.empty()) queue->head_since = last_submit_;
  Queue::Sample& sample = queue->sample;
  if (number % Queue::Sample::kEvery == 1 && sample.number == 0 &&
      control_->Record(*sample.submitted).ok()) {
    sample.number = number;
  }
  work.cost += kEntryCost;
  const bool relayed =
      queue->entries.emplace_back(Entry{.work = std::move(work), .number = number}).HasEvents();
  ++queued_;
  Activate(queue);
  LaunchReady(*queue);
  if (relayed || queue->launched < queue->entries.size()) wake_.Signal();
  ABSL_RETURN_IF_ERROR(queue->failure);
  return number;
}

uint64_t Scheduler::LastSubmitted(const Queue& queue) const {
  const absl::MutexLock lock(mutex_);
  return queue.last_submitted;
}

absl::Status Scheduler::CheckRoom(Queue& queue, uint32_t count) {
  const absl::MutexLock lock(mutex_);
  Retire(queue);
  return CheckTakes(queue, count, options_.max_queued);
}

absl::Status Scheduler::HoldUntil(const std::shared_ptr<Queue>& queue, Fences after, Holds holds) {
  if (Reached(after)) return absl::OkStatus();
  const absl::MutexLock lock(mutex_);
  ABSL_RETURN_IF_ERROR(CheckTakes(*queue, 1, options_.max_queued));
  queue->releases.push_back({std::move(after), std::move(holds)});
  Activate(queue);
  return absl::OkStatus();
}

bool Scheduler::Holding(const Queue& queue) const {
  const absl::MutexLock lock(mutex_);
  return !queue.entries.empty() || !queue.releases.empty();
}

void Scheduler::Activate(const std::shared_ptr<Queue>& queue) {
  if (!std::exchange(queue->active, true)) active_.push_back(queue);
  if (poll_interval_ == absl::InfiniteDuration()) wake_.Signal();
}

void Scheduler::LaunchReady(Queue& queue) {
  while (fatal_.ok() && queue.launched < queue.entries.size()) {
    Entry& entry = queue.entries[queue.launched];
    if (!Admit(queue, entry)) return;
    if (queue.launched++ == 0 && entry.work.unblock != nullptr) queue.head_since = absl::Now();
    queue.launched_cost += entry.work.cost;
    const uint64_t number = entry.number;
    if (const absl::Status launched = Launch(queue, entry); !launched.ok()) Fail(queue, launched);
    if (!fatal_.ok()) return;
    absl::Status marked;
    if (uint64_t* timelines = queue.options.timelines) {
      marked = queue.stream->Write(timelines + runtime::kDoneTimeline, number);
    }
    marked.Update(queue.stream->Write(&queue.words().done, number));
    SetFatal(marked);
    queue.last_launched = number;
  }
}

// Finds the queue a stream for `entry`, or says that it must wait on the host for now.
bool Scheduler::Admit(Queue& queue, Entry& entry) {
  if (!queue.failure.ok()) entry.reached = true;
  const bool waits = entry.Waits();
  const bool needs_lane = entry.work.unblock != nullptr;
  if (waits && (pauses_ > 0 || absl::Now() < queue.paused_until)) return false;
  if ((queue.launched > 0 || (waits && !needs_lane)) &&
      queue.launched_cost + entry.work.cost > kMaxLaunchedCost) {
    return false;
  }
  if (queue.stream == shared_.get()) return !waits;
  // While others stand in line, a queue lets its lane drain and gives it up.
  if (queue.stream != nullptr) return lane_line_.empty();

  if (free_lanes_.empty()) {
    for (const auto& other : active_) {
      if (other.get() != &queue) Retire(*other);
    }
  }
  if (!free_lanes_.empty() && (lane_line_.empty() || lane_line_.front() == &queue)) {
    if (!lane_line_.empty()) lane_line_.pop_front();
    queue.stream = free_lanes_.back();
    free_lanes_.pop_back();
  } else if (!waits) {
    queue.stream = shared_.get();
  } else if (needs_lane && std::ranges::count(lane_line_, &queue) == 0) {
    lane_line_.push_back(&queue);
  }
  return queue.stream != nullptr;
}

absl::Status Scheduler::Launch(Queue& queue, Entry& entry) {
  runtime::Stream& stream = *queue.stream;
  if (!entry.reached) {
    entry.behind_wait = true;
    for (const Fence& fence : entry.work.after) {
      ABSL_RETURN_IF_ERROR(fence.event == nullptr
                               ? stream.WaitAtLeast(fence.word, fence.value)
                               : stream.WaitAtLeast(&queue.words().relay, entry.number));
    }
    entry.relayed = entry.HasEvents();
  }
  kernels::Context kernel_context = context();
  kernel_context.abort = queue.options.abort;
  if (queue.sample.number != entry.number) return entry.work.enqueue(stream, kernel_context);
  ABSL_RETURN_IF_ERROR(stream.Record(*queue.sample.started));
  ABSL_RETURN_IF_ERROR(entry.work.enqueue(stream, kernel_context));
  return stream.Record(*queue.sample.ended);
}

absl::Status Scheduler::Wait(Queue& queue, uint64_t number, absl::FunctionRef<absl::Status()> check,
                             Until until) {
  const auto arrived = [&] {
    return (until == Until::kEnded ? Load(&queue.words().done) : queue.last_launched.load()) >=
           number;
  };
  for (Backoff backoff(absl::ToChronoNanoseconds(kLongestCallerPoll)); !arrived() && !broken_;
       backoff.Pause()) {
    ABSL_RETURN_IF_ERROR(check());
  }
  const absl::MutexLock lock(mutex_);
  Retire(queue);
  return number >= queue.first_failed ? queue.failure : absl::OkStatus();
}

}  // namespace attnprep::service
