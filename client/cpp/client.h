// The C++ client. docs/api.md walks through it.
#ifndef ATTNPREP_CLIENT_CPP_CLIENT_H_
#define ATTNPREP_CLIENT_CPP_CLIENT_H_

#include <cstddef>
#include <cstdint>
#include <memory>
#include <span>
#include <string>
#include <string_view>
#include <thread>
#include <vector>

#include "absl/container/node_hash_map.h"
#include "absl/status/statusor.h"
#include "absl/synchronization/mutex.h"
#include "absl/time/time.h"
#include "attnprep/v1/service.grpc.pb.h"
#include "client/cpp/handles.h"
#include "runtime/device.h"

namespace attnprep {

struct ClientOptions {
  std::string address;  // Such as "unix:/run/attnprep/gpu0.sock".
  std::string name;     // For the service's log.
  // See ConnectRequest. Zero leaves it to the service.
  absl::Duration stall_timeout = absl::ZeroDuration();
  // The deadline of every RPC.
  absl::Duration rpc_timeout = absl::InfiniteDuration();
};

// A connection. It closes when it and all of its handles are gone. Thread-safe.
//
// A `stream` is a cudaStream_t of the service's GPU, other than cudaStreamPerThread. On the CPU
// device it is null and stands for the calling thread, so that waiting on it blocks.
//
// If the service dies or aborts the connection, every stream that waits for it goes on, and
// status() turns bad. Destroy the client and its handles then: they keep the service's memory
// allocated. Reconnect carries durable caches over to the next service.
class Client : public std::enable_shared_from_this<Client> {
 public:
  static absl::StatusOr<std::shared_ptr<Client>> Connect(const ClientOptions& options);
  // Connects to the service that follows one that has gone, and waits for it for up to `timeout`.
  // The durable `caches` stay mapped throughout and keep their ids, so their pointers,
  // tensors and views stay valid. Drop the old client and its other handles first: the next service
  // may need their memory. NOT_FOUND if a cache is gone. After an error it can be called again.
  static absl::StatusOr<std::shared_ptr<Client>> Reconnect(ClientOptions options,
                                                           absl::Span<Cache* const> caches,
                                                           absl::Duration timeout);
  ~Client();

  // Zeroed memory of the service, mapped here.
  absl::StatusOr<Region> Allocate(uint64_t bytes);
  // Shares the whole cudaMalloc allocation that holds `address`. Free it only after the region.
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
  absl::Status status() const;
  // Dropped results are released with the next call, to save an RPC. This releases them now.
  absl::Status Flush();

  const ClientOptions& options() const { return options_; }
  uint64_t workspace_bytes() const { return hello_.workspace().bytes(); }
  const v1::ServerInfo& server() const { return hello_.server(); }
  runtime::Device& device() const { return *device_; }
  uint64_t connection() const { return hello_.connection(); }
  const std::shared_ptr<grpc::Channel>& channel() const { return channel_; }
  v1::AttnPrepService::Stub& stub() const { return *stub_; }
  // For fences of the caller's own. Signal takes timelines from the lowest up.
  uint64_t* timelines() const { return reinterpret_cast<uint64_t*>(timelines_->bytes().data()); }
  std::span<std::byte> workspace() const { return workspace_->bytes(); }
  // Where a leased output is in this process.
  std::byte* Locate(const v1::Output& output) const {
    return workspace_->bytes().data() + output.workspace_offset();
  }

  // Calls a unary method of any stub on this channel, and fills in the request's connection.
  template <typename Stub, typename Request, typename Response>
  absl::StatusOr<Response> Call(Stub& stub,
                                grpc::Status (Stub::*method)(grpc::ClientContext*, const Request&,
                                                             Response*),
                                Request& request) const {
    if constexpr (requires { request.set_connection(0); }) request.set_connection(connection());
    grpc::ClientContext context;
    SetUp(context);
    Response response;
    const grpc::Status status = (stub.*method)(&context, request, &response);
    if (status.ok()) return response;
    return Explain(status);
  }

  // Gives up ids now, with no fence. For handles.
  void Release(absl::Span<const uint64_t> ids);

 private:
  friend class Results;

  // The one that a stream signals on.
  struct Timeline {
    explicit Timeline(uint32_t index) : index(index) {}
    const uint32_t index;
    absl::Mutex mutex;
    uint64_t value ABSL_GUARDED_BY(mutex) = 0;
  };

  explicit Client(ClientOptions options) : options_(std::move(options)) {}
  absl::Status Open();
  void Watch();
  void SetUp(grpc::ClientContext& context) const;
  absl::Status Explain(const grpc::Status& status) const;
  absl::StatusOr<Region> Map(const v1::Region& region);
  // Uses `mapping`, and makes it if it is null.
  absl::StatusOr<Region> Map(const v1::Region& region, std::shared_ptr<runtime::Memory>& mapping);
  absl::StatusOr<Cache> Map(v1::Cache cache);
  absl::Status Reopen(Cache& cache);
  void ReleaseLater(const v1::RunResponse& response, std::span<CUstream_st* const> readers);
  v1::Release TakeUnreleased();

  const ClientOptions options_;
  std::shared_ptr<grpc::Channel> channel_;
  std::unique_ptr<v1::AttnPrepService::Stub> stub_;
  grpc::ClientContext connect_context_;
  std::unique_ptr<grpc::ClientReader<v1::ConnectResponse>> connect_stream_;
  v1::ConnectResponse hello_;
  std::unique_ptr<runtime::Device> device_;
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

// The channel that a client with these options has.
std::shared_ptr<grpc::Channel> OpenChannel(const ClientOptions& options);

absl::Status FromGrpc(const grpc::Status& status);

}  // namespace attnprep

#endif  // ATTNPREP_CLIENT_CPP_CLIENT_H_
