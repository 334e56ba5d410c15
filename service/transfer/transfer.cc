#include "service/transfer/transfer.h"

#include <algorithm>
#include <utility>

#include "absl/status/status_macros.h"
#include "absl/strings/str_cat.h"
#include "base/text.h"
#include "service/cache/differences.h"
#include "service/model/config.h"
#include "service/transfer/export_format.h"

namespace attnprep::service {
namespace {

constexpr uint64_t kVectorBytes = sizeof(kernels::PageVector);
constexpr uint64_t kPieceVectors = (1 << 20) / kVectorBytes;

// `exported` has only a config and views.
absl::Status CheckFits(v1::ExportHeader exported, const TransferLayout& layout) {
  // Comparing field by field takes as long as moving megabytes.
  if (exported.SerializeAsString() == layout.header.SerializeAsString()) return absl::OkStatus();
  v1::ExportHeader own = layout.header;
  for (v1::ExportHeader* header : {&exported, &own}) {
    *header->mutable_config() = StoredPart(header->config());
  }
  const std::string differences = Differences(exported, own);
  if (differences.empty()) return absl::OkStatus();
  return absl::FailedPreconditionError(absl::StrCat(
      "the export does not fit the cache or the pages. From the export to them:\n", differences));
}

absl::Status SendInPieces(std::string_view bytes,
                          absl::FunctionRef<absl::Status(std::string_view)> sink) {
  for (size_t at = 0; at < bytes.size(); at += kPieceVectors * kVectorBytes) {
    ABSL_RETURN_IF_ERROR(sink(bytes.substr(at, kPieceVectors * kVectorBytes)));
  }
  return absl::OkStatus();
}

}  // namespace

absl::StatusOr<std::unique_ptr<Exporter>> Exporter::Open(TransferStore& store,
                                                         const v1::ExportSource& source) {
  if ((source.sequence() == 0) == source.pages().empty()) {
    return absl::InvalidArgumentError("source must have either a sequence or pages");
  }
  ABSL_ASSIGN_OR_RETURN(const SequenceStore::Handle handle,
                        source.sequence() != 0 ? store.sequences().OpenManaged(source.cache())
                                               : store.sequences().Open(source.cache()));
  std::unique_ptr<Exporter> exporter(new Exporter(store, handle));
  ABSL_ASSIGN_OR_RETURN(v1::WeightsIdentity weights, handle.state->weights.Identity());
  TransferLayout& layout = exporter->layout_;
  if (source.sequence() == 0) {
    ABSL_ASSIGN_OR_RETURN(layout,
                          LayOutPages(*handle.cache, source.pages(), "source.pages", false));
  } else {
    v1::ExportedSequence sequence;
    ABSL_ASSIGN_OR_RETURN(exporter->held_, handle.managed()->WithTable([&](SequenceTable& table) {
      return (table.*(source.own_pages() ? &SequenceTable::HoldOwn : &SequenceTable::Hold))(
          source.sequence(), sequence);
    }));
    if (sequence.has_split() && !source.own_pages()) {
      return absl::FailedPreconditionError(absl::StrCat(
          "sequence ", Quoted(sequence.key()), " is offloaded; import its own pages first"));
    }
    ABSL_ASSIGN_OR_RETURN(layout, LayOutSequence(*handle.cache, exporter->held_));
    *layout.header.mutable_sequence() = std::move(sequence);
  }
  *layout.header.mutable_weights() = std::move(weights);
  ABSL_RETURN_IF_ERROR(exporter->CompleteHeader());
  return exporter;
}

absl::StatusOr<std::unique_ptr<Exporter>> Exporter::Open(TransferStore& store,
                                                         const SequenceStore::Handle& handle,
                                                         const SequenceTable::PageSet& pages) {
  std::unique_ptr<Exporter> exporter(new Exporter(store, handle));
  ABSL_ASSIGN_OR_RETURN(exporter->layout_, LayOutSequence(*handle.cache, pages));
  ABSL_RETURN_IF_ERROR(exporter->CompleteHeader());
  return exporter;
}

absl::Status Exporter::CompleteHeader() {
  ABSL_ASSIGN_OR_RETURN(const KvScales scales,
                        ReadKvScales(*handle_.cache, store_.sequences().stream()));
  PutKvScales(scales, layout_.header);
  layout_.header.mutable_checksums()->resize(static_cast<int>(layout_.layers.size()), 0);
  return absl::OkStatus();
}

Exporter::~Exporter() {
  if (held_.empty()) return;
  handle_.managed()->WithTable([&](SequenceTable& table) { table.Drop(held_); });
}

uint64_t Exporter::bytes() const {
  return WritePrologue(layout_.header).size() + layout_.vectors() * kVectorBytes;
}

absl::StatusOr<std::string> Exporter::Pack(std::byte* to) {
  std::vector<uint64_t> checksums(layout_.layers.size());
  ABSL_RETURN_IF_ERROR(store_.mover().Pack(layout_, 0, layout_.vectors(), to, checksums));
  layout_.header.mutable_checksums()->Assign(checksums.begin(), checksums.end());
  return WritePrologue(layout_.header);
}

absl::Status Exporter::WriteTo(std::span<std::byte> target) {
  const uint64_t total = bytes();
  if (target.size() < total) {
    return absl::OutOfRangeError(
        absl::StrCat("target has ", target.size(), " bytes, but the export has ", total));
  }
  ABSL_ASSIGN_OR_RETURN(const std::string prologue,
                        Pack(target.data() + total - layout_.vectors() * kVectorBytes));
  ABSL_RETURN_IF_ERROR(store_.mover().CopyBytes(target.data(), prologue.data(), prologue.size()));
  store_.exported_bytes.Increment(static_cast<double>(total));
  return absl::OkStatus();
}

absl::Status Exporter::Stream(absl::FunctionRef<absl::Status(std::string_view)> sink) {
  if (layout_.vectors() <= kPieceVectors) {
    std::string pages(layout_.vectors() * kVectorBytes, '\0');
    ABSL_ASSIGN_OR_RETURN(const std::string prologue,
                          Pack(reinterpret_cast<std::byte*>(pages.data())));
    ABSL_RETURN_IF_ERROR(SendInPieces(prologue, sink));
    ABSL_RETURN_IF_ERROR(SendInPieces(pages, sink));
    store_.exported_bytes.Increment(static_cast<double>(prologue.size() + pages.size()));
    return absl::OkStatus();
  }
  // The checksums come first, so pages that fill more than a piece are read twice.
  ABSL_ASSIGN_OR_RETURN(std::string piece, Pack(nullptr));
  ABSL_RETURN_IF_ERROR(SendInPieces(piece, sink));
  std::vector<uint64_t> unused(layout_.layers.size());
  for (uint64_t at = 0; at < layout_.vectors(); at += kPieceVectors) {
    const uint64_t end = std::min(layout_.vectors(), at + kPieceVectors);
    piece.resize((end - at) * kVectorBytes);
    ABSL_RETURN_IF_ERROR(
        store_.mover().Pack(layout_, at, end, reinterpret_cast<std::byte*>(piece.data()), unused));
    ABSL_RETURN_IF_ERROR(sink(piece));
  }
  store_.exported_bytes.Increment(static_cast<double>(bytes()));
  return absl::OkStatus();
}

absl::StatusOr<std::unique_ptr<Importer>> Importer::Open(TransferStore& store,
                                                         const v1::ImportTarget& target) {
  ABSL_ASSIGN_OR_RETURN(const SequenceStore::Handle handle, store.sequences().Open(target.cache()));
  std::unique_ptr<Importer> importer(new Importer(store, handle, target));
  if (target.transfer().empty()) return importer;
  ABSL_RETURN_IF_ERROR(Prefixed("target.", TransferProgress::CheckName(target.transfer())));
  std::string pages;
  for (const v1::Pages& list : target.pages()) pages += list.SerializeAsString();
  ABSL_ASSIGN_OR_RETURN(importer->sender_,
                        store.ProgressOf(handle.cache).Join(target.transfer(), pages));
  return importer;
}

absl::StatusOr<std::unique_ptr<Importer>> Importer::Open(TransferStore& store,
                                                         const SequenceStore::Handle& handle,
                                                         const SequenceTable::PageSet& pages) {
  std::unique_ptr<Importer> importer(new Importer(store, handle, {}));
  ABSL_ASSIGN_OR_RETURN(importer->layout_, LayOutSequence(*handle.cache, pages));
  importer->laid_out_ = true;
  return importer;
}

Importer::~Importer() {
  if (!held_.empty()) {
    handle_.managed()->WithTable([&](SequenceTable& table) {
      if (!finished_ && !returning_) table.Release(result_.sequence());
      table.Drop(held_);
    });
  } else if (!finished_ && prologue_bytes_ != 0 && !target_.pages().empty()) {
    store_.mover().Unpack(layout_, 0, layout_.vectors(), nullptr, checksums_).IgnoreError();
  }
  // Last, so that a new attempt which this sets off finds the key free and keeps its pages.
  if (sender_ == 0) return;
  TransferProgress& progress = store_.ProgressOf(handle_.cache);
  const absl::Status why = status_.ok() ? absl::CancelledError("it was cancelled") : status_;
  if (absl::IsAlreadyExists(why)) {
    progress.Leave(target_.transfer(), sender_, why);
  } else {
    progress.Fail(target_.transfer(), sender_, why);
  }
}

void Importer::Signal(uint32_t layer) {
  if (sender_ != 0) store_.ProgressOf(handle_.cache).Signal(target_.transfer(), sender_, layer);
  if (layer == TransferProgress::kAllLayers) sender_ = 0;
}

absl::Status Importer::Admit(const v1::WeightsIdentity& weights) {
  ABSL_ASSIGN_OR_RETURN(admission_, handle_.state->weights.Admit(target_.accept_other_weights()
                                                                     ? v1::WeightsIdentity()
                                                                     : weights));
  return absl::OkStatus();
}

absl::Status Importer::CheckScales(const KvScales& scales) {
  if (scales.empty()) return absl::OkStatus();
  const auto unused = [](const SequenceTable& table) {
    return !table.HasRows() && !table.HasUncommittedSteps();
  };
  if (handle_.managed() != nullptr && handle_.managed()->WithTable(unused)) return absl::OkStatus();
  ABSL_ASSIGN_OR_RETURN(const KvScales own,
                        ReadKvScales(*handle_.cache, store_.sequences().stream()));
  return CheckKvScales(scales, own);
}

absl::Status Importer::BeginSequence(v1::ExportHeader& header, const v1::WeightsIdentity& weights,
                                     uint64_t checksum) {
  if (handle_.managed() == nullptr || !target_.pages().empty()) {
    return absl::FailedPreconditionError(
        "the export holds a sequence, so the target must be a managed cache, without pages");
  }
  v1::ExportedSequence sequence = std::move(*header.mutable_sequence());
  header.clear_sequence();
  if (!target_.key().empty()) sequence.set_key(target_.key());
  if (target_.accept_other_weights()) sequence.clear_salt();  // No other must find such rows.
  origin_ = checksum;
  result_.set_length(sequence.length());

  ManagedCache& managed = *handle_.managed();
  absl::StatusOr<SequenceTable::PageSet> needed = managed.WithTable(
      [&](const SequenceTable& table) { return table.PagesNeeded(sequence, /*own=*/true); });
  ABSL_RETURN_IF_ERROR(Prefixed("the export's ", needed.status()));
  ABSL_ASSIGN_OR_RETURN(layout_, LayOutSequence(*handle_.cache, *needed));
  ABSL_RETURN_IF_ERROR(CheckFits(header, layout_));
  if (sequence.length() > 0) {
    ABSL_RETURN_IF_ERROR(Admit(weights));
  }
  ABSL_ASSIGN_OR_RETURN(
      const uint64_t id, managed.WithTable([&](SequenceTable& table) -> absl::StatusOr<uint64_t> {
        const std::optional<uint64_t> earlier = table.FindImported(sequence.key(), origin_);
        repeated_ = earlier.has_value();
        if (repeated_) return *earlier;
        if (!sequence.has_split()) {
          return table.Adopt(sequence, /*appendable=*/!target_.transfer().empty(), *needed);
        }
        ABSL_ASSIGN_OR_RETURN(const uint64_t offloaded, table.FindOffloaded(sequence));
        ABSL_RETURN_IF_ERROR(table.Take(*needed));
        returning_ = sequence;
        return offloaded;
      }));
  result_.set_sequence(id);
  if (sender_ != 0) store_.ProgressOf(handle_.cache).Identify(target_.transfer(), sender_, id);
  if (repeated_) {
    Signal(TransferProgress::kAllLayers);
    return absl::OkStatus();
  }
  held_ = *std::move(needed);
  if (!returning_) store_.sequences().KeyChanged(target_.cache(), sequence.key());
  ABSL_ASSIGN_OR_RETURN(layout_, LayOutSequence(*handle_.cache, held_));
  return absl::OkStatus();
}

absl::Status Importer::Begin(std::string_view prologue) {
  ABSL_ASSIGN_OR_RETURN(Prologue read, ReadPrologue(prologue));
  v1::ExportHeader& header = read.header;
  expected_.assign(header.checksums().begin(), header.checksums().end());
  header.clear_checksums();
  const v1::WeightsIdentity weights = std::move(*header.mutable_weights());
  header.clear_weights();
  const KvScales scales = TakeKvScales(header);
  ABSL_RETURN_IF_ERROR(CheckScales(scales));
  if (laid_out_) {
    header.clear_sequence();
    ABSL_RETURN_IF_ERROR(CheckFits(header, layout_));
  } else if (header.has_sequence()) {
    ABSL_RETURN_IF_ERROR(BeginSequence(header, weights, read.checksum));
  } else {
    ABSL_ASSIGN_OR_RETURN(layout_,
                          LayOutPages(*handle_.cache, target_.pages(), "target.pages", true));
    ABSL_RETURN_IF_ERROR(CheckFits(header, layout_));
    ABSL_RETURN_IF_ERROR(Admit(weights));
  }
  if (expected_.size() != layout_.layers.size()) {
    return absl::DataLossError(absl::StrCat("the export is damaged: it has ", expected_.size(),
                                            " checksums for ", layout_.layers.size(), " layers"));
  }
  ABSL_RETURN_IF_ERROR(WriteKvScales(*handle_.cache, store_.sequences().stream(), scales));
  checksums_.resize(expected_.size());
  prologue_bytes_ = prologue.size();
  return absl::OkStatus();
}

absl::Status Importer::Advance(uint64_t end, const std::byte* from) {
  if (!repeated_) {
    ABSL_RETURN_IF_ERROR(store_.mover().Unpack(layout_, position_, end, from, checksums_));
  }
  position_ = end;
  for (; verified_ < layout_.layers.size() && layout_.layers[verified_].end <= end; ++verified_) {
    const uint32_t layer = layout_.layers[verified_].index;
    if (!repeated_ && checksums_[verified_] != expected_[verified_]) {
      return absl::DataLossError(
          absl::StrCat("the export is damaged: layer ", layer, " does not match its checksum"));
    }
    Signal(layer);
  }
  return absl::OkStatus();
}

absl::Status Importer::Truncated(uint64_t bytes) const {
  return absl::DataLossError(absl::StrCat(
      "the export is truncated: it ends after ", bytes, " bytes, ",
      prologue_bytes_ == 0
          ? "within its header"
          : absl::StrCat("but has ", prologue_bytes_ + layout_.vectors() * kVectorBytes)));
}

absl::Status Importer::Consume() {
  if (prologue_bytes_ == 0) {
    if (pending_.size() < kPreambleBytes) return absl::OkStatus();
    ABSL_ASSIGN_OR_RETURN(const size_t bytes, PrologueBytes(pending_));
    if (pending_.size() < bytes) return absl::OkStatus();
    ABSL_RETURN_IF_ERROR(Begin(std::string_view(pending_).substr(0, bytes)));
    pending_.erase(0, bytes);
  }
  if (pending_.size() > (layout_.vectors() - position_) * kVectorBytes) {
    return absl::DataLossError("the export is damaged: more data follows its last page");
  }
  const uint64_t vectors = pending_.size() / kVectorBytes;
  ABSL_RETURN_IF_ERROR(
      Advance(position_ + vectors, reinterpret_cast<const std::byte*>(pending_.data())));
  pending_.erase(0, vectors * kVectorBytes);
  return absl::OkStatus();
}

absl::Status Importer::Write(std::string_view data) {
  if (!status_.ok()) return status_;
  pending_.append(data);
  return status_ = Consume();
}

absl::Status Importer::Read(std::span<const std::byte> source) {
  std::string prologue;
  const auto fetch = [&](size_t bytes) {
    if (source.size() < bytes) return Truncated(source.size());
    const size_t have = prologue.size();  // Not read again: the client could change it meanwhile.
    prologue.resize(bytes);
    return store_.mover().CopyBytes(prologue.data() + have, source.data() + have, bytes - have);
  };
  ABSL_RETURN_IF_ERROR(fetch(kPreambleBytes));
  ABSL_ASSIGN_OR_RETURN(const size_t bytes, PrologueBytes(prologue));
  ABSL_RETURN_IF_ERROR(fetch(bytes));
  ABSL_RETURN_IF_ERROR(Begin(prologue));
  if (source.size() - bytes < layout_.vectors() * kVectorBytes) return Truncated(source.size());

  const std::byte* payload = source.data() + bytes;
  if (target_.transfer().empty()) return Advance(layout_.vectors(), payload);
  for (const TransferLayout::Layer& layer : layout_.layers) {
    ABSL_RETURN_IF_ERROR(Advance(layer.end, payload + position_ * kVectorBytes));
  }
  return absl::OkStatus();
}

absl::Status Importer::ReadFrom(std::span<const std::byte> source) {
  if (status_.ok()) status_ = Read(source);
  return status_;
}

absl::StatusOr<v1::ImportResponse> Importer::Finish() {
  const uint64_t bytes = prologue_bytes_ + position_ * kVectorBytes + pending_.size();
  if (prologue_bytes_ == 0 || position_ < layout_.vectors()) status_.Update(Truncated(bytes));
  ABSL_RETURN_IF_ERROR(status_);
  if (!held_.empty()) {
    status_ = handle_.managed()->WithTable([&](SequenceTable& table) -> absl::Status {
      if (returning_) {
        ABSL_RETURN_IF_ERROR(table.Return(*returning_, held_));
      }
      table.Arrived(result_.sequence(), origin_);
      return absl::OkStatus();
    });
    ABSL_RETURN_IF_ERROR(status_);
  }
  Signal(TransferProgress::kAllLayers);
  finished_ = true;
  store_.imported_bytes.Increment(static_cast<double>(bytes));
  return result_;
}

}  // namespace attnprep::service
