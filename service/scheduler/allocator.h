#ifndef ATTNPREP_SERVICE_SCHEDULER_ALLOCATOR_H_
#define ATTNPREP_SERVICE_SCHEDULER_ALLOCATOR_H_

#include <atomic>
#include <cstdint>
#include <functional>
#include <memory>
#include <string_view>
#include <thread>
#include <vector>

#include "absl/functional/any_invocable.h"
#include "absl/status/statusor.h"
#include "absl/synchronization/mutex.h"
#include "runtime/device.h"
#include "service/metrics.h"
#include "service/scheduler/resource.h"
#include "service/scheduler/scheduler.h"

namespace attnprep::service {

// Makes device objects that any thread may drop at any time. Unmapping waits for the whole GPU, so
// a thread of its own does it, when no lane is blocked on a client. Thread-safe. It must outlive
// its results.
class Allocator {
 public:
  // Labels attnprep_memory_bytes.
  enum class Use { kCache, kRegion, kImported };

  Allocator(runtime::Device& device, Scheduler& scheduler, Metrics& metrics);
  ~Allocator();

  // Zeroed. Memory that was dropped but is still mapped is freed before this gives up.
  absl::StatusOr<std::shared_ptr<runtime::Memory>> Allocate(uint64_t bytes, Use use);
  absl::StatusOr<std::shared_ptr<RegisteredRegion>> Import(const v1::MemoryHandle& handle);
  // For a durable cache: a new one, and that of an earlier service.
  absl::StatusOr<std::shared_ptr<runtime::Memory>> AllocateDurable(uint64_t bytes);
  absl::StatusOr<std::shared_ptr<runtime::Memory>> MapDurable(int descriptor, uint64_t bytes);
  const v1::DeviceInfo& device() const { return device_.info(); }

  // Waits for `unmapped` of regions that were dropped. Returns false as soon as a stalled client
  // keeps it from unmapping, and after a while if something else still holds one.
  bool AwaitUnmapped(absl::Span<const std::shared_ptr<const absl::Notification>> unmapped);

  // Gives any other object the same end. `after` runs once it is destroyed.
  template <typename T>
  std::shared_ptr<T> Adopt(std::unique_ptr<T> object, std::function<void()> after = [] {}) {
    return {object.release(), [this, after = std::move(after)](T* dropped) {
              Discard([dropped, after] {
                delete dropped;
                after();
              });
            }};
  }

 private:
  using Made = absl::StatusOr<std::unique_ptr<runtime::Memory>>;

  absl::StatusOr<std::shared_ptr<runtime::Memory>> Make(
      Use use, absl::FunctionRef<Made()> make, std::function<void()> after = [] {});
  void Discard(absl::AnyInvocable<void()> destroy);
  void Sweep();

  runtime::Device& device_;
  Scheduler& scheduler_;
  prometheus::Counter& allocations_;
  std::vector<prometheus::Gauge*> bytes_;  // By Use.
  std::atomic<uint64_t> blocked_sweeps_ = 0;
  absl::Mutex mutex_;
  std::vector<absl::AnyInvocable<void()>> discarded_ ABSL_GUARDED_BY(mutex_);
  int64_t undestroyed_ ABSL_GUARDED_BY(mutex_) = 0;
  bool stopping_ ABSL_GUARDED_BY(mutex_) = false;
  std::thread sweeper_;
};

}  // namespace attnprep::service

#endif  // ATTNPREP_SERVICE_SCHEDULER_ALLOCATOR_H_
