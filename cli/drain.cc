#include <cstdint>

#include "absl/flags/declare.h"
#include "absl/flags/flag.h"
#include "absl/status/status_macros.h"
#include "absl/strings/str_format.h"
#include "absl/time/clock.h"
#include "attnprep/v1/admin.grpc.pb.h"
#include "attnprep/v1/sequences.grpc.pb.h"
#include "cli/commands.h"
#include "cli/target.h"

ABSL_DECLARE_FLAG(absl::Duration, drain_timeout);
ABSL_FLAG(bool, resume, false, "Have a drained service take new work again.");

namespace attnprep::cli {
namespace {

using AdminStub = v1::AdminService::Stub;

// DEADLINE_EXCEEDED, with the numbers, if work is still in flight then.
absl::Status AwaitIdle(absl::Time deadline) {
  while (true) {
    ABSL_ASSIGN_OR_RETURN(const auto status, AskService(&v1::SequenceService::Stub::GetStatus, {}));
    ABSL_ASSIGN_OR_RETURN(const auto state, AskService(&AdminStub::GetDrained, {}));
    uint64_t steps = 0;
    for (const v1::CacheStatus& cache : status.caches()) steps += cache.uncommitted_steps();
    if (steps == 0 && state.queued_work() == 0) return absl::OkStatus();
    if (absl::Now() >= deadline) {
      return absl::DeadlineExceededError(absl::StrFormat(
          "it takes no new work, but --drain_timeout has passed; uncommitted steps: %d, calls and "
          "plan steps in flight: %d",
          steps, state.queued_work()));
    }
    absl::SleepFor(absl::Milliseconds(50));
  }
}

}  // namespace

absl::Status Drain(Arguments) {
  v1::SetDrainedRequest request;
  request.set_drained(!absl::GetFlag(FLAGS_resume));
  ABSL_RETURN_IF_ERROR(AskService(&AdminStub::SetDrained, request).status());
  if (!request.drained()) return absl::OkStatus();
  absl::Status status = AwaitIdle(absl::Now() + absl::GetFlag(FLAGS_drain_timeout));
  status.Update(ShowStatus({}));
  return status;
}

}  // namespace attnprep::cli
