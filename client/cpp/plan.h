#ifndef ATTNPREP_CLIENT_CPP_PLAN_H_
#define ATTNPREP_CLIENT_CPP_PLAN_H_

#include <cstdint>
#include <memory>
#include <string_view>
#include <vector>

#include "absl/status/statusor.h"
#include "attnprep/v1/plans.grpc.pb.h"
#include "client/cpp/client.h"
#include "client/inprocess/stages.h"

namespace attnprep {

// What a plan's stages point into. Only in-process stages need to have theirs listed.
struct PlanMemory {
  std::vector<Cache> caches;
  std::vector<Region> regions;
};

// A step's stages, checked once. docs/plans.md is the guide. Drain the streams that use it before
// destroying it. Thread-safe.
class Plan {
 public:
  // Logs the service's advice, if the plan will be slow.
  static absl::StatusOr<std::unique_ptr<Plan>> Create(Client& client, v1::CreatePlanRequest request,
                                                      PlanMemory memory = {});
  ~Plan();

  // One RPC that lets the service run so many more steps. None if all stages are in-process.
  absl::Status Start(uint32_t steps = 1);

  // These can be captured in a CUDA graph. Run is Signal and Wait, and faster.
  absl::Status Signal(uint32_t stage, CUstream_st* stream) {
    return stages_->Signal(stage, stream);
  }
  absl::Status Wait(uint32_t stage, CUstream_st* stream) { return stages_->Wait(stage, stream); }
  absl::Status Run(uint32_t stage, CUstream_st* stream) { return stages_->Run(stage, stream); }

  // A step's results are good if this is OK once the stream has passed its last wait.
  absl::Status status() const { return stages_->status(); }
  // Clears a failure and drops the steps that were started. Drain the streams first.
  absl::Status Reset();

  // Where every step leaves an output that was given no tensor, or null if there is none such.
  std::byte* data(uint32_t stage, uint32_t op, std::string_view name) const;
  const v1::Plan& proto() const { return plan_; }

 private:
  Plan(const Client& client, std::shared_ptr<Connection> connection, PlanMemory memory);

  const std::shared_ptr<Connection> connection_;
  const std::unique_ptr<v1::PlanService::Stub> stub_;
  const PlanMemory memory_;
  v1::Plan plan_;
  std::unique_ptr<inprocess::Session> session_;
  std::unique_ptr<inprocess::Stages> stages_;
};

}  // namespace attnprep

#endif  // ATTNPREP_CLIENT_CPP_PLAN_H_
