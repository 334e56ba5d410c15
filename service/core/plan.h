#ifndef ATTNPREP_SERVICE_CORE_PLAN_H_
#define ATTNPREP_SERVICE_CORE_PLAN_H_

#include <cstdint>
#include <memory>

#include "absl/functional/function_ref.h"
#include "absl/status/statusor.h"
#include "absl/synchronization/mutex.h"
#include "attnprep/v1/plans.pb.h"
#include "service/core/core.h"

namespace attnprep::service {

// Captures graphs, one at a time, on a stream that is no lane. Thread-safe.
class Recorder {
 public:
  explicit Recorder(std::unique_ptr<runtime::Stream> stream) : stream_(std::move(stream)) {}

  absl::StatusOr<std::unique_ptr<runtime::Graph>> Record(
      absl::FunctionRef<absl::Status(runtime::Stream&)> body) {
    const absl::MutexLock lock(mutex_);
    return stream_->Capture([&] { return body(*stream_); });
  }

 private:
  absl::Mutex mutex_;
  const std::unique_ptr<runtime::Stream> stream_;
};

// The service's side of a plan: see runtime/handshake.h. Destroying it closes its queue, and the
// steps in flight keep what they use. Thread-safe.
class Plan final : public Resource {
 public:
  // Adds the plan to `connection`.
  static absl::StatusOr<v1::Plan> Create(Core& core, Connection& connection, Recorder& recorder,
                                         const v1::CreatePlanRequest& request);
  ~Plan() override;

  absl::Status StartSteps(uint32_t steps);
  // `check` is polled while the last steps drain.
  absl::Status Reset(absl::FunctionRef<absl::Status()> check);

 private:
  struct Compiled;
  class Builder;

  Plan(Core& core, std::shared_ptr<Compiled> compiled);
  // Gives the words their first values, and starts a new queue.
  absl::Status Begin() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  Work Step(uint32_t go) const;

  Core& core_;
  const std::shared_ptr<Compiled> compiled_;
  absl::Mutex mutex_;
  std::shared_ptr<Queue> queue_ ABSL_GUARDED_BY(mutex_);
  uint64_t started_ ABSL_GUARDED_BY(mutex_) = 0;
};

}  // namespace attnprep::service

#endif  // ATTNPREP_SERVICE_CORE_PLAN_H_
