#ifndef ATTNPREP_SERVICE_RPC_PLAN_SERVICE_H_
#define ATTNPREP_SERVICE_RPC_PLAN_SERVICE_H_

#include <memory>

#include "absl/status/statusor.h"
#include "grpcpp/impl/service_type.h"
#include "service/core/core.h"

namespace attnprep::service {

// PlanService. `core` must outlive it.
absl::StatusOr<std::unique_ptr<grpc::Service>> NewPlanService(Core& core);

}  // namespace attnprep::service

#endif  // ATTNPREP_SERVICE_RPC_PLAN_SERVICE_H_
