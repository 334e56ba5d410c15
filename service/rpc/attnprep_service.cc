#include "service/rpc/attnprep_service.h"

#include <unistd.h>

#include <algorithm>

#include "absl/log/log.h"
#include "absl/status/status_macros.h"
#include "attnprep/v1/service.grpc.pb.h"
#include "base/text.h"
#include "base/version.h"
#include "service/core/calls.h"
#include "service/rpc/rpc.h"
#include "service/sequences/sequence_store.h"

namespace attnprep::service {
namespace {

using Kind = Connection::Kind;
using grpc::ServerContext;

v1::ServerInfo DescribeServer(Core& core) {
  v1::ServerInfo info;
  info.set_version(ATTNPREP_VERSION);
  info.set_epoch(core.connections().epoch());
  *info.mutable_device() = core.device().info();
  info.set_pid(getpid());
  info.set_keeper(core.options().keeper);
  info.set_max_message_bytes(MiB(core.options().max_message_mib));
  return info;
}

// Holds a connection open, without a thread, until the client goes or the connection fails.
class ConnectStream final : public grpc::ServerWriteReactor<v1::ConnectResponse> {
 public:
  ConnectStream(Core& core, const grpc::ServerContextBase& context,
                const v1::ConnectRequest& request)
      : core_(core), name_(Quoted(request.client_name())), ender_(std::make_shared<Ender>(this)) {
    const absl::Time start = absl::Now();
    const absl::Status status = Open(request);
    RecordRpc(core, "Connect", context, status, absl::Now() - start);
    if (status.ok()) {
      StartWrite(&response_);
    } else {
      ender_->End(status);
    }
  }

  void OnCancel() override { ender_->End(absl::CancelledError("the connection was closed")); }

  void OnDone() override {
    if (response_.connection() != 0) {
      core_.connections().Close(response_.connection());
      LOG(INFO) << "Client " << name_ << " is gone";
    }
    delete this;
  }

 private:
  // Finishes the stream once. It outlives the stream, as the connection's queue may.
  class Ender {
   public:
    explicit Ender(ConnectStream* stream) : stream_(stream) {}
    void End(const absl::Status& why) {
      if (ConnectStream* stream = stream_.exchange(nullptr)) stream->Finish(ToGrpc(why));
    }

   private:
    std::atomic<ConnectStream*> stream_;
  };

  absl::Status Open(const v1::ConnectRequest& request) {
    ABSL_RETURN_IF_ERROR(core_.scheduler().health());
    ABSL_RETURN_IF_ERROR(core_.admission().Check("Connect"));
    absl::Duration timeout = core_.options().stall_timeout;
    if (request.stall_timeout_ms() > 0) {
      timeout = std::min(timeout, absl::Milliseconds(request.stall_timeout_ms()));
    }
    const auto on_failure = [ender = ender_, name = name_](const absl::Status& why) {
      LOG(WARNING) << "Client " << name << " failed: " << why.message();
      ender->End(why);
    };
    ABSL_ASSIGN_OR_RETURN(const auto connection,
                          core_.connections().Open(request.client_name(), timeout, on_failure));
    LOG(INFO) << "Client " << name_ << " connected";
    response_.set_connection(connection->id());
    *response_.mutable_server() = DescribeServer(core_);
    response_.mutable_workspace()->set_bytes(core_.workspace().capacity());
    *response_.mutable_workspace()->mutable_handle() = core_.workspace().memory().handle();
    *response_.mutable_timelines() = connection->timelines();
    return absl::OkStatus();
  }

