#include "service/rpc/admin_service.h"

#include <utility>

#include "absl/strings/str_format.h"
#include "attnprep/v1/admin.grpc.pb.h"
#include "service/rpc/rpc.h"

namespace attnprep::service {
namespace {

absl::Status CountSteps(Metrics& metrics, const v1::ReportStepsRequest& request) {
  constexpr double kMostSeconds = 86'400;
  for (int i = 0; i < request.steps_size(); ++i) {
    const double seconds = request.steps(i).seconds();
    if (seconds >= 0 && seconds <= kMostSeconds) continue;
    return absl::InvalidArgumentError(absl::StrFormat(
        "steps[%d].seconds is %g, but must be from 0 to %g", i, seconds, kMostSeconds));
  }
  for (const v1::ReportedStep& step : request.steps()) {
    metrics.CountStep(step.tokens(), absl::Seconds(step.seconds()));
  }
  return absl::OkStatus();
}

class AdminService final : public v1::AdminService::Service {
 public:
  AdminService(Core& core, std::function<void(bool)> set_drained)
      : core_(core), set_drained_(std::move(set_drained)) {}

  grpc::Status SetDrained(grpc::ServerContext* context, const v1::SetDrainedRequest* request,
                          v1::SetDrainedResponse*) override {
    return Handle(core_, "SetDrained", *context, [&] {
      set_drained_(request->drained());
      return absl::OkStatus();
    });
  }

  grpc::Status GetDrained(grpc::ServerContext* context, const v1::GetDrainedRequest*,
                          v1::GetDrainedResponse* response) override {
    return Handle(core_, "GetDrained", *context, [&] {
      response->set_drained(core_.admission().drained());
      response->set_queued_work(core_.scheduler().queued());
      return absl::OkStatus();
    });
  }

  grpc::Status ReportSteps(grpc::ServerContext* context, const v1::ReportStepsRequest* request,
                           v1::ReportStepsResponse*) override {
    return Handle(core_, "ReportSteps", *context,
                  [&] { return CountSteps(core_.metrics(), *request); });
  }

 private:
  Core& core_;
  const std::function<void(bool)> set_drained_;
};

}  // namespace

std::unique_ptr<grpc::Service> NewAdminService(Core& core, std::function<void(bool)> set_drained) {
  return std::make_unique<AdminService>(core, std::move(set_drained));
}

}  // namespace attnprep::service
