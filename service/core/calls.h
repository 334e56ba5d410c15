// The requests that go through a connection's queue.
#ifndef ATTNPREP_SERVICE_CORE_CALLS_H_
#define ATTNPREP_SERVICE_CORE_CALLS_H_

#include "absl/status/status.h"
#include "attnprep/v1/service.pb.h"
#include "service/core/core.h"

namespace attnprep::service {

// May refuse to have `data` written to that device memory.
using WriteCheck =
    absl::FunctionRef<absl::Status(std::span<const std::byte> to, std::string_view data)>;

absl::Status Release(Connection& connection, const v1::Release& release);

absl::Status UnregisterRegions(Core& core, const v1::UnregisterRegionsRequest& request,
                               v1::UnregisterRegionsResponse& response, CallerCheck check);

absl::Status Run(Core& core, const v1::RunRequest& request, v1::RunResponse& response,
                 CallerCheck check);

absl::Status WriteTensor(Core& core, const v1::WriteTensorRequest& request, WriteCheck allow,
                         CallerCheck check);

absl::Status ReadTensor(Core& core, const v1::ReadTensorRequest& request,
                        v1::ReadTensorResponse& response, CallerCheck check);

}  // namespace attnprep::service

#endif  // ATTNPREP_SERVICE_CORE_CALLS_H_
