#include "service/rpc/plan_service.h"

#include <algorithm>

#include "absl/status/status_macros.h"
#include "attnprep/v1/plans.grpc.pb.h"
#include "service/core/plan.h"
#include "service/rpc/rpc.h"

namespace attnprep::service {
namespace {

using grpc::ServerContext;

class PlanService final : public v1::PlanService::Service {
 public:
  PlanService(Core& core, std::unique_ptr<runtime::Stream> stream)
      : core_(core), recorder_(std::move(stream)) {}

  grpc::Status CreatePlan(ServerContext* context, const v1::CreatePlanRequest* request,
                          v1::CreatePlanResponse* response) override {
    const auto create = [&](Connection& connection) -> absl::Status {
      ABSL_ASSIGN_OR_RETURN(*response->mutable_plan(),
                            Plan::Create(core_, connection, recorder_, *request));
      return absl::OkStatus();
    };
    return HandleOn(core_, request->connection(), "CreatePlan", *context, create);
  }

  grpc::Status StartSteps(ServerContext* context, const v1::StartStepsRequest* request,
                          v1::StartStepsResponse*) override {
    return OnPlan(*request, "StartSteps", *context,
                  [&](Plan& plan) { return plan.StartSteps(std::max(request->steps(), 1u)); });
  }

  grpc::Status ResetPlan(ServerContext* context, const v1::ResetPlanRequest* request,
                         v1::ResetPlanResponse*) override {
    return OnPlan(*request, "ResetPlan", *context,
                  [&](Plan& plan) { return plan.Reset([&] { return CheckCaller(*context); }); });
  }

 private:
  template <typename Request>
  grpc::Status OnPlan(const Request& request, std::string_view method, ServerContext& context,
                      absl::FunctionRef<absl::Status(Plan&)> handler) {
    return HandleOn(core_, request.connection(), method, context, [&](Connection& connection) {
      const auto plan = connection.Find<Plan>(request.plan(), "plan");
      return plan.ok() ? handler(**plan) : plan.status();
    });
  }

  Core& core_;
  Recorder recorder_;
};

}  // namespace

absl::StatusOr<std::unique_ptr<grpc::Service>> NewPlanService(Core& core) {
  ABSL_ASSIGN_OR_RETURN(auto stream, core.device().NewStream());
  return std::make_unique<PlanService>(core, std::move(stream));
}

}  // namespace attnprep::service
