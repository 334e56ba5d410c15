// What every RPC handler shares.
#ifndef ATTNPREP_SERVICE_RPC_RPC_H_
#define ATTNPREP_SERVICE_RPC_RPC_H_

#include <string>
#include <string_view>

#include "absl/functional/function_ref.h"
#include "absl/status/status.h"
#include "grpcpp/server_context.h"
#include "service/core/core.h"

namespace attnprep::service {

grpc::Status ToGrpc(const absl::Status& status);

// Not OK once the caller has cancelled or its deadline has passed. For Scheduler::Wait.
absl::Status CheckCaller(const grpc::ServerContext& context);

// Counts an RPC in the metrics under `method`, a string literal, and logs it if it failed or was
// slow.
void RecordRpc(Core& core, std::string_view method, const grpc::ServerContextBase& context,
               const absl::Status& status, absl::Duration time);

// Runs a handler, unless the caller has gone or the device has failed, and records the RPC. The
// payloads of its status become trailers.
grpc::Status Handle(Core& core, std::string_view method, grpc::ServerContext& context,
                    absl::FunctionRef<absl::Status()> handler, bool exempt = false);

// For a call or a copy. A connection can always have one in progress, so that the waiting calls of
// other clients never keep out its steps.
grpc::Status HandleWork(Core& core, uint64_t connection, std::string_view method,
                        grpc::ServerContext& context, absl::FunctionRef<absl::Status()> handler);

// The same, for a request that names a connection.
grpc::Status HandleOn(Core& core, uint64_t connection, std::string_view method,
                      grpc::ServerContext& context,
                      absl::FunctionRef<absl::Status(Connection&)> handler);

}  // namespace attnprep::service

#endif  // ATTNPREP_SERVICE_RPC_RPC_H_
