#include "client/cpp/plan.h"

#include <algorithm>

#include "absl/log/log.h"
#include "absl/status/status_macros.h"

namespace attnprep {

using PlanStub = v1::PlanService::Stub;

Plan::Plan(const Client& client, std::shared_ptr<Connection> connection, PlanMemory memory)
    : connection_(std::move(connection)),
      stub_(v1::PlanService::NewStub(client.channel())),
      memory_(std::move(memory)) {}

absl::StatusOr<std::unique_ptr<Plan>> Plan::Create(Client& client, v1::CreatePlanRequest request,
                                                   PlanMemory memory) {
  ABSL_ASSIGN_OR_RETURN(const auto connection, client.Live());
  std::unique_ptr<Plan> plan(new Plan(client, connection, std::move(memory)));
  ABSL_ASSIGN_OR_RETURN(auto response,
                        connection->Call(*plan->stub_, &PlanStub::CreatePlan, request));
  plan->plan_ = std::move(*response.mutable_plan());
  LOG_IF(WARNING, !plan->plan_.advice().empty()) << plan->plan_.advice();

  ABSL_ASSIGN_OR_RETURN(plan->session_, inprocess::Session::Open(client.server().device()));
  for (const Cache& cache : plan->memory_.caches) {
    ABSL_RETURN_IF_ERROR(plan->session_->Attach(cache.proto(), cache.slab().data()));
  }
  std::vector<attnprep_region> regions;
  for (const Region& region : plan->memory_.regions) {
    regions.push_back({region.id(), region.data(), region.size()});
  }
  ABSL_ASSIGN_OR_RETURN(plan->stages_,
                        inprocess::Stages::Create(*plan->session_, request, plan->plan_,
                                                  connection->workspace(), regions));
  return plan;
}

Plan::~Plan() {
  if (plan_.id() == 0) return;
  stages_.reset();
  std::vector<uint64_t> ids = {plan_.id()};
  for (const v1::PlannedStage& stage : plan_.stages()) {
    for (const v1::Output& output : stage.outputs()) ids.push_back(output.lease());
  }
  connection_->Release(ids);
}

absl::Status Plan::Start(uint32_t steps) {
  if (steps == 0 || std::ranges::all_of(plan_.stages(), &v1::PlannedStage::in_process)) {
    return absl::OkStatus();
  }
  v1::StartStepsRequest request;
  request.set_plan(plan_.id());
  request.set_steps(steps);
  return connection_->Call(*stub_, &PlanStub::StartSteps, request).status();
}

absl::Status Plan::Reset() {
  v1::ResetPlanRequest request;
  request.set_plan(plan_.id());
  ABSL_RETURN_IF_ERROR(connection_->Call(*stub_, &PlanStub::ResetPlan, request).status());
  stages_->Reset();
  return absl::OkStatus();
}

std::byte* Plan::data(uint32_t stage, uint32_t op, std::string_view name) const {
  if (std::cmp_greater_equal(stage, plan_.stages_size())) return nullptr;
  const v1::Output* output = FindOutput(plan_.stages(stage).outputs(), op, name);
  return output == nullptr ? nullptr : connection_->Locate(*output);
}

}  // namespace attnprep
