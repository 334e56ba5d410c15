// A scheduler's side of one cache. docs/sequences.md shows its loop.
#ifndef ATTNPREP_CLIENT_CPP_SEQUENCES_H_
#define ATTNPREP_CLIENT_CPP_SEQUENCES_H_

#include <cstdint>
#include <iosfwd>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "absl/status/statusor.h"
#include "absl/time/time.h"
#include "absl/types/span.h"
#include "attnprep/v1/sequences.grpc.pb.h"

namespace attnprep {

class Client;

// Each method is the RPC of its name, and fills in the cache. It needs no device and no Client,
// except to name memory. Thread-safe, but for Append, Cancel and Recover, which keep the steps'
// count.
class Sequences {
 public:
  // A sequence's part of a step.
  struct Tokens {
    uint64_t sequence;
    uint32_t count;
    uint32_t checkpoint = 0;
  };

  // `channel` is a Client's, or any other to the service. `rpc_timeout` does not apply to streams.
  Sequences(const std::shared_ptr<grpc::Channel>& channel, std::string cache,
            absl::Duration rpc_timeout = absl::InfiniteDuration());

  absl::StatusOr<v1::Sequence> Create(std::string_view key, absl::Span<const uint32_t> prompt = {},
                                      std::string_view salt = "") const;
  absl::StatusOr<v1::Sequence> Create(v1::CreateSequenceRequest request) const;
  absl::StatusOr<v1::Sequence> Get(std::string_view key) const;
  absl::StatusOr<std::vector<v1::Sequence>> List() const;
  absl::Status Release(absl::Span<const uint64_t> sequences) const;
  absl::StatusOr<v1::Sequence> Fork(uint64_t sequence, std::string_view key,
                                    std::optional<uint32_t> length = {}) const;
  absl::StatusOr<v1::Sequence> Truncate(uint64_t sequence, uint32_t length) const;
  absl::StatusOr<v1::Sequence> Pin(uint64_t sequence, uint32_t length, bool unpin = false) const;
  absl::Status RecordTokens(uint64_t sequence, uint32_t start,
                            absl::Span<const uint32_t> token_ids) const;
  // What GetSequence gives of those.
  absl::StatusOr<std::vector<uint32_t>> TokenIds(std::string_view key) const;
  absl::Status DeclareWeights(std::string_view id, bool keep_sequences = false) const;

  // If the reply is lost, repeat the call before any other Append.
  absl::StatusOr<v1::Step> Append(absl::Span<const Tokens> batch, uint32_t pad_tokens = 0,
                                  uint32_t pad_sequences = 0,
                                  std::optional<uint32_t> decode_sequences = {});
  absl::Status Cancel(const v1::Step& step);
  absl::StatusOr<v1::CommitResponse> Commit(uint64_t step, absl::Span<const uint32_t> accepted = {},
                                            uint32_t timeout_ms = 0,
                                            absl::Span<const uint32_t> token_ids = {}) const;
  absl::StatusOr<v1::RecoverResponse> Recover();

  // To and from a file, or any other binary stream.
  absl::Status Export(v1::ExportSource source, std::ostream& out) const;
  absl::StatusOr<v1::ImportResponse> Import(v1::ImportTarget target, std::istream& in) const;
  // To and from a region of `client`, such as one from RegisterHost. These two return the size.
  absl::StatusOr<uint64_t> ExportBytes(v1::ExportSource source) const;
  absl::StatusOr<uint64_t> ExportTo(v1::ExportSource source, const Client& client,
                                    const v1::Tensor& target) const;
  absl::StatusOr<v1::ImportFromResponse> ImportFrom(v1::ImportTarget target, const Client& client,
                                                    const v1::Tensor& source) const;

  absl::Status Offload(uint64_t sequence) const;

  absl::Status CopyPages(v1::CopyPagesRequest request) const;
  absl::StatusOr<v1::DescribeBuffersResponse> DescribeBuffers() const;
  absl::Status SignalLayer(std::string_view transfer, uint32_t layer, bool failed = false) const;
  absl::Status WaitLayer(std::string_view transfer, uint32_t layer, uint32_t timeout_ms = 0) const;

  // Of the whole service, and of this cache.
  absl::StatusOr<v1::GetStatusResponse> GetStatus() const;
  absl::StatusOr<v1::CacheStatus> Status() const;

  // For an export of a sequence.
  static v1::ExportSource Source(uint64_t sequence, bool own_pages = false);
  // The pages that a refused call lacked, by pool.
  static v1::MissingPages Missing(const absl::Status& status);

 private:
  using Stub = v1::SequenceService::Stub;

  template <typename Request, typename Response>
  absl::StatusOr<Response> Call(grpc::Status (Stub::*method)(grpc::ClientContext*, const Request&,
                                                             Response*),
                                Request request) const;

  std::unique_ptr<Stub> stub_;
  std::string cache_;
  absl::Duration rpc_timeout_;
  uint64_t next_step_ = 0;  // 0 until the service has been asked.
};

}  // namespace attnprep

#endif  // ATTNPREP_CLIENT_CPP_SEQUENCES_H_
