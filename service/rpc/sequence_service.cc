#include "service/rpc/sequence_service.h"

#include <optional>
#include <span>
#include <string>
#include <utility>
#include <vector>

#include "absl/status/status_macros.h"
#include "attnprep/v1/sequences.grpc.pb.h"
#include "base/text.h"
#include "service/core/binder.h"
#include "service/rpc/rpc.h"
#include "service/rpc/stall_watch.h"
#include "service/sequences/sequence_store.h"
#include "service/sequences/status.h"
#include "service/transfer/transfer.h"

namespace attnprep::service {
namespace {

using grpc::ServerContext;

constexpr int kListed = 1000;

class SequenceHandlers final : public v1::SequenceService::Service {
 public:
  SequenceHandlers(Core& core, TransferStore& transfers)
      : core_(core), store_(transfers.sequences()), transfers_(transfers) {}

  grpc::Status CreateSequence(ServerContext* context, const v1::CreateSequenceRequest* request,
                              v1::CreateSequenceResponse* response) override {
    const auto create = [&](const Opened& opened) {
      // Prefixes of other weights must go before the lookup. Append reports what else is wrong.
      if (!request->token_ids().empty() || !request->block_hashes().empty()) {
        opened.state->weights.Check().IgnoreError();
      }
      return opened.managed()->WithTable([&](SequenceTable& table) -> absl::Status {
        ABSL_ASSIGN_OR_RETURN(const uint64_t id, table.Create(*request));
        *response->mutable_sequence() = table.Describe(id);
        return absl::OkStatus();
      });
    };
    return KeyChanged(OnManaged("CreateSequence", *context, request->cache(), create),
                      request->cache(), request->key());
  }

  grpc::Status GetSequence(ServerContext* context, const v1::GetSequenceRequest* request,
                           v1::GetSequenceResponse* response) override {
    return OnSequence("GetSequence", *context, request->cache(), *response->mutable_sequence(),
                      [&](SequenceTable& table) {
                        absl::StatusOr<uint64_t> id = table.Find(request->key());
                        if (id.ok() && request->with_token_ids()) {
                          const auto [salt, ids, hashes] = table.CommittedContent(*id);
                          response->mutable_token_ids()->Assign(ids.begin(), ids.end());
                          response->mutable_block_hashes()->Assign(hashes.begin(), hashes.end());
                        }
                        return id;
                      });
  }

  grpc::Status ListSequences(ServerContext* context, const v1::ListSequencesRequest* request,
                             v1::ListSequencesResponse* response) override {
    return OnTable("ListSequences", *context, request->cache(), [&](SequenceTable& table) {
      *response = table.List(request->after_key(), kListed);
      return absl::OkStatus();
    });
  }

  grpc::Status ReleaseSequences(ServerContext* context, const v1::ReleaseSequencesRequest* request,
                                v1::ReleaseSequencesResponse* response) override {
    return OnManaged("ReleaseSequences", *context, request->cache(), [&](const Opened& opened) {
      std::vector<std::string> keys;
      opened.managed()->WithTable([&](SequenceTable& table) {
        for (const uint64_t id : request->sequences()) {
          if (!table.Contains(id)) continue;
          keys.push_back(table.Describe(id).key());
          table.Release(id);
        }
      });
      for (const std::string& key : keys) store_.KeyChanged(request->cache(), key);
      response->set_released(keys.size());
      return absl::OkStatus();
    });
  }

  grpc::Status Append(ServerContext* context, const v1::AppendRequest* request,
                      v1::AppendResponse* response) override {
    return OnManaged("Append", *context, request->cache(),
                     [&](const Opened& opened) -> absl::Status {
                       ABSL_RETURN_IF_ERROR(opened.state->weights.Check());
                       return opened.managed()->Append(*request, *response->mutable_step());
                     });
  }

  grpc::Status Cancel(ServerContext* context, const v1::CancelRequest* request,
                      v1::CancelResponse* response) override {
    return OnManaged("Cancel", *context, request->cache(), [&](const Opened& opened) {
      return opened.managed()->Cancel(request->ticket(), *response);
    });
  }

