#include "service/scheduler/allocator.h"

#include <algorithm>
#include <utility>

#include "absl/log/log.h"
#include "absl/status/status_macros.h"
#include "absl/strings/str_cat.h"
#include "base/backoff.h"

namespace attnprep::service {
namespace {

// A wait for freeing that a request does not sit out, and that an operator is told of.
constexpr absl::Duration kNoticeable = absl::Seconds(2);
constexpr std::string_view kStallHoldsMemory =
    "Released memory cannot be freed while a stalled client's work waits on the device, which "
    "--stall_timeout ends";

}  // namespace

Allocator::Allocator(runtime::Device& device, Scheduler& scheduler, Metrics& metrics)
    : device_(device),
      scheduler_(scheduler),
      allocations_(metrics.Counter("allocations_total", "Device allocations and imports.")) {
  for (const char* use : {"cache", "region", "imported"}) {
    bytes_.push_back(&metrics.Gauge("memory_bytes", "Device memory that the service has mapped.",
                                    {{"use", use}}));
  }
  sweeper_ = std::thread([this] { Sweep(); });
}

Allocator::~Allocator() {
  {
    const absl::MutexLock lock(mutex_);
    stopping_ = true;
  }
  sweeper_.join();
}

absl::StatusOr<std::shared_ptr<runtime::Memory>> Allocator::Allocate(uint64_t bytes, Use use) {
  return Make(use, [&] { return device_.Allocate(bytes); });
}

absl::StatusOr<std::shared_ptr<RegisteredRegion>> Allocator::Import(
    const v1::MemoryHandle& handle) {
  const auto unmapped = std::make_shared<absl::Notification>();
  ABSL_ASSIGN_OR_RETURN(auto memory, Make(
                                         Use::kImported, [&] { return device_.Import(handle); },
                                         [unmapped] { unmapped->Notify(); }));
  return std::make_shared<RegisteredRegion>(std::move(memory), unmapped);
}

absl::StatusOr<std::shared_ptr<runtime::Memory>> Allocator::AllocateDurable(uint64_t bytes) {
  return Make(Use::kCache, [&] { return device_.AllocateDurable(bytes); });
}

absl::StatusOr<std::shared_ptr<runtime::Memory>> Allocator::MapDurable(int descriptor,
                                                                       uint64_t bytes) {
  return Make(Use::kCache, [&] { return device_.MapDurable(descriptor, bytes); });
}

absl::StatusOr<std::shared_ptr<runtime::Memory>> Allocator::Make(Use use,
                                                                 absl::FunctionRef<Made()> make,
                                                                 std::function<void()> after) {
  Made memory = make();
  if (!memory.ok()) {
    // What was dropped may hold the room, or an older import of the same address.
    scheduler_.Collect();
    const bool swept = mutex_.LockWhenWithTimeout(
        absl::Condition(+[](int64_t* n) { return *n == 0; }, &undestroyed_), kNoticeable);
    mutex_.unlock();
    memory = make();
    if (!swept && absl::IsResourceExhausted(memory.status())) {
      return absl::ResourceExhaustedError(
          absl::StrCat(memory.status().message(), ". ", kStallHoldsMemory, "; try again then"));
    }
  }
  ABSL_RETURN_IF_ERROR(memory.status());
  allocations_.Increment();
  prometheus::Gauge* gauge = bytes_[static_cast<int>(use)];
  const double bytes = (*memory)->bytes().size();
  gauge->Increment(bytes);
  return Adopt(*std::move(memory), [gauge, bytes, after = std::move(after)] {
    gauge->Decrement(bytes);
    after();
  });
}

bool Allocator::AwaitUnmapped(
    absl::Span<const std::shared_ptr<const absl::Notification>> unmapped) {
  const uint64_t blocked_before = blocked_sweeps_;
  const absl::Time deadline = absl::Now() + kNoticeable;
  scheduler_.Collect();
  for (Backoff backoff; !std::ranges::all_of(unmapped, &absl::Notification::HasBeenNotified);
       backoff.Pause()) {
    if (blocked_sweeps_ != blocked_before || absl::Now() > deadline) return false;
  }
  return true;
}

void Allocator::Discard(absl::AnyInvocable<void()> destroy) {
  const absl::MutexLock lock(mutex_);
  discarded_.push_back(std::move(destroy));
  ++undestroyed_;
}

void Allocator::Sweep() {
  const auto wanted = [this]() ABSL_NO_THREAD_SAFETY_ANALYSIS {
    return stopping_ || !discarded_.empty();
  };
  const auto destroy_all = [this] {
    mutex_.lock();
    auto batch = std::exchange(discarded_, {});
    mutex_.unlock();
    for (auto& destroy : batch) destroy();
    const absl::MutexLock lock(mutex_);
    undestroyed_ -= std::ssize(batch);
  };
  while (true) {
    {
      const absl::MutexLock lock(mutex_, absl::Condition(&wanted));
      if (discarded_.empty()) return;
    }
    const absl::Time start = absl::Now();
    while (!scheduler_.WhileNoStreamBlocks(destroy_all)) {
      ++blocked_sweeps_;
      if (absl::Now() - start > kNoticeable) {
        LOG_EVERY_N_SEC(WARNING, 60) << kStallHoldsMemory;
      }
      absl::SleepFor(Scheduler::kRetry);
    }
  }
}

}  // namespace attnprep::service
