#include "service/rpc/prefix_service.h"

#include "absl/status/status_macros.h"
#include "attnprep/v1/prefixes.grpc.pb.h"
#include "service/prefixes/changes.h"
#include "service/prefixes/directory_store.h"
#include "service/rpc/rpc.h"
#include "service/rpc/stall_watch.h"

namespace attnprep::service {
namespace {

using grpc::ServerContext;

constexpr absl::Duration kWatchPeriod = absl::Milliseconds(100);

class PrefixService final : public v1::PrefixService::Service {
 public:
  PrefixService(Core& core, SequenceStore& sequences)
      : core_(core), directories_(core, sequences) {}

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

  // Comparing copies costs an engine's steps nothing, and a slow router only gets fewer messages.
  grpc::Status WatchDirectory(ServerContext* context, const v1::WatchDirectoryRequest* request,
                              grpc::ServerWriter<v1::WatchDirectoryResponse>* writer) override {
    return Handle(core_, "WatchDirectory", *context, [&]() -> absl::Status {
      StallWatch watch(*context, core_.options().stall_timeout);
      std::vector<PrefixRecord> told;
      for (bool first = true; !context->IsCancelled(); first = false) {
        ABSL_RETURN_IF_ERROR(core_.admission().Check("WatchDirectory"));
        ABSL_ASSIGN_OR_RETURN(std::vector<PrefixRecord> now, directories_.Read(request->cache()));
        std::vector<v1::WatchDirectoryResponse> messages = Changes(told, now);
        if (first && messages.empty()) messages.emplace_back();
        for (const v1::WatchDirectoryResponse& message : messages) {
          if (!watch.Timed([&] { return writer->Write(message); })) return watch.status();
        }
        told = std::move(now);
        absl::SleepFor(kWatchPeriod);
      }
      return absl::OkStatus();
    });
  }

 private:
  Core& core_;
  DirectoryStore directories_;
};

}  // namespace

std::unique_ptr<grpc::Service> NewPrefixService(Core& core, SequenceStore& sequences) {
  return std::make_unique<PrefixService>(core, sequences);
}

}  // namespace attnprep::service
