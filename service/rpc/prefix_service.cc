#include "service/rpc/prefix_service.h"

#include "absl/status/status_macros.h"
#include "attnprep/v1/prefixes.grpc.pb.h"
#include "service/prefixes/directory_store.h"
#include "service/rpc/rpc.h"

namespace attnprep::service {
namespace {

using grpc::ServerContext;

class PrefixService final : public v1::PrefixService::Service {
 public:
  explicit PrefixService(Core& core) : core_(core), directories_(core) {}

  grpc::Status OpenDirectory(ServerContext* context, const v1::OpenDirectoryRequest* request,
                             v1::OpenDirectoryResponse* response) override {
    const auto open = [&](Connection& connection) -> absl::Status {
      ABSL_ASSIGN_OR_RETURN(*response, directories_.Open(connection, *request));
      return absl::OkStatus();
    };
    return HandleOn(core_, request->connection(), "OpenDirectory", *context, open);
  }

  grpc::Status ListDirectories(ServerContext* context, const v1::ListDirectoriesRequest*,
                               v1::ListDirectoriesResponse* response) override {
    return Handle(core_, "ListDirectories", *context, [&] {
      for (v1::DirectoryInfo& info : directories_.List())
        *response->add_directories() = std::move(info);
      return absl::OkStatus();
    });
  }

  grpc::Status ClearDirectory(ServerContext* context, const v1::ClearDirectoryRequest* request,
                              v1::ClearDirectoryResponse*) override {
    return Handle(core_, "ClearDirectory", *context,
                  [&] { return directories_.Clear(request->cache()); });
  }

 private:
  Core& core_;
  DirectoryStore directories_;
};

}  // namespace

std::unique_ptr<grpc::Service> NewPrefixService(Core& core) {
  return std::make_unique<PrefixService>(core);
}

}  // namespace attnprep::service
