// Exports and imports, without gRPC. The store must outlive both.
#ifndef ATTNPREP_SERVICE_TRANSFER_TRANSFER_H_
#define ATTNPREP_SERVICE_TRANSFER_TRANSFER_H_

#include <cstddef>
#include <cstdint>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "absl/functional/function_ref.h"
#include "absl/status/statusor.h"
#include "attnprep/v1/transfer.pb.h"
#include "service/transfer/kv_scales.h"
#include "service/transfer/transfer_layout.h"
#include "service/transfer/transfer_store.h"

namespace attnprep::service {

// Holds a sequence as it was committed at Open, so the sequence may go on or be released meanwhile.
// Not thread-safe.
class Exporter {
 public:
  static absl::StatusOr<std::unique_ptr<Exporter>> Open(TransferStore& store,
                                                        const v1::ExportSource& source);
  // Of a managed cache's `pages`, which the caller keeps from changing.
  static absl::StatusOr<std::unique_ptr<Exporter>> Open(TransferStore& store,
                                                        const SequenceStore::Handle& handle,
                                                        const SequenceTable::PageSet& pages);
  ~Exporter();

  uint64_t bytes() const;
  // `target` is host or device memory.
  absl::Status WriteTo(std::span<std::byte> target);
  // Gives `sink` the export in pieces of at most 1 MiB. Its error ends the export.
  absl::Status Stream(absl::FunctionRef<absl::Status(std::string_view)> sink);

 private:
  Exporter(TransferStore& store, SequenceStore::Handle handle)
      : store_(store), handle_(std::move(handle)) {}
  // Adds the scales, and room for the checksums.
  absl::Status CompleteHeader();
  // Packs the whole payload into `to`, if that is not null, and returns the prologue.
  absl::StatusOr<std::string> Pack(std::byte* to);

  TransferStore& store_;
  const SequenceStore::Handle handle_;
  SequenceTable::PageSet held_;
  TransferLayout layout_;
};

// Give it the export by Write or by ReadFrom, and then call Finish. If it is destroyed before that
// has succeeded, it leaves nothing behind. After an error it only returns that. Not thread-safe.
class Importer {
 public:
  static absl::StatusOr<std::unique_ptr<Importer>> Open(TransferStore& store,
                                                        const v1::ImportTarget& target);
  // Into a managed cache's `pages`, which the caller holds. It makes no sequence.
  static absl::StatusOr<std::unique_ptr<Importer>> Open(TransferStore& store,
                                                        const SequenceStore::Handle& handle,
                                                        const SequenceTable::PageSet& pages);
  ~Importer();

  // The export's next bytes.
  absl::Status Write(std::string_view data);
  // `source` is host or device memory that starts with the whole export.
  absl::Status ReadFrom(std::span<const std::byte> source);
  absl::StatusOr<v1::ImportResponse> Finish();

 private:
  Importer(TransferStore& store, SequenceStore::Handle handle, v1::ImportTarget target)
      : store_(store), handle_(std::move(handle)), target_(std::move(target)) {}
  absl::Status Consume();
  absl::Status Read(std::span<const std::byte> source);
  absl::Status Begin(std::string_view prologue);
  absl::Status BeginSequence(v1::ExportHeader& header, const v1::WeightsIdentity& weights,
                             uint64_t checksum);
  absl::Status Admit(const v1::WeightsIdentity& weights);
  // Refuses rows of other scales than those that the cache holds.
  absl::Status CheckScales(const KvScales& scales);
  void Signal(uint32_t layer);
  // Takes the payload up to vector `end`, and verifies the layers that this completes.
  absl::Status Advance(uint64_t end, const std::byte* from);
  absl::Status Truncated(uint64_t bytes) const;

  TransferStore& store_;
  const SequenceStore::Handle handle_;
  const v1::ImportTarget target_;
  bool laid_out_ = false;  // The caller gave the pages, so layout_ is there from the start.
  uint64_t sender_ = 0;    // In the cache's progress, until it has signalled all layers.
  WeightsRecord::Admission admission_;
  absl::Status status_;
  std::string pending_;  // Bytes from Write that cannot be used yet.

  uint64_t prologue_bytes_ = 0;  // 0 until Begin has succeeded.
  TransferLayout layout_;
  std::vector<uint64_t> expected_;
  std::vector<uint64_t> checksums_;
  uint64_t position_ = 0;  // In the payload, in vectors.
  size_t verified_ = 0;    // Layers.

  SequenceTable::PageSet held_;
  std::optional<v1::ExportedSequence> returning_;  // An offloaded one, which gets held_.
  uint64_t origin_ = 0;
  bool repeated_ = false;  // The sequence is there from an earlier call, so the pages are skipped.
  bool finished_ = false;
  v1::ImportResponse result_;
};

}  // namespace attnprep::service

#endif  // ATTNPREP_SERVICE_TRANSFER_TRANSFER_H_
