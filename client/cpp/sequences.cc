#include "client/cpp/sequences.h"

#include <istream>
#include <ostream>
#include <utility>

#include "absl/status/status_macros.h"
#include "absl/strings/str_cat.h"
#include "absl/time/clock.h"
#include "base/text.h"
#include "client/cpp/client.h"
#include "client/cpp/request_id.h"

namespace attnprep {
namespace {

constexpr size_t kPieceBytes = 512 << 10;  // Below any limit that the service puts on messages.

constexpr char kMissingPages[] = "attnprep-missing-pages-bin";

absl::Status WithTrailers(const grpc::Status& given, const grpc::ClientContext& context) {
  absl::Status status = FromGrpc(given);
  if (!absl::IsResourceExhausted(status)) return status;
  for (const auto& [key, value] : context.GetServerTrailingMetadata()) {
    if (key == kMissingPages)
      status.SetPayload(kMissingPages, absl::Cord(std::string_view(value.data(), value.size())));
  }
  return status;
}

template <typename Response>
absl::StatusOr<v1::Sequence> SequenceOf(absl::StatusOr<Response> response) {
  ABSL_RETURN_IF_ERROR(response.status());
  return std::move(*response->mutable_sequence());
}

}  // namespace

Sequences::Sequences(const std::shared_ptr<grpc::Channel>& channel, std::string cache,
                     absl::Duration rpc_timeout)
    : stub_(v1::SequenceService::NewStub(channel)),
      cache_(std::move(cache)),
      rpc_timeout_(rpc_timeout) {}

// NOLINTBEGIN(performance-unnecessary-value-param): most requests get the cache's name here.
template <typename Request, typename Response>
absl::StatusOr<Response> Sequences::Call(grpc::Status (Stub::*method)(grpc::ClientContext*,
                                                                      const Request&, Response*),
                                         Request request) const {
  if constexpr (requires { request.cache(); }) request.set_cache(cache_);
  grpc::ClientContext context;
  RequestId::AddTo(context);
  context.set_deadline(absl::ToChronoTime(absl::Now() + rpc_timeout_));
  Response response;
  ABSL_RETURN_IF_ERROR(WithTrailers(((*stub_).*method)(&context, request, &response), context));
  return response;
}
// NOLINTEND(performance-unnecessary-value-param)

absl::StatusOr<v1::Sequence> Sequences::Create(std::string_view key,
                                               absl::Span<const uint32_t> prompt,
                                               std::string_view salt) const {
  v1::CreateSequenceRequest request;
  request.set_key(key);
  request.mutable_token_ids()->Assign(prompt.begin(), prompt.end());
  request.set_salt(salt);
  return Create(std::move(request));
}

absl::StatusOr<v1::Sequence> Sequences::Create(v1::CreateSequenceRequest request) const {
  return SequenceOf(Call(&Stub::CreateSequence, std::move(request)));
}

absl::StatusOr<v1::Sequence> Sequences::Get(std::string_view key) const {
  v1::GetSequenceRequest request;
  request.set_key(key);
  return SequenceOf(Call(&Stub::GetSequence, std::move(request)));
}

absl::StatusOr<std::vector<v1::Sequence>> Sequences::List() const {
  std::vector<v1::Sequence> all;
  for (v1::ListSequencesRequest request;; request.set_after_key(all.back().key())) {
    ABSL_ASSIGN_OR_RETURN(const auto page, Call(&Stub::ListSequences, request));
    all.insert(all.end(), page.sequences().begin(), page.sequences().end());
    if (!page.more()) return all;
  }
}

absl::Status Sequences::Release(absl::Span<const uint64_t> sequences) const {
  v1::ReleaseSequencesRequest request;
  request.mutable_sequences()->Assign(sequences.begin(), sequences.end());
  return Call(&Stub::ReleaseSequences, std::move(request)).status();
}

absl::StatusOr<v1::Sequence> Sequences::Fork(uint64_t sequence, std::string_view key,
                                             std::optional<uint32_t> length) const {
  v1::ForkRequest request;
  request.set_sequence(sequence);
  request.set_key(key);
  if (length) request.set_length(*length);
  return SequenceOf(Call(&Stub::Fork, std::move(request)));
}

absl::StatusOr<v1::Sequence> Sequences::Truncate(uint64_t sequence, uint32_t length) const {
  v1::TruncateRequest request;
  request.set_sequence(sequence);
  request.set_length(length);
  return SequenceOf(Call(&Stub::Truncate, std::move(request)));
}

absl::StatusOr<v1::Sequence> Sequences::Pin(uint64_t sequence, uint32_t length, bool unpin) const {
  v1::PinRequest request;
  request.set_sequence(sequence);
  request.set_length(length);
  request.set_unpin(unpin);
  return SequenceOf(Call(&Stub::Pin, std::move(request)));
}

absl::Status Sequences::RecordTokens(uint64_t sequence, uint32_t start,
                                     absl::Span<const uint32_t> token_ids) const {
  v1::RecordTokensRequest request;
  request.set_sequence(sequence);
  request.set_start(start);
  request.mutable_token_ids()->Assign(token_ids.begin(), token_ids.end());
  return Call(&Stub::RecordTokens, std::move(request)).status();
}

absl::StatusOr<std::vector<uint32_t>> Sequences::TokenIds(std::string_view key) const {
  v1::GetSequenceRequest request;
  request.set_key(key);
  request.set_with_token_ids(true);
  ABSL_ASSIGN_OR_RETURN(const auto response, Call(&Stub::GetSequence, std::move(request)));
  return std::vector<uint32_t>(response.token_ids().begin(), response.token_ids().end());
}

absl::Status Sequences::DeclareWeights(std::string_view id, bool keep_sequences) const {
  v1::DeclareWeightsRequest request;
  request.set_id(id);
  request.set_keep_sequences(keep_sequences);
  return Call(&Stub::DeclareWeights, std::move(request)).status();
}

absl::StatusOr<v1::Step> Sequences::Append(absl::Span<const Tokens> batch, uint32_t pad_tokens,
                                           uint32_t pad_sequences,
                                           std::optional<uint32_t> decode_sequences) {
  if (next_step_ == 0) {
    ABSL_ASSIGN_OR_RETURN(const v1::CacheStatus status, Status());
    next_step_ = status.next_step();
  }
  v1::AppendRequest request;
  request.set_step(next_step_);
  for (const Tokens& tokens : batch) {
    request.add_sequences(tokens.sequence);
    request.add_tokens(tokens.count);
    request.add_checkpoints(tokens.checkpoint);
  }
  request.set_pad_tokens(pad_tokens);
  request.set_pad_sequences(pad_sequences);
  if (decode_sequences) request.set_decode_sequences(*decode_sequences);
  ABSL_ASSIGN_OR_RETURN(auto response, Call(&Stub::Append, std::move(request)));
  ++next_step_;
  return std::move(*response.mutable_step());
}

absl::Status Sequences::Cancel(const v1::Step& step) {
  v1::CancelRequest request;
  request.set_ticket(step.ticket());
  ABSL_ASSIGN_OR_RETURN(const auto response, Call(&Stub::Cancel, std::move(request)));
  next_step_ = response.next_step();
  return absl::OkStatus();
}

absl::StatusOr<v1::CommitResponse> Sequences::Commit(uint64_t step,
                                                     absl::Span<const uint32_t> accepted,
                                                     uint32_t timeout_ms,
                                                     absl::Span<const uint32_t> token_ids) const {
  v1::CommitRequest request;
  request.mutable_token_ids()->Assign(token_ids.begin(), token_ids.end());
  request.set_step(step);
  request.mutable_accepted()->Assign(accepted.begin(), accepted.end());
  request.set_timeout_ms(timeout_ms);
  return Call(&Stub::Commit, std::move(request));
}

absl::StatusOr<v1::RecoverResponse> Sequences::Recover() {
  ABSL_ASSIGN_OR_RETURN(auto response, Call(&Stub::Recover, v1::RecoverRequest()));
  next_step_ = response.next_step();
  return response;
}

v1::ExportSource Sequences::Source(uint64_t sequence, bool own_pages) {
  v1::ExportSource source;
  source.set_own_pages(own_pages);
  source.set_sequence(sequence);
  return source;
}

absl::Status Sequences::Export(v1::ExportSource source, std::ostream& out) const {
  v1::ExportRequest request;
  source.set_cache(cache_);
  *request.mutable_source() = std::move(source);
  grpc::ClientContext context;
  RequestId::AddTo(context);
  const auto reader = stub_->Export(&context, request);
  for (v1::ExportResponse piece; reader->Read(&piece);) {
    if (!(out << piece.data())) context.TryCancel();
  }
  const absl::Status status = FromGrpc(reader->Finish());
  return out.flush() ? status : absl::DataLossError("the export could not be written");
}

absl::StatusOr<v1::ImportResponse> Sequences::Import(v1::ImportTarget target,
                                                     std::istream& in) const {
  if (!in) return absl::InvalidArgumentError("the export cannot be read");
  v1::ImportRequest request;
  target.set_cache(cache_);
  *request.mutable_target() = std::move(target);
  grpc::ClientContext context;
  RequestId::AddTo(context);
  v1::ImportResponse response;
  const auto writer = stub_->Import(&context, &response);
  for (bool open = true; open && in; request.clear_target()) {
    std::string& piece = *request.mutable_data();
    piece.resize(kPieceBytes);
    piece.resize(in.read(piece.data(), kPieceBytes).gcount());
    open = writer->Write(request);
  }
  writer->WritesDone();
  ABSL_RETURN_IF_ERROR(WithTrailers(writer->Finish(), context));
  return response;
}

absl::StatusOr<uint64_t> Sequences::ExportBytes(v1::ExportSource source) const {
  v1::ExportToRequest request;
  source.set_cache(cache_);
  *request.mutable_source() = std::move(source);
  ABSL_ASSIGN_OR_RETURN(const auto response, Call(&Stub::ExportTo, std::move(request)));
  return response.bytes();
}

absl::StatusOr<uint64_t> Sequences::ExportTo(v1::ExportSource source, const Client& client,
                                             const v1::Tensor& target) const {
  v1::ExportToRequest request;
  source.set_cache(cache_);
  *request.mutable_source() = std::move(source);
  ABSL_ASSIGN_OR_RETURN(const auto connection, client.Live());
  request.set_connection(connection->id());
  *request.mutable_target() = target;
  ABSL_ASSIGN_OR_RETURN(const auto response, Call(&Stub::ExportTo, std::move(request)));
  return response.bytes();
}

absl::StatusOr<v1::ImportFromResponse> Sequences::ImportFrom(v1::ImportTarget target,
                                                             const Client& client,
                                                             const v1::Tensor& source) const {
  v1::ImportFromRequest request;
  target.set_cache(cache_);
  *request.mutable_target() = std::move(target);
  ABSL_ASSIGN_OR_RETURN(const auto connection, client.Live());
  request.set_connection(connection->id());
  *request.mutable_source() = source;
  return Call(&Stub::ImportFrom, std::move(request));
}

absl::Status Sequences::Offload(uint64_t sequence) const {
  v1::OffloadRequest request;
  request.set_sequence(sequence);
  return Call(&Stub::Offload, std::move(request)).status();
}

v1::MissingPages Sequences::Missing(const absl::Status& status) {
  v1::MissingPages missing;
  if (const auto payload = status.GetPayload(kMissingPages);
      payload && !missing.ParseFromString(*payload))
    missing.Clear();
  return missing;
}

absl::Status Sequences::CopyPages(v1::CopyPagesRequest request) const {
  return Call(&Stub::CopyPages, std::move(request)).status();
}

absl::StatusOr<v1::DescribeBuffersResponse> Sequences::DescribeBuffers() const {
  return Call(&Stub::DescribeBuffers, v1::DescribeBuffersRequest());
}

absl::Status Sequences::SignalLayer(std::string_view transfer, uint32_t layer, bool failed) const {
  v1::SignalLayerRequest request;
  request.set_transfer(transfer);
  request.set_layer(layer);
  request.set_failed(failed);
  return Call(&Stub::SignalLayer, std::move(request)).status();
}

absl::Status Sequences::WaitLayer(std::string_view transfer, uint32_t layer,
                                  uint32_t timeout_ms) const {
  v1::WaitLayerRequest request;
  request.set_transfer(transfer);
  request.set_layer(layer);
  request.set_timeout_ms(timeout_ms);
  return Call(&Stub::WaitLayer, std::move(request)).status();
}

absl::StatusOr<v1::GetStatusResponse> Sequences::GetStatus() const {
  return Call(&Stub::GetStatus, v1::GetStatusRequest());
}

absl::StatusOr<v1::CacheStatus> Sequences::Status() const {
  ABSL_ASSIGN_OR_RETURN(const v1::GetStatusResponse all, GetStatus());
  for (const v1::CacheStatus& cache : all.caches()) {
    if (cache.name() == cache_) return cache;
  }
  return absl::NotFoundError(absl::StrCat("there is no cache named ", Quoted(cache_)));
}

}  // namespace attnprep
