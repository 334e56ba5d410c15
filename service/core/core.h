#ifndef ATTNPREP_SERVICE_CORE_CORE_H_
#define ATTNPREP_SERVICE_CORE_CORE_H_

#include <functional>
#include <memory>
#include <string_view>

#include "absl/status/statusor.h"
#include "runtime/device.h"
#include "service/cache/cache.h"
#include "service/core/admission.h"
#include "service/core/connection.h"
#include "service/metrics.h"
#include "service/options.h"
#include "service/scheduler/allocator.h"
#include "service/scheduler/arena.h"
#include "service/scheduler/scheduler.h"

namespace attnprep::service {

// Everything that a service holds, without gRPC. The handlers of each gRPC service work on it.
// Thread-safe.
class Core {
 public:
  // `on_fatal` is called once if the device becomes unusable. Without `device`, it opens the one
  // that the options name.
  static absl::StatusOr<std::unique_ptr<Core>> Create(
      const Options& options, uint64_t workspace_bytes,
      std::function<void(const absl::Status&)> on_fatal = nullptr,
      std::unique_ptr<runtime::Device> device = nullptr);
  // Closes all connections and waits for their work.
  ~Core();

  const Options& options() const { return options_; }
  runtime::Device& device() { return *device_; }
  Admission& admission() { return admission_; }
  Metrics& metrics() { return metrics_; }
  Scheduler& scheduler() { return *scheduler_; }
  Allocator& allocator() { return *allocator_; }
  CacheStore& caches() { return *caches_; }
  ConnectionTable& connections() { return *connections_; }
  // Device memory that every client maps.
  Arena& workspace() { return *workspace_; }
  // Host memory that streams copy from and to without blocking.
  Arena& staging() { return *staging_; }

  // Allocates from one of those two, after Scheduler::Collect if it is full.
  absl::StatusOr<std::shared_ptr<Arena::Block>> Take(Arena& arena, uint64_t bytes);

 private:
  explicit Core(Options options) : options_(std::move(options)) {}
  absl::Status Init(uint64_t workspace_bytes, std::function<void(const absl::Status&)> on_fatal);
  void ExportGauges();

  const Options options_;
  Admission admission_{options_.max_rpcs};
  Metrics metrics_;
  std::unique_ptr<runtime::Device> device_;
  std::unique_ptr<Arena> workspace_;
  std::unique_ptr<Arena> staging_;
  std::unique_ptr<Scheduler> scheduler_;
  std::unique_ptr<Allocator> allocator_;
  std::unique_ptr<CacheStore> caches_;
  std::unique_ptr<ConnectionTable> connections_;
};

}  // namespace attnprep::service

#endif  // ATTNPREP_SERVICE_CORE_CORE_H_
