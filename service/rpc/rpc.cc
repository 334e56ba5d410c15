#include "service/rpc/rpc.h"

#include <chrono>

#include "service/log.h"

namespace attnprep::service {

grpc::Status ToGrpc(const absl::Status& status) {
  // A status travels in a header, and clients drop headers past 8 KiB.
  constexpr size_t kMaxMessage = 2500;
  return {static_cast<grpc::StatusCode>(status.code()),
          std::string(status.message().substr(0, kMaxMessage))};
}

absl::Status CheckCaller(const grpc::ServerContext& context) {
  if (std::chrono::system_clock::now() > context.deadline()) {
    return absl::DeadlineExceededError("the call's deadline has passed");
  }
  return context.IsCancelled() ? absl::CancelledError("the call was cancelled") : absl::OkStatus();
}

void RecordRpc(Core& core, std::string_view method, const grpc::ServerContextBase& context,
               const absl::Status& status, absl::Duration time) {
  core.metrics().CountRpc(method, status.code(), time);
  if (status.ok() && time < core.options().slow_call) return;
  const auto& metadata = context.client_metadata();
  const auto id = metadata.find("x-request-id");
  LogCall(method,
          id == metadata.end() ? "" : std::string_view(id->second.data(), id->second.size()),
          status, time);
}

grpc::Status Handle(Core& core, std::string_view method, grpc::ServerContext& context,
                    absl::FunctionRef<absl::Status()> handler, bool exempt) {
  const absl::Time start = absl::Now();
  absl::Status status = core.scheduler().health();
  status.Update(core.admission().Enter(method, exempt));
  if (status.ok()) status = CheckCaller(context);
  if (status.ok()) status = handler();
  if (absl::IsInternal(status)) core.scheduler().CheckDevice();
  core.admission().Leave(method);
  RecordRpc(core, method, context, status, absl::Now() - start);
  status.ForEachPayload([&](std::string_view key, const absl::Cord& value) {
    if (key.starts_with("attnprep-"))
      context.AddTrailingMetadata(std::string(key), std::string(value));
  });
  return ToGrpc(status);
}

grpc::Status HandleWork(Core& core, uint64_t connection, std::string_view method,
                        grpc::ServerContext& context, absl::FunctionRef<absl::Status()> handler) {
  const auto found = core.connections().Find(connection);
  grpc::Status status =
      Handle(core, method, context, handler, found.ok() && (*found)->calls()++ == 0);
  if (found.ok()) --(*found)->calls();
  return status;
}

grpc::Status HandleOn(Core& core, uint64_t connection, std::string_view method,
                      grpc::ServerContext& context,
                      absl::FunctionRef<absl::Status(Connection&)> handler) {
  return Handle(core, method, context, [&] {
    const auto found = core.connections().Find(connection);
    return found.ok() ? handler(**found) : found.status();
  });
}

}  // namespace attnprep::service
