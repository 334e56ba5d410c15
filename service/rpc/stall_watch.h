#ifndef ATTNPREP_SERVICE_RPC_STALL_WATCH_H_
#define ATTNPREP_SERVICE_RPC_STALL_WATCH_H_

#include <algorithm>
#include <thread>

#include "absl/functional/function_ref.h"
#include "absl/status/status.h"
#include "absl/strings/str_format.h"
#include "absl/synchronization/mutex.h"
#include "absl/time/clock.h"
#include "grpcpp/server_context.h"

namespace attnprep::service {

// Cancels a streaming call whose client keeps one read or write waiting for `timeout`. Those have
// no deadline of their own.
class StallWatch {
 public:
  StallWatch(grpc::ServerContext& context, absl::Duration timeout)
      : context_(context), timeout_(timeout), thread_([this] { Watch(); }) {}
  ~StallWatch() {
    {
      const absl::MutexLock lock(mutex_);
      ended_ = true;
    }
    thread_.join();
  }

  // Returns what `io` does.
  bool Timed(absl::FunctionRef<bool()> io) {
    SetDeadline(absl::Now() + timeout_);
    const bool done = io();
    SetDeadline(absl::InfiniteFuture());
    return done;
  }

  absl::Status status() const {
    const absl::MutexLock lock(mutex_);
    if (!stalled_) return absl::OkStatus();
    return absl::AbortedError(absl::StrFormat("its stream stood still for %v", timeout_));
  }

 private:
  void SetDeadline(absl::Time deadline) {
    const absl::MutexLock lock(mutex_);
    deadline_ = deadline;
  }

  void Watch() {
    {
      const absl::MutexLock lock(mutex_);
      while (absl::Now() < deadline_) {
        const absl::Time until = std::min(deadline_, absl::Now() + timeout_);
        if (mutex_.AwaitWithDeadline(absl::Condition(&ended_), until)) return;
      }
      stalled_ = true;
    }
    context_.TryCancel();
  }

  grpc::ServerContext& context_;
  const absl::Duration timeout_;
  mutable absl::Mutex mutex_;
  absl::Time deadline_ ABSL_GUARDED_BY(mutex_) = absl::InfiniteFuture();
  bool stalled_ ABSL_GUARDED_BY(mutex_) = false;
  bool ended_ ABSL_GUARDED_BY(mutex_) = false;
  std::thread thread_;
};

}  // namespace attnprep::service

#endif  // ATTNPREP_SERVICE_RPC_STALL_WATCH_H_