  grpc::Status Commit(ServerContext* context, const v1::CommitRequest* request,
                      v1::CommitResponse* response) override {
    return OnManaged("Commit", *context, request->cache(),
                     [&](const Opened& opened) -> absl::Status {
                       ABSL_RETURN_IF_ERROR(opened.state->weights.Check());
                       ABSL_RETURN_IF_ERROR(opened.managed()->Commit(
                           core_, *request, [&] { return CheckCaller(*context); }, *response));
                       opened.state->weights.Committed();
                       return absl::OkStatus();
                     });
  }

  grpc::Status Recover(ServerContext* context, const v1::RecoverRequest* request,
                       v1::RecoverResponse* response) override {
    return OnManaged("Recover", *context, request->cache(), [&](const Opened& opened) {
      opened.state->weights.Doubt();
      return opened.managed()->Recover(
          core_.scheduler(), [&] { return CheckCaller(*context); }, *response);
    });
  }

  grpc::Status Fork(ServerContext* context, const v1::ForkRequest* request,
                    v1::ForkResponse* response) override {
    const auto length = request->has_length() ? std::optional(request->length()) : std::nullopt;
    return KeyChanged(OnSequence("Fork", *context, request->cache(), *response->mutable_sequence(),
                                 [&](SequenceTable& table) {
                                   return table.Fork(request->sequence(), request->key(), length);
                                 }),
                      request->cache(), request->key());
  }

  grpc::Status Truncate(ServerContext* context, const v1::TruncateRequest* request,
                        v1::TruncateResponse* response) override {
    const grpc::Status status =
        OnSequence("Truncate", *context, request->cache(), *response->mutable_sequence(),
                   [&](SequenceTable& table) -> absl::StatusOr<uint64_t> {
                     ABSL_RETURN_IF_ERROR(table.Truncate(request->sequence(), request->length()));
                     return request->sequence();
                   });
    return KeyChanged(status, request->cache(), response->sequence().key(), request->length());
  }

  grpc::Status Pin(ServerContext* context, const v1::PinRequest* request,
                   v1::PinResponse* response) override {
    return OnSequence("Pin", *context, request->cache(), *response->mutable_sequence(),
                      [&](SequenceTable& table) -> absl::StatusOr<uint64_t> {
                        const auto act =
                            request->unpin() ? &SequenceTable::Unpin : &SequenceTable::Pin;
                        ABSL_RETURN_IF_ERROR((table.*act)(request->sequence(), request->length()));
                        return request->sequence();
                      });
  }

  grpc::Status RecordTokens(ServerContext* context, const v1::RecordTokensRequest* request,
                            v1::RecordTokensResponse*) override {
    return OnTable("RecordTokens", *context, request->cache(),
                   [&](SequenceTable& table) { return table.RecordTokens(*request); });
  }

  grpc::Status DeclareWeights(ServerContext* context, const v1::DeclareWeightsRequest* request,
                              v1::DeclareWeightsResponse*) override {
    return OnCache("DeclareWeights", *context, request->cache(), [&](const Opened& opened) {
      return opened.state->weights.Declare(request->id(), request->keep_sequences());
    });
  }

  grpc::Status Offload(ServerContext* context, const v1::OffloadRequest* request,
                       v1::OffloadResponse* response) override {
    return OnSequence("Offload", *context, request->cache(), *response->mutable_sequence(),
                      [&](SequenceTable& table) -> absl::StatusOr<uint64_t> {
                        ABSL_RETURN_IF_ERROR(table.Offload(request->sequence()));
                        return request->sequence();
                      });
  }

  grpc::Status Export(ServerContext* context, const v1::ExportRequest* request,
                      grpc::ServerWriter<v1::ExportResponse>* writer) override {
    return Handle(core_, "Export", *context, [&]() -> absl::Status {
      ABSL_ASSIGN_OR_RETURN(const auto exporter, Exporter::Open(transfers_, request->source()));
      StallWatch watch(*context, core_.options().stall_timeout);
      v1::ExportResponse response;
      return exporter->Stream([&](std::string_view piece) {
        response.set_data(piece);
        if (watch.Timed([&] { return writer->Write(response); })) return absl::OkStatus();
        return watch.status().ok() ? absl::CancelledError("the caller left") : watch.status();
      });
    });
  }

