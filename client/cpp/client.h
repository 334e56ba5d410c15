// The C++ client. docs/api.md walks through it.
#ifndef ATTNPREP_CLIENT_CPP_CLIENT_H_
#define ATTNPREP_CLIENT_CPP_CLIENT_H_

#include <cstddef>
#include <cstdint>
#include <memory>
#include <span>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "absl/status/status_macros.h"
#include "absl/status/statusor.h"
#include "absl/time/time.h"
#include "attnprep/v1/service.grpc.pb.h"
#include "client/cpp/channel.h"
#include "client/cpp/connection.h"
#include "client/cpp/handles.h"
#include "client/cpp/reconnector.h"
#include "runtime/device.h"

namespace attnprep {

// A connection. It closes when it and all of its handles are gone. Thread-safe.
//
// A `stream` is a cudaStream_t of the service's GPU, other than cudaStreamPerThread. On the CPU
// device it is null and stands for the calling thread, so that waiting on it blocks.
//
// If the service dies or aborts the connection, every stream that waits for it goes on, and
// status() turns bad. Destroy the client and its handles then: they keep the service's memory
// allocated.
//
// But if a service with --keeper dies, keep the client. Each thread that has used it gets
// UNAVAILABLE at least once, from a call or from status(), and must repeat its step. Its next call
// reconnects. Caches and registered regions stay valid; results, fences, plans and the regions of
// Allocate do not.
class Client : public std::enable_shared_from_this<Client> {
 public:
  static absl::StatusOr<std::shared_ptr<Client>> Connect(const ClientOptions& options);

  // Zeroed memory of the service, mapped here.
  absl::StatusOr<Region> Allocate(uint64_t bytes);
  // Shares the whole cudaMalloc allocation that holds `address`. Free it only after the region,
  // whose end waits for the calls so far and for the service to unmap it.
  absl::StatusOr<Region> Register(const void* address);
  // Shares host memory, such as that of runtime::SharedMemory::Create. A GPU's service pins it.
  absl::StatusOr<Region> RegisterHost(std::shared_ptr<runtime::Memory> memory);

  absl::StatusOr<Cache> CreateCache(std::string_view name, const v1::CacheLayout& layout);
  absl::StatusOr<Cache> CreateCache(v1::CreateCacheRequest request);
  absl::StatusOr<Cache> OpenCache(std::string_view name);
  absl::StatusOr<std::vector<v1::CacheInfo>> ListCaches();
  absl::Status DeleteCache(std::string_view name);

  // Runs `call.ops` as if they were kernels on `stream`, and waits for neither. The call's other
  // fields are filled in; it can be run again.
  absl::StatusOr<Results> Run(v1::RunRequest& call, CUstream_st* stream);
  // The first half of that: the stream goes on until Results::WaitOn.
  absl::StatusOr<Results> Submit(v1::RunRequest& call, CUstream_st* stream);
  // Sends the call with its own `after` and `reply`. By default it returns when the work is done.
  absl::StatusOr<Results> Send(v1::RunRequest& call);

  // Small dense tensors, over the socket and in order with the calls.
  absl::Status Write(const v1::Tensor& tensor, std::string_view data);
  absl::StatusOr<std::string> Read(const v1::Tensor& tensor);

  // A fence behind what `stream` holds now.
  absl::StatusOr<v1::Fence> Signal(CUstream_st* stream);
  // Makes `stream` wait for a fence that the service returned.
  absl::Status Wait(const v1::Fence& fence, CUstream_st* stream);
  // Blocks until `stream` is idle, then returns status().
  absl::Status Synchronize(CUstream_st* stream);
  // Results that a stream has waited for are good if this is OK afterwards.
  absl::Status status() const { return reconnector_->status(); }
  // Dropped results are released with the next call, to save an RPC. This releases them now.
  absl::Status Flush();

  const ClientOptions& options() const { return reconnector_->options(); }
  const std::shared_ptr<grpc::Channel>& channel() const { return reconnector_->channel(); }
  v1::AttnPrepService::Stub& stub() const { return *stub_; }
  runtime::Device& device() const { return reconnector_->device(); }
  const v1::ServerInfo& server() const { return reconnector_->hello().server(); }
  uint64_t workspace_bytes() const { return reconnector_->hello().workspace().bytes(); }
  uint64_t connection() const { return reconnector_->hello().connection(); }

  // What these three give is valid until the client reconnects, and null while it waits to.
  // For fences of the caller's own. Signal takes timelines from the lowest up.
  uint64_t* timelines() const;
  std::span<std::byte> workspace() const;
  // Where a leased output is in this process.
  std::byte* Locate(const v1::Output& output) const;

  // Calls a unary method of any stub on this channel, and fills in the request's connection.
  template <typename Stub, typename Request, typename Response>
  absl::StatusOr<Response> Call(Stub& stub,
                                grpc::Status (Stub::*method)(grpc::ClientContext*, const Request&,
                                                             Response*),
                                Request& request) const {
    ABSL_ASSIGN_OR_RETURN(const auto connection, Live());
    return connection->Call(stub, method, request);
  }

  // Gives up ids now, with no fence. For handles.
  void Release(absl::Span<const uint64_t> ids);
  // The connection for the next call. For Plan and Sequences.
  absl::StatusOr<std::shared_ptr<Connection>> Live() const { return reconnector_->Live(); }

 private:
  explicit Client(std::unique_ptr<Reconnector> reconnector)
      : reconnector_(std::move(reconnector)), stub_(v1::AttnPrepService::NewStub(channel())) {}
  absl::StatusOr<Region> Share(const v1::MemoryHandle& handle, std::byte* start);
  absl::StatusOr<Region> Map(const v1::Region& region, bool unregisters = false);
  absl::StatusOr<Cache> Map(const Connection& connection, v1::Cache cache);

  const std::unique_ptr<Reconnector> reconnector_;
  const std::unique_ptr<v1::AttnPrepService::Stub> stub_;
};

}  // namespace attnprep

#endif  // ATTNPREP_CLIENT_CPP_CLIENT_H_
