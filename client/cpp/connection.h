#ifndef ATTNPREP_CLIENT_CPP_CONNECTION_H_
#define ATTNPREP_CLIENT_CPP_CONNECTION_H_

#include <cstddef>
#include <cstdint>
#include <memory>
#include <span>
#include <thread>

#include "absl/container/node_hash_map.h"
#include "absl/status/statusor.h"
#include "absl/synchronization/mutex.h"
#include "attnprep/v1/service.grpc.pb.h"
#include "client/cpp/channel.h"
#include "runtime/device.h"

namespace attnprep {

// The stream that a Client holds open to one service, with that service's workspace and the
// timelines that order its work. Client documents the methods that both have. Thread-safe.
class Connection {
 public:
  using Stub = v1::AttnPrepService::Stub;

  static absl::StatusOr<std::shared_ptr<Connection>> Open(
      const ClientOptions& options, const std::shared_ptr<grpc::Channel>& channel);
  ~Connection();

  uint64_t id() const { return hello_.connection(); }
  const v1::ConnectResponse& hello() const { return hello_; }
  const std::shared_ptr<runtime::Device>& device() const { return device_; }
  uint64_t* timelines() const { return reinterpret_cast<uint64_t*>(timelines_->bytes().data()); }
  std::span<std::byte> workspace() const { return workspace_->bytes(); }
  std::byte* Locate(const v1::Output& output) const {
    return workspace().data() + output.workspace_offset();
  }
  absl::Status status() const;

  template <typename AnyStub, typename Request, typename Response>
  absl::StatusOr<Response> Call(AnyStub& stub,
                                grpc::Status (AnyStub::*method)(grpc::ClientContext*,
                                                                const Request&, Response*),
                                Request& request) const {
    if constexpr (requires { request.set_connection(0); }) request.set_connection(id());
    grpc::ClientContext context;
    SetUp(context);
    Response response;
    const grpc::Status status = (stub.*method)(&context, request, &response);
    if (status.ok()) return response;
    return Explain(status);
  }

  absl::StatusOr<v1::RunResponse> Send(v1::RunRequest& call);
  absl::StatusOr<v1::Fence> Signal(CUstream_st* stream);
  absl::Status Wait(const v1::Fence& fence, CUstream_st* stream);

  // Gives up ids now, with no fence.
  void Release(absl::Span<const uint64_t> ids);
  // Gives up a region of the client's own memory, and waits for the service to unmap it.
  void Unregister(uint64_t region);
  // Gives up a call's leases with a later call, behind what their readers hold now.
  void ReleaseLater(const v1::RunResponse& response, std::span<CUstream_st* const> readers);
  absl::Status Flush();

 private:
  // The one that a stream signals on.
  struct Timeline {
    explicit Timeline(uint32_t index) : index(index) {}
    const uint32_t index;
    absl::Mutex mutex;
    uint64_t value ABSL_GUARDED_BY(mutex) = 0;
  };

  Connection(absl::Duration rpc_timeout, const std::shared_ptr<grpc::Channel>& channel)
      : rpc_timeout_(rpc_timeout), stub_(v1::AttnPrepService::NewStub(channel)) {}
  absl::Status Start(const ClientOptions& options);
  void Watch();
  void SetUp(grpc::ClientContext& context) const;
  absl::Status Explain(const grpc::Status& status) const;
  v1::Release TakeUnreleased();

  const absl::Duration rpc_timeout_;
  const std::unique_ptr<Stub> stub_;
  grpc::ClientContext connect_context_;
  std::unique_ptr<grpc::ClientReader<v1::ConnectResponse>> connect_stream_;
  v1::ConnectResponse hello_;
  std::shared_ptr<runtime::Device> device_;
  std::unique_ptr<runtime::Memory> workspace_;
  std::unique_ptr<runtime::Memory> timelines_;
  std::unique_ptr<runtime::Memory> pin_;
  std::thread watcher_;

  mutable absl::Mutex mutex_;
  absl::Status ended_ ABSL_GUARDED_BY(mutex_);
  absl::node_hash_map<CUstream_st*, Timeline> streams_ ABSL_GUARDED_BY(mutex_);
  v1::Release unreleased_ ABSL_GUARDED_BY(mutex_);
  uint64_t unreleased_bytes_ ABSL_GUARDED_BY(mutex_) = 0;
};

}  // namespace attnprep

#endif  // ATTNPREP_CLIENT_CPP_CONNECTION_H_
