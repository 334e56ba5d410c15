#include "client/cpp/connection.h"

#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <utility>

#include "absl/status/status_macros.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_split.h"
#include "base/text.h"
#include "base/version.h"
#include "client/cpp/request_id.h"
#include "runtime/shared_memory.h"
#include "runtime/tensor.h"
#include "runtime/words.h"

namespace attnprep {
namespace {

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

absl::StatusOr<std::shared_ptr<Connection>> Connection::Open(
    const ClientOptions& options, const std::shared_ptr<grpc::Channel>& channel) {
  std::shared_ptr<Connection> connection(new Connection(options.rpc_timeout, channel));
  ABSL_RETURN_IF_ERROR(Prefixed(absl::StrCat("cannot connect to ", Quoted(options.address), ": "),
                                connection->Start(options)));
  return connection;
}

absl::Status Connection::Start(const ClientOptions& options) {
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
  request.set_client_name(options.name);
  request.set_stall_timeout_ms(
      std::clamp<int64_t>(absl::ToInt64Milliseconds(options.stall_timeout), 0, UINT32_MAX));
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
  ABSL_ASSIGN_OR_RETURN(device_, runtime::OpenDevice(hello_.server().device()));
  ABSL_ASSIGN_OR_RETURN(pin_, device_->Pin(timelines_->bytes()));
  ABSL_ASSIGN_OR_RETURN(workspace_, device_->Import(hello_.workspace().handle()));
  return absl::OkStatus();
}

Connection::~Connection() {
  // Unmapping waits for this process's streams, which may wait for the service: so close last.
  workspace_.reset();
  pin_.reset();
  connect_context_.TryCancel();
  if (watcher_.joinable()) watcher_.join();
}

void Connection::Watch() {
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

absl::Status Connection::status() const {
  const bool failed = runtime::Load(timelines() + runtime::kFailedTimeline) != 0;
  const absl::MutexLock lock(mutex_);
  if (!ended_.ok() || !failed) return ended_;
  return absl::AbortedError("the service has aborted this connection");
}

void Connection::SetUp(grpc::ClientContext& context) const {
  RequestId::AddTo(context);
  if (rpc_timeout_ == absl::InfiniteDuration()) return;
  context.set_deadline(absl::ToChronoTime(absl::Now() + rpc_timeout_));
}

// Why the connection failed says more than that it is unknown.
absl::Status Connection::Explain(const grpc::Status& status) const {
  // A call that was slow to leave can reach the next service, and is still worth repeating.
  const bool overtaken = status.error_code() == grpc::StatusCode::FAILED_PRECONDITION &&
                         !hello_.server().keeper().empty();
  if (timelines_ != nullptr && (status.error_code() == grpc::StatusCode::NOT_FOUND || overtaken)) {
    ABSL_RETURN_IF_ERROR(this->status());
  }
  return FromGrpc(status);
}

void Connection::Release(absl::Span<const uint64_t> ids) {
  v1::ReleaseRequest request;
  request.mutable_release()->mutable_ids()->Assign(ids.begin(), ids.end());
  Call(*stub_, &Stub::Release, request).IgnoreError();  // It fails only if they are gone anyway.
}

void Connection::Unregister(uint64_t region) {
  v1::UnregisterRegionsRequest request;
  request.add_regions(region);
  // A busy or stopping service still takes a release.
  if (!Call(*stub_, &Stub::UnregisterRegions, request).ok()) Release({region});
}

absl::StatusOr<v1::RunResponse> Connection::Send(v1::RunRequest& call) {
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
  return response;
}

absl::StatusOr<v1::Fence> Connection::Signal(CUstream_st* stream) {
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

absl::Status Connection::Wait(const v1::Fence& fence, CUstream_st* stream) {
  if (fence.timeline() >= runtime::kTimelines || fence.event() != 0) {
    return absl::InvalidArgumentError("the fence is not on a timeline");
  }
  const uint64_t* word = timelines() + fence.timeline();
  if (runtime::Load(word) < fence.value()) {
    ABSL_RETURN_IF_ERROR(device_->BorrowStream(stream)->WaitAtLeast(word, fence.value()));
  }
  return status();
}

void Connection::ReleaseLater(const v1::RunResponse& response,
                              std::span<CUstream_st* const> readers) {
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

v1::Release Connection::TakeUnreleased() {
  const absl::MutexLock lock(mutex_);
  unreleased_bytes_ = 0;
  return std::exchange(unreleased_, {});
}

absl::Status Connection::Flush() {
  v1::ReleaseRequest request;
  *request.mutable_release() = TakeUnreleased();
  if (request.release().ids().empty()) return absl::OkStatus();
  return Call(*stub_, &Stub::Release, request).status();
}

}  // namespace attnprep
