#include "service/server/server.h"

#include <algorithm>
#include <chrono>
#include <exception>

#include "absl/log/log.h"
#include "absl/status/status_macros.h"
#include "absl/strings/str_format.h"
#include "absl/strings/strip.h"
#include "base/descriptor.h"
#include "base/round.h"
#include "base/text.h"
#include "base/version.h"
#include "grpcpp/ext/proto_server_reflection_plugin.h"
#include "grpcpp/grpcpp.h"
#include "grpcpp/health_check_service_interface.h"
#include "prometheus/exposer.h"
#include "runtime/shared_memory.h"
#include "service/core/core.h"
#include "service/durable/durable_store.h"
#include "service/model/budget.h"
#include "service/model/model.h"
#include "service/rpc/admin_service.h"
#include "service/rpc/attnprep_service.h"
#include "service/rpc/plan_service.h"
#include "service/rpc/prefix_service.h"
#include "service/rpc/sequence_service.h"
#include "service/sequences/status.h"
#include "service/server/declared_caches.h"
#include "service/server/health/health.pb.h"
#include "service/server/listeners.h"
#include "service/transfer/snapshot_dir.h"

namespace attnprep::service {
namespace {

constexpr absl::Duration kMemoryPoll = absl::Milliseconds(250);
// For a keeper that starts beside the service, or has yet to see the last service go.
constexpr absl::Duration kKeeperWait = absl::Seconds(10);
constexpr absl::Duration kKeeperRetry = absl::Milliseconds(20);
constexpr absl::Duration kDrainPoll = absl::Milliseconds(5);

// --workspace_mib, or by default enough for the caches that are made at start.
uint64_t SizeWorkspace(const Options& options, const std::vector<v1::CreateCacheRequest>& declared,
                       const std::vector<SnapshotDir::SavedCache>& saved,
                       const DurableStore::Caches& kept) {
  if (options.workspace_mib != 0) return MiB(options.workspace_mib);
  uint64_t bytes = MiB(kDefaultWorkspaceMib);
  const auto cover = [&](const v1::CreateCacheRequest& request) {
    // Creating the cache reports a failure.
    const absl::StatusOr<ModelLayout> layout = LayOutModel(request.model());
    if (layout.ok()) bytes = std::max(bytes, RoundUp(WorkspaceBytes(layout->model), MiB(2)));
  };
  for (const auto& request : declared) cover(request);
  for (const auto& cache : saved) cover(cache.request);
  for (const auto& cache : kept) cover(RequestOf(*cache).value_or(v1::CreateCacheRequest()));
  return bytes;
}

}  // namespace

Server::Server(Options options, Host host) : options_(std::move(options)), host_(std::move(host)) {}

Server::~Server() { CloseRpcs(); }

absl::StatusOr<std::unique_ptr<Server>> Server::Start(const Options& options, Host host) {
  std::unique_ptr<Server> server(new Server(options, std::move(host)));
  ABSL_RETURN_IF_ERROR(server->Init());
  return server;
}

absl::Status Server::Init() {
  // A mistake in the flags is reported before anything is waited for.
  ABSL_ASSIGN_OR_RETURN(const auto declared, ParseDeclaredCaches(options_.caches));
  ABSL_ASSIGN_OR_RETURN(listeners_, Listeners::Claim(options_));
  if (listeners_->group()) runtime::SharedMemory::ShareWithGroup(*listeners_->group());
  std::vector<SnapshotDir::SavedCache> saved;
  if (!options_.snapshot_dir.empty()) {
    auto folder = SnapshotDir::Open(options_.snapshot_dir);
    ABSL_RETURN_IF_ERROR(Prefixed("--snapshot_dir: ", folder.status()));
    snapshots_ = *std::move(folder);
    saved = snapshots_->CachesBesides(declared);
  }
  ABSL_ASSIGN_OR_RETURN(const DurableStore::Caches kept, JoinKeeper());
  const uint64_t workspace_bytes = SizeWorkspace(options_, declared, saved, kept);

  ABSL_RETURN_IF_ERROR(WaitForMemory([&]() -> absl::Status {
    const auto on_fatal = [this](const absl::Status&) { host_.on_fatal(); };
    ABSL_ASSIGN_OR_RETURN(core_, Core::Create(options_, workspace_bytes, on_fatal,
                                              host_.open_device ? host_.open_device() : nullptr));
    return absl::OkStatus();
  }));
  if (durable_ != nullptr) core_->caches().Adopt(*durable_, kept);
  ABSL_ASSIGN_OR_RETURN(sequences_, SequenceStore::Create(*core_));
  ABSL_ASSIGN_OR_RETURN(transfers_, TransferStore::Create(*core_, *sequences_));
  ExportStatusGauges(*core_, *sequences_);
  services_.push_back(NewAttnPrepService(*core_, *sequences_));
  services_.push_back(NewSequenceService(*core_, *transfers_));
  services_.push_back(NewPrefixService(*core_, *sequences_));
  services_.push_back(NewAdminService(*core_, [this](bool drained) { SetDrained(drained); }));
  ABSL_ASSIGN_OR_RETURN(services_.emplace_back(), NewPlanService(*core_));
  ABSL_RETURN_IF_ERROR(ServeMetrics());

  for (const auto& request : declared) {
    ABSL_RETURN_IF_ERROR(Prefixed("--caches: ", CreateCache(request, /*wait=*/true)));
  }
  for (const auto& cache : saved) {
    // It must not keep the service from starting for good.
    absl::Status status = CreateCache(cache.request, /*wait=*/!cache.failed_before);
    if (absl::IsCancelled(status)) return status;
    LOG_IF(WARNING, !status.ok()) << "--snapshot_dir: " << status.message();
  }
  if (snapshots_ != nullptr) {
    ABSL_RETURN_IF_ERROR(
        snapshots_->Load(*core_, *transfers_, [&] { return CheckStop(absl::ZeroDuration()); }));
  }
  // The kernels are loaded already. This sets up each cache's step buffers, which its first call
  // would otherwise do.
  ABSL_RETURN_IF_ERROR(ReportStatus(*core_, *sequences_).status());
  ABSL_RETURN_IF_ERROR(core_->device().Check());
  ABSL_RETURN_IF_ERROR(ServeRpcs());
  if (snapshots_ != nullptr) snapshots_->MarkInUse();
  serving_ = true;
  return absl::OkStatus();
}

absl::StatusOr<DurableStore::Caches> Server::JoinKeeper() {
  DurableStore::Caches kept;
  std::string_view path = options_.keeper;
  if (path.empty()) return kept;
  if (!absl::ConsumePrefix(&path, "unix:")) {
    return absl::InvalidArgumentError(
        absl::StrFormat("--keeper is %s, but must be unix:PATH", Quoted(options_.keeper)));
  }
  const DurableStore::Settings settings = {
      .keeper_path = std::string(path),
      .client_path = absl::StrCat(listeners_->path(), kDescriptorSocketSuffix),
      .group = listeners_->group(),
      .hook = host_.on_metadata_write};
  auto store = DurableStore::Open(settings, kept);
  while (absl::IsUnavailable(store.status()) &&
         absl::Now() - start_ < std::min(kKeeperWait, options_.memory_wait)) {
    ABSL_RETURN_IF_ERROR(CheckStop(kKeeperRetry));
    store = DurableStore::Open(settings, kept);
  }
  if (absl::IsUnavailable(store.status())) {
    return absl::UnavailableError(
        absl::StrFormat("--keeper: %s. Each service needs an `attnprep-keeper %s` of its own",
                        store.status().message(), options_.keeper));
  }
  ABSL_RETURN_IF_ERROR(Prefixed("--keeper: ", store.status()));
  durable_ = *std::move(store);
  return kept;
}

absl::Status Server::CreateCache(v1::CreateCacheRequest request, bool wait) {
  request.set_open_existing(true);  // It may have been adopted.
  const auto take = [&] {
    return Prefixed(
        "cache " + Quoted(request.name()) + ": ",
        core_->caches().Create(request, [](const auto&) { return absl::OkStatus(); }).status());
  };
  // With no room for another cache there is nothing to wait for.
  return wait && core_->caches().List().size() < options_.max_caches ? WaitForMemory(take) : take();
}

absl::Status Server::WaitForMemory(absl::FunctionRef<absl::Status()> take) {
  while (true) {
    absl::Status status = take();
    if (!absl::IsResourceExhausted(status) || absl::Now() - start_ >= options_.memory_wait) {
      return status;
    }
    LOG_EVERY_N_SEC(WARNING, 15) << "Waiting for memory, for up to " << options_.memory_wait << ": "
                                 << status.message()
                                 << ". An engine may still map the cache of an earlier service";
    ABSL_RETURN_IF_ERROR(CheckStop(kMemoryPoll));
  }
}

absl::Status Server::CheckStop(absl::Duration wait) const {
  return host_.stop_wanted(wait) ? absl::CancelledError("stopped while starting")
                                 : absl::OkStatus();
}

absl::Status Server::ServeMetrics() {
  Metrics& metrics = core_->metrics();
  metrics.OnScrape([this, &ready = metrics.Gauge("ready", "1 while the service takes new work.")] {
    ready.Set(serving_ && !core_->admission().drained() ? 1 : 0);
  });
  metrics.Gauge("start_time_seconds", "When the service started, since 1970.")
      .Set(absl::ToDoubleSeconds(start_ - absl::UnixEpoch()));
  if (options_.metrics_address.empty()) return absl::OkStatus();
  try {
    // A connection that sends nothing holds a thread until that timeout.
    exposer_ = std::make_unique<prometheus::Exposer>(
        std::vector<std::string>{"listening_ports", options_.metrics_address, "num_threads", "8",
                                 "request_timeout_ms", "1000"});
  } catch (const std::exception&) {
    return absl::UnavailableError(absl::StrFormat(
        "cannot serve metrics on %s; give --metrics_address a free HOST:PORT, or \"\" for none",
        Quoted(options_.metrics_address)));
  }
  metrics_ = {&metrics, [](prometheus::Collectable*) {}};
  exposer_->RegisterCollectable(metrics_);
  return absl::OkStatus();
}

absl::Status Server::ServeRpcs() {
  grpc::EnableDefaultHealthCheckService(true);
  // gRPC's health service brings no descriptors for reflection to show.
  google::protobuf::LinkMessageReflection<grpc::health::v1::HealthCheckRequest>();
  grpc::reflection::InitProtoReflectionServerBuilderPlugin();
  const auto configure = [this](grpc::ServerBuilder& builder) {
    builder.SetMaxReceiveMessageSize(MiB(options_.max_message_mib));
    // With gRPC's default of 2, a burst of calls ends threads that the next burst must start again.
    builder.SetSyncServerOption(grpc::ServerBuilder::MAX_POLLERS, 32);
    builder.AddChannelArgument(GRPC_ARG_ENABLE_CHANNELZ, 0);
    for (const auto& service : services_) builder.RegisterService(service.get());
  };
  const absl::MutexLock lock(mutex_);
  return listeners_->Start(configure, grpc_);
}

void Server::SetDrained(bool drained) {
  const absl::MutexLock lock(mutex_);
  core_->admission().set_drained(drained);
  for (const auto& server : grpc_) server->GetHealthCheckService()->SetServingStatus(!drained);
  LOG(INFO) << (drained ? "Drained: taking no new work" : "Taking new work again");
}

absl::Status Server::Stop(absl::Duration drain_timeout) {
  serving_ = false;
  for (const auto& server : grpc_) server->GetHealthCheckService()->Shutdown();
  if (drain_timeout > absl::ZeroDuration()) Drain(absl::Now() + drain_timeout);
  CloseRpcs();
  sequences_->Checkpoint();
  core_->scheduler().CheckDevice();
  ABSL_RETURN_IF_ERROR(core_->scheduler().health());
  if (snapshots_ == nullptr) return absl::OkStatus();
  return Prefixed("the snapshot was not saved: ", snapshots_->Save(*core_, *transfers_));
}

void Server::Drain(absl::Time deadline) {
  const auto await = [&](Admission::Phase phase, std::string_view what, auto done) {
    core_->admission().set_phase(phase);
    while (core_->scheduler().health().ok() && !done()) {
      if (absl::Now() > deadline) {
        LOG(WARNING) << "--drain_timeout has passed; dropping " << what;
        return;
      }
      absl::SleepFor(kDrainPoll);
    }
  };
  await(Admission::Phase::kFinishingSteps, "the uncommitted steps", [&] {
    const absl::StatusOr<v1::GetStatusResponse> status = ReportStatus(*core_, *sequences_);
    // Without a connection there is no engine to finish them.
    return !status.ok() || status->connections().empty() ||
           std::ranges::none_of(status->caches(), &v1::CacheStatus::uncommitted_steps);
  });
  await(Admission::Phase::kClosed, "the calls in flight",
        [&] { return core_->admission().running() == 0 && core_->scheduler().queued() == 0; });
}

void Server::CloseRpcs() {
  // Connect streams never end by themselves, so this is only time for the last replies to leave.
  const auto deadline = std::chrono::system_clock::now() + std::chrono::milliseconds(50);
  for (const auto& server : grpc_) server->Shutdown(deadline);
  grpc_.clear();
}

std::string Server::Describe() const {
  std::string text =
      absl::StrFormat("attnprep %s on %s, at %s", ATTNPREP_VERSION,
                      runtime::Describe(core_->device().info()), listeners_->Describe());
  if (exposer_ != nullptr) {
    const std::string& address = options_.metrics_address;
    const size_t colon = address.rfind(':');
    absl::StrAppend(&text, ", metrics at http://",
                    colon == std::string::npos ? "0.0.0.0" : address.substr(0, colon), ":",
                    exposer_->GetListeningPorts().front(), "/metrics");
  }
  return text;
}

}  // namespace attnprep::service