  grpc::Status ExportTo(ServerContext* context, const v1::ExportToRequest* request,
                        v1::ExportToResponse* response) override {
    return Handle(core_, "ExportTo", *context, [&]() -> absl::Status {
      ABSL_ASSIGN_OR_RETURN(const auto exporter, Exporter::Open(transfers_, request->source()));
      response->set_bytes(exporter->bytes());
      if (!request->has_target()) return absl::OkStatus();
      return WithBytes(request->connection(), request->target(), "target.",
                       [&](std::span<std::byte> target) { return exporter->WriteTo(target); });
    });
  }

  grpc::Status Import(ServerContext* context, grpc::ServerReader<v1::ImportRequest>* reader,
                      v1::ImportResponse* response) override {
    return Handle(core_, "Import", *context, [&]() -> absl::Status {
      StallWatch watch(*context, core_.options().stall_timeout);
      v1::ImportRequest request;
      const auto read = [&] { return watch.Timed([&] { return reader->Read(&request); }); };
      if (!read() || !request.has_target()) {
        return absl::InvalidArgumentError("target is missing from the first message");
      }
      ABSL_ASSIGN_OR_RETURN(const auto importer, Importer::Open(transfers_, request.target()));
      do {
        ABSL_RETURN_IF_ERROR(importer->Write(request.data()));
      } while (read());
      ABSL_RETURN_IF_ERROR(watch.status());
      ABSL_ASSIGN_OR_RETURN(*response, importer->Finish());
      return absl::OkStatus();
    });
  }

  grpc::Status ImportFrom(ServerContext* context, const v1::ImportFromRequest* request,
                          v1::ImportFromResponse* response) override {
    return Handle(core_, "ImportFrom", *context, [&]() -> absl::Status {
      ABSL_ASSIGN_OR_RETURN(const auto importer, Importer::Open(transfers_, request->target()));
      ABSL_RETURN_IF_ERROR(
          WithBytes(request->connection(), request->source(), "source.",
                    [&](std::span<std::byte> source) { return importer->ReadFrom(source); }));
      ABSL_ASSIGN_OR_RETURN(const v1::ImportResponse result, importer->Finish());
      response->set_sequence(result.sequence());
      response->set_length(result.length());
      return absl::OkStatus();
    });
  }

  grpc::Status CopyPages(ServerContext* context, const v1::CopyPagesRequest* request,
                         v1::CopyPagesResponse*) override {
    return OnCache(
        "CopyPages", *context, request->cache(), [&](const Opened& opened) -> absl::Status {
          ABSL_ASSIGN_OR_RETURN(const TransferLayout layout, LayOutCopy(*opened.cache, *request));
          return transfers_.mover().Copy(layout);
        });
  }

  grpc::Status DescribeBuffers(ServerContext* context, const v1::DescribeBuffersRequest* request,
                               v1::DescribeBuffersResponse* response) override {
    return OnCache("DescribeBuffers", *context, request->cache(), [&](const Opened& opened) {
      *response->mutable_handle() = opened.cache->handle();
      for (v1::Buffer& buffer : ListBuffers(*opened.cache)) {
        *response->add_buffers() = std::move(buffer);
      }
      return absl::OkStatus();
    });
  }

  grpc::Status SignalLayer(ServerContext* context, const v1::SignalLayerRequest* request,
                           v1::SignalLayerResponse*) override {
    return OnCache(
        "SignalLayer", *context, request->cache(), [&](const Opened& opened) -> absl::Status {
          ABSL_RETURN_IF_ERROR(TransferProgress::CheckName(request->transfer()));
          if (request->failed()) {
            transfers_.ProgressOf(opened.cache)
                .Fail(request->transfer(), TransferProgress::kExternal,
                      absl::AbortedError("its sender gave up"));
          } else {
            transfers_.ProgressOf(opened.cache)
                .Signal(request->transfer(), TransferProgress::kExternal, request->layer());
          }
          return absl::OkStatus();
        });
  }