  Core& core_;
  const std::string name_;
  const std::shared_ptr<Ender> ender_;
  v1::ConnectResponse response_;
};

absl::Status AddRegion(Connection& connection, std::shared_ptr<Region> memory, v1::Region& region,
                       uint64_t earlier_id = 0) {
  region.set_bytes(memory->bytes().size());
  ABSL_ASSIGN_OR_RETURN(const uint64_t id,
                        connection.Add(Kind::kRegion, std::move(memory), earlier_id));
  region.set_id(id);
  return absl::OkStatus();
}

absl::Status AddCache(Connection& connection, const std::shared_ptr<Cache>& cache, v1::Cache& out,
                      uint64_t earlier_id = 0) {
  ABSL_ASSIGN_OR_RETURN(
      const uint64_t id,
      connection.Add(Kind::kCache, std::make_shared<OpenCache>(cache), earlier_id));
  out = cache->Describe(id);
  return absl::OkStatus();
}

class AttnPrepService final
    : public v1::AttnPrepService::WithCallbackMethod_Connect<v1::AttnPrepService::Service> {
 public:
  AttnPrepService(Core& core, SequenceStore& sequences)
      : core_(core), sequences_(sequences), info_(DescribeServer(core)) {}

  grpc::Status GetServerInfo(ServerContext* context, const v1::GetServerInfoRequest*,
                             v1::GetServerInfoResponse* response) override {
    return Handle(core_, "GetServerInfo", *context, [&] {
      *response->mutable_info() = info_;
      response->set_keeper_connected(core_.caches().keeper_connected());
      return absl::OkStatus();
    });
  }

  using WithCallbackMethod_Connect::Connect;
  grpc::ServerWriteReactor<v1::ConnectResponse>* Connect(
      grpc::CallbackServerContext* context, const v1::ConnectRequest* request) override {
    return new ConnectStream(core_, *context, *request);
  }

  grpc::Status RegisterRegion(ServerContext* context, const v1::RegisterRegionRequest* request,
                              v1::RegisterRegionResponse* response) override {
    return On(*request, "RegisterRegion", *context, [&](Connection& connection) -> absl::Status {
      auto memory = core_.allocator().Import(request->handle());
      ABSL_RETURN_IF_ERROR(Prefixed("handle.", memory.status()));
      return AddRegion(connection, *std::move(memory), *response->mutable_region(),
                       request->earlier_id());
    });
  }

  grpc::Status AllocateRegion(ServerContext* context, const v1::AllocateRegionRequest* request,
                              v1::AllocateRegionResponse* response) override {
    return On(*request, "AllocateRegion", *context, [&](Connection& connection) -> absl::Status {
      if (request->bytes() == 0) {
        return absl::InvalidArgumentError("bytes is 0, but must be at least 1");
      }
      ABSL_ASSIGN_OR_RETURN(auto memory,
                            core_.allocator().Allocate(request->bytes(), Allocator::Use::kRegion));
      *response->mutable_region()->mutable_handle() = memory->handle();
      return AddRegion(connection, std::make_shared<Region>(std::move(memory)),
                       *response->mutable_region());
    });
  }

  grpc::Status RegisterEvent(ServerContext* context, const v1::RegisterEventRequest* request,
                             v1::RegisterEventResponse* response) override {
    return On(*request, "RegisterEvent", *context, [&](Connection& connection) -> absl::Status {
      ABSL_ASSIGN_OR_RETURN(auto event, core_.device().ImportEvent(request->cuda_ipc()));
      auto shared = std::make_shared<SharedEvent>(core_.allocator().Adopt(std::move(event)));
      ABSL_ASSIGN_OR_RETURN(const uint64_t id, connection.Add(Kind::kEvent, std::move(shared)));
      response->set_event(id);
      return absl::OkStatus();
    });
  }

  grpc::Status Release(ServerContext* context, const v1::ReleaseRequest* request,
                       v1::ReleaseResponse*) override {
    return On(*request, "Release", *context, [&](Connection& connection) {
      return service::Release(connection, request->release());
    });
  }

  grpc::Status UnregisterRegions(ServerContext* context,
                                 const v1::UnregisterRegionsRequest* request,
                                 v1::UnregisterRegionsResponse* response) override {
    return HandleWork(core_, request->connection(), "UnregisterRegions", *context, [&] {
      return service::UnregisterRegions(core_, *request, *response,
                                        [&] { return CheckCaller(*context); });
    });
  }

  grpc::Status CreateCache(ServerContext* context, const v1::CreateCacheRequest* request,
                           v1::CreateCacheResponse* response) override {
    return On(*request, "CreateCache", *context, [&](Connection& connection) -> absl::Status {
      ABSL_ASSIGN_OR_RETURN(const bool created,
                            core_.caches().Create(*request, [&](const auto& cache) {
                              return AddCache(connection, cache, *response->mutable_cache());
                            }));
      response->set_created(created);
      return absl::OkStatus();
    });
  }

  grpc::Status OpenCache(ServerContext* context, const v1::OpenCacheRequest* request,
                         v1::OpenCacheResponse* response) override {
    return On(*request, "OpenCache", *context, [&](Connection& connection) -> absl::Status {
      ABSL_ASSIGN_OR_RETURN(const auto cache, core_.caches().Find(request->name()));
      const v1::Region& earlier = request->earlier();
      if (request->has_earlier() &&
          (cache->kept() == nullptr ||
           cache->kept()->slab_name() != earlier.handle().durable().name())) {
        return absl::NotFoundError(
            absl::StrCat("cache ", Quoted(cache->name()), " is not the one that was open earlier"));
      }
      return AddCache(connection, cache, *response->mutable_cache(), earlier.id());
    });
  }

  grpc::Status ListCaches(ServerContext* context, const v1::ListCachesRequest*,
                          v1::ListCachesResponse* response) override {
    return Handle(core_, "ListCaches", *context, [&] {
      for (const auto& cache : core_.caches().List()) {
        v1::CacheInfo& info = *response->add_caches() = cache->Info();
        if (info.has_model()) info.mutable_model()->clear_layers();
      }
      const auto refused = core_.caches().Refused();
      response->mutable_refused()->insert(refused.begin(), refused.end());
      return absl::OkStatus();
    });
  }

  grpc::Status DeleteCache(ServerContext* context, const v1::DeleteCacheRequest* request,
                           v1::DeleteCacheResponse*) override {
    return Handle(core_, "DeleteCache", *context,
                  [&] { return sequences_.Delete(request->name()); });
  }

  grpc::Status Run(ServerContext* context, const v1::RunRequest* request,
                   v1::RunResponse* response) override {
    return HandleWork(core_, request->connection(), "Run", *context, [&] {
      return service::Run(core_, *request, *response, [&] { return CheckCaller(*context); });
    });
  }

  grpc::Status WriteTensor(ServerContext* context, const v1::WriteTensorRequest* request,
                           v1::WriteTensorResponse*) override {
    return HandleWork(core_, request->connection(), "WriteTensor", *context, [&] {
      return service::WriteTensor(
          core_, *request, [&](auto to, auto data) { return sequences_.CheckWrite(to, data); },
          [&] { return CheckCaller(*context); });
    });
  }

  grpc::Status ReadTensor(ServerContext* context, const v1::ReadTensorRequest* request,
                          v1::ReadTensorResponse* response) override {
    return HandleWork(core_, request->connection(), "ReadTensor", *context, [&] {
      return service::ReadTensor(core_, *request, *response, [&] { return CheckCaller(*context); });
    });
  }

 private:
  template <typename Request>
  grpc::Status On(const Request& request, std::string_view method, ServerContext& context,
                  absl::FunctionRef<absl::Status(Connection&)> handler) {
    return HandleOn(core_, request.connection(), method, context, handler);
  }

  Core& core_;
  SequenceStore& sequences_;
  const v1::ServerInfo info_;
};

}  // namespace

std::unique_ptr<grpc::Service> NewAttnPrepService(Core& core, SequenceStore& sequences) {
  return std::make_unique<AttnPrepService>(core, sequences);
}

}  // namespace attnprep::service
