#include "client/cpp/client.h"

#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <utility>

#include "absl/status/status_macros.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_split.h"
#include "base/descriptor.h"
#include "base/text.h"
#include "base/version.h"
#include "client/cpp/request_id.h"
#include "grpcpp/grpcpp.h"
#include "runtime/shared_memory.h"
#include "runtime/words.h"

namespace attnprep {
namespace {

using Stub = v1::AttnPrepService::Stub;

// Adds a fence to a list that has at most one for each timeline.
void Merge(const v1::Fence& fence, google::protobuf::RepeatedPtrField<v1::Fence>& fences) {
  const auto same = std::ranges::find(fences, fence.timeline(), &v1::Fence::timeline);
  if (same == fences.end()) {
    *fences.Add() = fence;
  } else {
    same->set_value(std::max(same->value(), fence.value()));
  }
}

// A version's first two numbers.
std::pair<int, int> ReleaseOf(std::string_view version) {
  const std::pair<std::string_view, std::string_view> parts = absl::StrSplit(version, '.');
  std::pair<int, int> release;
  const bool parsed = absl::SimpleAtoi(parts.first, &release.first) &&
                      absl::SimpleAtoi(parts.second, &release.second);
  return parsed ? release : std::pair(0, 0);
}

}  // namespace

absl::Status FromGrpc(const grpc::Status& status) {
  // gRPC's own answer to an RPC that it does not know.
  if (status.error_code() == grpc::StatusCode::UNIMPLEMENTED && status.error_message().empty()) {
    return absl::UnimplementedError(
        "the service is of an older release that lacks this call; upgrade the service");
  }
  // The client cancels no call whose status it returns.
  if (status.error_code() == grpc::StatusCode::CANCELLED) {
    return absl::UnavailableError(
        "the service cut the call off: it is stopping, or the call's stream stood still for "
        "--stall_timeout");
  }
  return {static_cast<absl::StatusCode>(status.error_code()), status.error_message()};
}

absl::StatusOr<std::shared_ptr<Client>> Client::Connect(const ClientOptions& options) {
  std::shared_ptr<Client> client(new Client(options));
  ABSL_RETURN_IF_ERROR(
      Prefixed(absl::StrCat("cannot connect to ", Quoted(options.address), ": "), client->Open()));
  return client;
}

// NOLINTNEXTLINE(performance-unnecessary-value-param): they may be those of the old client.
absl::StatusOr<std::shared_ptr<Client>> Client::Reconnect(ClientOptions options,
                                                          absl::Span<Cache* const> caches,
                                                          absl::Duration timeout) {
  const absl::Time deadline = absl::Now() + timeout;
  for (const Cache* cache : caches) {
    if (cache->durable_ == nullptr) return absl::FailedPreconditionError("a cache is not durable");
  }
  while (true) {
    for (Cache* cache : caches) cache->slab_.owner_ = cache->durable_;  // Lets go of its client.
    absl::StatusOr<std::shared_ptr<Client>> client = Connect(options);
    for (Cache* cache : caches) {
      if (!client.ok()) break;
      if (absl::Status reopened = (*client)->Reopen(*cache); !reopened.ok()) client = reopened;
    }
    if (!absl::IsUnavailable(client.status()) || absl::Now() >= deadline) return client;
    absl::SleepFor(absl::Milliseconds(10));
  }
}

absl::Status Client::Reopen(Cache& cache) {
  v1::OpenCacheRequest request;
  request.set_name(cache.info().name());
  *request.mutable_earlier() = cache.proto().region();
  ABSL_RETURN_IF_ERROR(Call(*stub_, &Stub::OpenCache, request).status());
  ABSL_ASSIGN_OR_RETURN(cache.slab_, Map(cache.proto().region(), cache.durable_));
  return absl::OkStatus();
}

std::shared_ptr<grpc::Channel> OpenChannel(const ClientOptions& options) {
  grpc::ChannelArguments arguments;
  arguments.SetMaxReceiveMessageSize(-1);
  // A socket of its own, so that a new client is not held up by an old one's reconnect backoff.
  arguments.SetInt(GRPC_ARG_USE_LOCAL_SUBCHANNEL_POOL, 1);
  // gRPC's own wait between attempts grows to two minutes.
  arguments.SetInt(GRPC_ARG_INITIAL_RECONNECT_BACKOFF_MS, 100);
  arguments.SetInt(GRPC_ARG_MAX_RECONNECT_BACKOFF_MS, 500);
  // The kernel reports a local service's death, and a connection must outlast a mere pause.
  if (!options.address.starts_with("unix:")) {
    arguments.SetInt(GRPC_ARG_KEEPALIVE_TIME_MS, 10'000);
    arguments.SetInt(GRPC_ARG_KEEPALIVE_TIMEOUT_MS, 10'000);
    arguments.SetInt("grpc.http2.ping_timeout_ms", 10'000);
    arguments.SetInt(GRPC_ARG_HTTP2_MAX_PINGS_WITHOUT_DATA, 0);
  }
  // These cost time on every call.
  arguments.SetInt(GRPC_ARG_ENABLE_RETRIES, 0);
  arguments.SetInt(GRPC_ARG_ENABLE_CHANNELZ, 0);
  return grpc::CreateCustomChannel(options.address, grpc::InsecureChannelCredentials(), arguments);
}

absl::Status Client::Open() {
  channel_ = OpenChannel(options_);
  stub_ = v1::AttnPrepService::NewStub(channel_);

  // The stream can have no deadline, so a call that can goes first.
  v1::GetServerInfoRequest ping;
  ABSL_ASSIGN_OR_RETURN(const auto answer, Call(*stub_, &Stub::GetServerInfo, ping));
  // It would ignore the fields that it does not know.
  if (ReleaseOf(answer.info().version()) < ReleaseOf(ATTNPREP_VERSION)) {
    return absl::FailedPreconditionError(
        absl::StrFormat("the service is %s and this client %s; upgrade the service",
                        answer.info().version(), ATTNPREP_VERSION));
  }
  v1::ConnectRequest request;
  request.set_client_name(options_.name);
  request.set_stall_timeout_ms(
      std::clamp<int64_t>(absl::ToInt64Milliseconds(options_.stall_timeout), 0, UINT32_MAX));
  connect_stream_ = stub_->Connect(&connect_context_, request);
  if (!connect_stream_->Read(&hello_)) return FromGrpc(connect_stream_->Finish());

  ABSL_ASSIGN_OR_RETURN(timelines_, runtime::SharedMemory::Open(hello_.timelines().shm_name(),
                                                                hello_.timelines().offset(),
                                                                runtime::kTimelineBytes));
  // The service of another user can open this process's shared memory only through their group.
  if (struct stat file{}; stat(("/dev/shm" + hello_.timelines().shm_name()).c_str(), &file) == 0 &&
                          file.st_uid != geteuid() && (file.st_mode & S_IWGRP) != 0 &&
                          (file.st_gid == getegid() || group_member(file.st_gid) != 0)) {
    runtime::SharedMemory::ShareWithGroup(file.st_gid);
  }
  watcher_ = std::thread([this] { Watch(); });
  ABSL_ASSIGN_OR_RETURN(device_, runtime::OpenDevice(server().device()));
  ABSL_ASSIGN_OR_RETURN(pin_, device_->Pin(timelines_->bytes()));
  ABSL_ASSIGN_OR_RETURN(workspace_, device_->Import(hello_.workspace().handle()));
  return absl::OkStatus();
}

Client::~Client() {
  // Unmapping waits for this process's streams, which may wait for the service: so close last.
  workspace_.reset();
  pin_.reset();
  connect_context_.TryCancel();
  if (watcher_.joinable()) watcher_.join();
}

void Client::Watch() {
  for (v1::ConnectResponse ignored; connect_stream_->Read(&ignored);) {
  }
  const absl::Status end = FromGrpc(connect_stream_->Finish());
  {
    const absl::MutexLock lock(mutex_);
    ended_ = {absl::IsAborted(end) ? end.code() : absl::StatusCode::kUnavailable,
              absl::StrCat("the connection has ended: ", end.message())};
  }
  // A service that aborts a connection has let its waits through already.
  if (absl::IsAborted(end)) return;
  runtime::Store(timelines() + runtime::kFailedTimeline, 1);
  runtime::Store(timelines() + runtime::kDoneTimeline, runtime::kEndOfTime);
}

absl::Status Client::status() const {
  const bool failed = runtime::Load(timelines() + runtime::kFailedTimeline) != 0;
  const absl::MutexLock lock(mutex_);
  if (!ended_.ok() || !failed) return ended_;
  return absl::AbortedError("the service has aborted this connection");
}

void Client::SetUp(grpc::ClientContext& context) const {
  RequestId::AddTo(context);
  if (options_.rpc_timeout == absl::InfiniteDuration()) return;
  context.set_deadline(absl::ToChronoTime(absl::Now() + options_.rpc_timeout));
}

// Why the connection failed says more than that it is unknown.
absl::Status Client::Explain(const grpc::Status& status) const {
  if (timelines_ != nullptr && status.error_code() == grpc::StatusCode::NOT_FOUND) {
    ABSL_RETURN_IF_ERROR(this->status());
  }
  return FromGrpc(status);
}

void Client::Release(absl::Span<const uint64_t> ids) {
  v1::ReleaseRequest request;
  request.mutable_release()->mutable_ids()->Assign(ids.begin(), ids.end());
  Call(*stub_, &Stub::Release, request).IgnoreError();  // It fails only if they are gone anyway.
}

absl::StatusOr<Region> Client::Map(const v1::Region& region) {
  std::shared_ptr<runtime::Memory> mapping;
  return Map(region, mapping);
}

absl::StatusOr<Region> Client::Map(const v1::Region& region,
                                   std::shared_ptr<runtime::Memory>& mapping) {
  struct Owner {
    ~Owner() {
      mapping.reset();
      client->Release({id});
    }
    std::shared_ptr<Client> client;
    uint64_t id;
    std::shared_ptr<runtime::Memory> mapping;
  };
  const auto owner = std::make_shared<Owner>(shared_from_this(), region.id());
  Region result;
  result.id_ = region.id();
  result.owner_ = owner;
  if (mapping == nullptr && region.handle().has_durable()) {
    const v1::DurableMemory& durable = region.handle().durable();
    ABSL_ASSIGN_OR_RETURN(const Descriptor file, FetchDescriptor(options_.address, durable.name()));
    ABSL_ASSIGN_OR_RETURN(mapping, device_->MapDurable(file.get(), durable.bytes()));
  } else if (mapping == nullptr && region.has_handle()) {
    ABSL_ASSIGN_OR_RETURN(mapping, device_->Import(region.handle()));
  }
  if (mapping != nullptr) result.bytes_ = mapping->bytes().first(region.bytes());
  owner->mapping = mapping;
  return result;
}

absl::StatusOr<Cache> Client::Map(v1::Cache cache) {
  Cache result;
  ABSL_ASSIGN_OR_RETURN(result.slab_, Map(cache.region(), result.durable_));
  if (!cache.info().durable()) result.durable_ = nullptr;
  result.cache_ = std::make_shared<const v1::Cache>(std::move(cache));
  return result;
}

absl::StatusOr<Region> Client::Allocate(uint64_t bytes) {
  v1::AllocateRegionRequest request;
  request.set_bytes(bytes);
  ABSL_ASSIGN_OR_RETURN(const auto response, Call(*stub_, &Stub::AllocateRegion, request));
  return Map(response.region());
}

absl::StatusOr<Region> Client::Register(const void* address) {
  ABSL_ASSIGN_OR_RETURN(const auto exported, device_->ExportAllocation(address));
  v1::RegisterRegionRequest request;
  *request.mutable_handle() = exported.handle;
  ABSL_ASSIGN_OR_RETURN(const auto response, Call(*stub_, &Stub::RegisterRegion, request));
  ABSL_ASSIGN_OR_RETURN(Region region, Map(response.region()));
  region.bytes_ = {exported.start, response.region().bytes()};
  return region;
}

absl::StatusOr<Region> Client::RegisterHost(std::shared_ptr<runtime::Memory> memory) {
  v1::RegisterRegionRequest request;
  *request.mutable_handle() = memory->handle();
  ABSL_ASSIGN_OR_RETURN(const auto response, Call(*stub_, &Stub::RegisterRegion, request));
  ABSL_ASSIGN_OR_RETURN(Region region, Map(response.region()));
  region.bytes_ = memory->bytes();
  region.owner_ = std::make_shared<std::array<std::shared_ptr<void>, 2>>(
      std::array<std::shared_ptr<void>, 2>{std::move(memory), region.owner_});
  return region;
}

absl::StatusOr<Cache> Client::CreateCache(std::string_view name, const v1::CacheLayout& layout) {
  v1::CreateCacheRequest request;
  request.set_name(name);
  *request.mutable_layout() = layout;
  return CreateCache(std::move(request));
}

absl::StatusOr<Cache> Client::CreateCache(v1::CreateCacheRequest request) {
  ABSL_ASSIGN_OR_RETURN(auto response, Call(*stub_, &Stub::CreateCache, request));
  return Map(std::move(*response.mutable_cache()));
}

absl::StatusOr<Cache> Client::OpenCache(std::string_view name) {
  v1::OpenCacheRequest request;
  request.set_name(name);
  ABSL_ASSIGN_OR_RETURN(auto response, Call(*stub_, &Stub::OpenCache, request));
  return Map(std::move(*response.mutable_cache()));
}

absl::StatusOr<std::vector<v1::CacheInfo>> Client::ListCaches() {
  v1::ListCachesRequest request;
  ABSL_ASSIGN_OR_RETURN(const auto response, Call(*stub_, &Stub::ListCaches, request));
  return std::vector(response.caches().begin(), response.caches().end());
}

absl::Status Client::DeleteCache(std::string_view name) {
  v1::DeleteCacheRequest request;
  request.set_name(name);
  return Call(*stub_, &Stub::DeleteCache, request).status();
}

absl::StatusOr<Results> Client::Run(v1::RunRequest& call, CUstream_st* stream) {
  ABSL_ASSIGN_OR_RETURN(Results results, Submit(call, stream));
  ABSL_RETURN_IF_ERROR(results.WaitOn(stream));
  return results;
}

absl::StatusOr<Results> Client::Submit(v1::RunRequest& call, CUstream_st* stream) {
  ABSL_ASSIGN_OR_RETURN(v1::Fence ready, Signal(stream));
  *call.add_after() = std::move(ready);
  const v1::Reply reply = call.reply();
  call.set_reply(v1::REPLY_QUEUED);
  absl::StatusOr<Results> results = Send(call);
  call.set_reply(reply);
  call.mutable_after()->RemoveLast();
  return results;
}

absl::StatusOr<Results> Client::Send(v1::RunRequest& call) {
  const bool carries = !call.has_release();
  if (carries) *call.mutable_release() = TakeUnreleased();
  absl::StatusOr<v1::RunResponse> response = Call(*stub_, &Stub::Run, call);
  if (carries) {
    if (!response.ok() && !call.release().ids().empty()) {
      // The request may not have been read. If it was, this is refused and does no harm.
      v1::ReleaseRequest again;
      *again.mutable_release() = call.release();
      Call(*stub_, &Stub::Release, again).IgnoreError();
    }
    call.clear_release();
  }
  ABSL_RETURN_IF_ERROR(response.status());
  return Results(shared_from_this(), *std::move(response));
}

absl::Status Client::Write(const v1::Tensor& tensor, std::string_view data) {
  v1::WriteTensorRequest request;
  *request.mutable_tensor() = tensor;
  request.set_data(data);
  return Call(*stub_, &Stub::WriteTensor, request).status();
}

absl::StatusOr<std::string> Client::Read(const v1::Tensor& tensor) {
  v1::ReadTensorRequest request;
  *request.mutable_tensor() = tensor;
  ABSL_ASSIGN_OR_RETURN(auto response, Call(*stub_, &Stub::ReadTensor, request));
  return std::move(*response.mutable_data());
}

absl::StatusOr<v1::Fence> Client::Signal(CUstream_st* stream) {
  constexpr uint32_t kMaxStreams = runtime::kTimelines - runtime::kFirstClientTimeline;
  Timeline* timeline = nullptr;
  {
    const absl::MutexLock lock(mutex_);
    if (streams_.size() == kMaxStreams && !streams_.contains(stream)) {
      return absl::ResourceExhaustedError(absl::StrFormat(
          "a connection can be used with %d streams; reuse streams, or connect again",
          kMaxStreams));
    }
    timeline = &streams_.try_emplace(stream, runtime::kFirstClientTimeline + streams_.size())
                    .first->second;
  }
  // Values must enter the stream in order. A full stream blocks the write, so this is no lock that
  // Watch or another stream needs in order to free it.
  const absl::MutexLock lock(timeline->mutex);
  v1::Fence fence;
  fence.set_timeline(timeline->index);
  fence.set_value(++timeline->value);
  ABSL_RETURN_IF_ERROR(
      device_->BorrowStream(stream)->Write(timelines() + fence.timeline(), fence.value()));
  return fence;
}

absl::Status Client::Wait(const v1::Fence& fence, CUstream_st* stream) {
  if (fence.timeline() >= runtime::kTimelines || fence.event() != 0) {
    return absl::InvalidArgumentError("the fence is not on a timeline");
  }
  const uint64_t* word = timelines() + fence.timeline();
  if (runtime::Load(word) < fence.value()) {
    ABSL_RETURN_IF_ERROR(device_->BorrowStream(stream)->WaitAtLeast(word, fence.value()));
  }
  return status();
}

absl::Status Client::Synchronize(CUstream_st* stream) {
  ABSL_RETURN_IF_ERROR(device_->BorrowStream(stream)->Synchronize());
  return status();
}

void Client::ReleaseLater(const v1::RunResponse& response, std::span<CUstream_st* const> readers) {
  if (response.outputs().empty() || response.outputs(0).lease() == 0) return;
  std::vector<v1::Fence> fences;
  for (CUstream_st* reader : readers) {
    absl::StatusOr<v1::Fence> fence = Signal(reader);
    if (!fence.ok()) return;  // Better to hold the leases until the connection closes.
    fences.push_back(*std::move(fence));
  }
  bool urgent = false;
  {
    const absl::MutexLock lock(mutex_);
    for (const v1::Fence& fence : fences) Merge(fence, *unreleased_.mutable_after());
    for (const v1::Output& output : response.outputs()) {
      unreleased_.add_ids(output.lease());
      unreleased_bytes_ +=
          runtime::DenseBytes(output.tensor().dtype(), output.tensor().shape()).value_or(0);
    }
    // An idle client must not sit on much of what all clients share.
    urgent = unreleased_bytes_ > hello_.workspace().bytes() / 16 || unreleased_.ids_size() > 1024 ||
             unreleased_.after_size() > 8;
  }
  if (urgent) Flush().IgnoreError();
}

v1::Release Client::TakeUnreleased() {
  const absl::MutexLock lock(mutex_);
  unreleased_bytes_ = 0;
  return std::exchange(unreleased_, {});
}

absl::Status Client::Flush() {
  v1::ReleaseRequest request;
  *request.mutable_release() = TakeUnreleased();
  if (request.release().ids().empty()) return absl::OkStatus();
  return Call(*stub_, &Stub::Release, request).status();
}

}  // namespace attnprep