  grpc::Status WaitLayer(ServerContext* context, const v1::WaitLayerRequest* request,
                         v1::WaitLayerResponse*) override {
    return OnCache(
        "WaitLayer", *context, request->cache(), [&](const Opened& opened) -> absl::Status {
          ABSL_RETURN_IF_ERROR(TransferProgress::CheckName(request->transfer()));
          ABSL_ASSIGN_OR_RETURN(const absl::Duration timeout, Timeout(request->timeout_ms()));
          const auto exists = [&](uint64_t id) {
            return opened.managed()->WithTable(
                [&](SequenceTable& table) { return table.Contains(id); });
          };
          return transfers_.ProgressOf(opened.cache)
              .Wait(request->transfer(), request->layer(), timeout, exists,
                    [&] { return CheckCaller(*context); });
        });
  }

  grpc::Status GetStatus(ServerContext* context, const v1::GetStatusRequest*,
                         v1::GetStatusResponse* response) override {
    return Handle(core_, "GetStatus", *context, [&]() -> absl::Status {
      ABSL_ASSIGN_OR_RETURN(*response, ReportStatus(core_, store_));
      return absl::OkStatus();
    });
  }

 private:
  using Opened = SequenceStore::Handle;

  grpc::Status OnCache(std::string_view method, ServerContext& context, const std::string& cache,
                       absl::FunctionRef<absl::Status(const Opened&)> body) {
    return Handle(core_, method, context, [&]() -> absl::Status {
      ABSL_ASSIGN_OR_RETURN(const Opened opened, store_.Open(cache));
      return body(opened);
    });
  }

  grpc::Status OnManaged(std::string_view method, ServerContext& context, const std::string& cache,
                         absl::FunctionRef<absl::Status(const Opened&)> body) {
    return Handle(core_, method, context, [&]() -> absl::Status {
      ABSL_ASSIGN_OR_RETURN(const Opened opened, store_.OpenManaged(cache));
      return body(opened);
    });
  }

  grpc::Status OnTable(std::string_view method, ServerContext& context, const std::string& cache,
                       absl::FunctionRef<absl::Status(SequenceTable&)> body) {
    return OnManaged(method, context, cache,
                     [&](const Opened& opened) { return opened.managed()->WithTable(body); });
  }

  // Describes the sequence whose id `body` returns.
  grpc::Status OnSequence(std::string_view method, ServerContext& context, const std::string& cache,
                          v1::Sequence& sequence,
                          absl::FunctionRef<absl::StatusOr<uint64_t>(SequenceTable&)> body) {
    return OnTable(method, context, cache, [&](SequenceTable& table) -> absl::Status {
      ABSL_ASSIGN_OR_RETURN(const uint64_t id, body(table));
      sequence = table.Describe(id);
      return absl::OkStatus();
    });
  }

  // Returns `status`, which is that of a call that changed what the key stands for.
  grpc::Status KeyChanged(const grpc::Status& status, const std::string& cache,
                          const std::string& key, std::optional<uint32_t> kept = {}) {
    if (status.ok()) store_.KeyChanged(cache, key, kept);
    return status;
  }

  // The tensor's region stays mapped while `body` runs.
  absl::Status WithBytes(uint64_t connection_id, const v1::Tensor& tensor, std::string_view field,
                         absl::FunctionRef<absl::Status(std::span<std::byte>)> body) {
    ABSL_ASSIGN_OR_RETURN(const auto connection, core_.connections().Find(connection_id));
    Binder binder(core_, *connection);
    const absl::StatusOr<std::span<std::byte>> bytes = binder.DenseSpan(tensor);
    ABSL_RETURN_IF_ERROR(Prefixed(field, bytes.status()));
    ABSL_RETURN_IF_ERROR(body(*bytes));
    return Prefixed(absl::StrCat(field, "region: "), CheckIntact(*bytes));
  }

  Core& core_;
  SequenceStore& store_;
  TransferStore& transfers_;
};

}  // namespace

std::unique_ptr<grpc::Service> NewSequenceService(Core& core, TransferStore& transfers) {
  return std::make_unique<SequenceHandlers>(core, transfers);
}

}  // namespace attnprep::service
