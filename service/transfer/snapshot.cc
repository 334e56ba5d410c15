#include "service/transfer/snapshot.h"

#include <unistd.h>

#include <algorithm>
#include <fstream>
#include <functional>
#include <ranges>
#include <set>
#include <utility>

#include "absl/status/status_macros.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "base/files.h"
#include "base/text.h"
#include "service/transfer/export_format.h"
#include "service/transfer/snapshot_files.h"

namespace attnprep::service {
namespace {

namespace files = snapshot_files;
namespace fs = std::filesystem;

constexpr uint32_t kMostSequences = 1 << 16;

absl::StatusOr<v1::ExportedSequence> ReadExportedSequence(const fs::path& path) {
  std::ifstream file(path, std::ios::binary);
  std::string prologue;
  const auto read = [&](size_t bytes) {
    prologue.resize(bytes);
    if (file.seekg(0).read(prologue.data(), std::ssize(prologue))) return absl::OkStatus();
    return absl::DataLossError("it is missing or truncated");
  };
  ABSL_RETURN_IF_ERROR(read(kPreambleBytes));
  ABSL_ASSIGN_OR_RETURN(const size_t bytes, PrologueBytes(prologue));
  ABSL_RETURN_IF_ERROR(read(bytes));
  ABSL_ASSIGN_OR_RETURN(const Prologue parsed, ReadPrologue(prologue));
  return parsed.header.sequence();
}

}  // namespace

std::vector<Snapshot> Snapshot::List(const fs::path& folder) {
  std::vector<Snapshot> snapshots;
  for (const fs::path& path : files::Entries(folder)) {
    uint32_t number = 0;
    if (!absl::SimpleAtoi(path.filename().native(), &number)) continue;
    // A folder that cannot be read is reported. One with only others' files is no snapshot.
    const bool unreadable = access(path.c_str(), R_OK) != 0;
    if (unreadable || !files::OwnFiles(path).empty()) snapshots.push_back(Snapshot(path, number));
  }
  std::ranges::sort(snapshots, std::greater(), &Snapshot::number);
  return snapshots;
}

Snapshot::Snapshot(fs::path path, uint64_t number) : path_(std::move(path)), number_(number) {
  problem_ = Read();
}

absl::Status Snapshot::Read() {
  if (const fs::path file = path_ / files::kVersionFile; files::Exists(file)) {
    ABSL_ASSIGN_OR_RETURN(const std::string text, ReadFile(file, 64));
    if (!absl::SimpleAtoi(text, &version_) || version_ == 0) {
      return absl::DataLossError(Quoted(file.native()) + " is damaged");
    }
  }
  if (version_ > files::kCurrentVersion) {
    return absl::FailedPreconditionError(absl::StrCat(
        "it has version ", version_, ", but this release reads up to ", files::kCurrentVersion));
  }
  ABSL_RETURN_IF_ERROR(files::ReadMessage({path_ / files::kCacheFile}, request_));
  if (version_ == 1) {
    // Its release took every model for causal. It has no index, but numbers leave no gaps.
    request_.mutable_model()->set_causal_only(true);
    for (const fs::path& file : files::OwnFiles(path_)) {
      const uint32_t number = files::NumberOf(file).value_or(kMostSequences);
      if (number < kMostSequences) index_.set_sequences(std::max(index_.sequences(), number + 1));
    }
  } else {
    ABSL_RETURN_IF_ERROR(files::ReadMessage({path_ / files::kIndexFile}, index_));
    if (index_.per_file() == 0 || index_.sequences() > kMostSequences ||
        std::cmp_not_equal(index_.record_ends_size(), index_.sequences()) ||
        index_.segment_ends_size() != index_.segments_size()) {
      return absl::DataLossError("its index is inconsistent");
    }
  }

  sequences_.resize(std::min(index_.sequences(), kMostSequences));
  for (int s = 0; s < index_.segments_size(); ++s) {
    for (const uint32_t user : index_.segments(s).sequences()) {
      if (user >= sequences_.size()) return absl::DataLossError("its index is inconsistent");
      sequences_[user].segments.push_back(s);
    }
  }
  for (uint32_t n = 0; n < sequences_.size(); ++n) {
    Sequence& sequence = sequences_[n];
    if (files::Exists(files::Numbered(path_, n, files::kReleased))) {
      sequence.state = State::kReleased;
      continue;
    }
    if (files::Exists(files::Numbered(path_, n, files::kSuperseded))) {
      sequence.state = State::kSuperseded;
    }
    sequence.problem = ReadSequence(n, sequence);
  }
  return absl::OkStatus();
}

absl::Status Snapshot::ReadSequence(uint32_t number, Sequence& sequence) const {
  if (version_ == 1) {
    const fs::path file = files::Numbered(path_, number, files::kExport);
    absl::StatusOr<v1::ExportedSequence> read = ReadExportedSequence(file);
    ABSL_RETURN_IF_ERROR(Prefixed(Quoted(file.native()) + ": ", read.status()));
    *sequence.record.mutable_sequence() = *std::move(read);
    return absl::OkStatus();
  }
  ABSL_RETURN_IF_ERROR(
      files::ReadMessage(ItemAt(files::kRecord, index_.record_ends(), number), sequence.record));
  for (const uint32_t segment : sequence.segments) {
    const fs::path file = SegmentAt(segment).path;
    if (!files::Exists(file)) return absl::DataLossError(Quoted(file.native()) + " is missing");
  }
  return absl::OkStatus();
}

std::vector<uint32_t> Snapshot::In(State state) const {
  std::vector<uint32_t> numbers;
  for (uint32_t n = 0; n < sequences_.size(); ++n) {
    if (sequences_[n].state == state) numbers.push_back(n);
  }
  return numbers;
}

uint64_t Snapshot::Bytes() const {
  uint64_t bytes = 0;
  for (const fs::path& file : files::OwnFiles(path_)) {
    std::error_code gone;
    const uint64_t size = fs::file_size(file, gone);
    if (!gone) bytes += size;
  }
  return bytes;
}

files::Extent Snapshot::ItemAt(std::string_view extension, const files::Ends& ends,
                               uint32_t item) const {
  const uint64_t offset = item % index_.per_file() == 0 ? 0 : ends[static_cast<int>(item) - 1];
  return {files::Numbered(path_, item / index_.per_file(), extension), offset,
          ends[static_cast<int>(item)] - offset};
}

files::Extent Snapshot::SegmentAt(uint32_t segment) const {
  return ItemAt(files::kExport, index_.segment_ends(), segment);
}

absl::Status Snapshot::RemoveItems(std::string_view extension, const files::Ends& ends,
                                   std::span<const uint32_t> items,
                                   absl::FunctionRef<bool(uint32_t)> unneeded) const {
  absl::Status status;
  for (const uint32_t item : items) {
    if (!unneeded(item)) continue;
    const uint32_t first = item - item % index_.per_file();
    const uint32_t end = std::min<uint64_t>(uint64_t{first} + index_.per_file(), ends.size());
    const files::Extent part = ItemAt(extension, ends, item);
    status.Update(std::ranges::all_of(std::views::iota(first, end), unneeded)
                      ? files::Remove(part.path)
                      : files::Erase(part));
  }
  return status;
}

absl::Status Snapshot::RemoveFilesOf(std::span<const uint32_t> sequences) const {
  absl::Status status;
  std::set<uint32_t> segments;
  for (const uint32_t n : sequences) {
    if (version_ == 1) status.Update(files::Remove(files::Numbered(path_, n, files::kExport)));
    segments.insert(sequences_[n].segments.begin(), sequences_[n].segments.end());
  }
  if (version_ == 1) return status;
  const auto released = [&](uint32_t n) { return sequences_[n].state == State::kReleased; };
  const auto unused = [&](uint32_t segment) {
    return std::ranges::all_of(index_.segments(static_cast<int>(segment)).sequences(), released);
  };
  status.Update(RemoveItems(files::kRecord, index_.record_ends(), sequences, released));
  status.Update(RemoveItems(files::kExport, index_.segment_ends(),
                            std::vector(segments.begin(), segments.end()), unused));
  return status;
}

absl::Status Snapshot::Withdraw(std::span<const uint32_t> sequences) {
  // The operator may have deleted it meanwhile.
  const bool on_disk = files::Exists(path_ / files::kCacheFile);
  absl::Status status;
  std::vector<uint32_t> released;
  for (const uint32_t n : sequences) {
    State& state = sequences_[n].state;
    if (state != State::kLoaded && state != State::kStored) continue;
    const bool loaded = state == State::kLoaded;
    state = loaded ? State::kReleased : State::kSuperseded;
    if (!on_disk) continue;
    if (loaded) released.push_back(n);
    status.Update(
        files::Mark(files::Numbered(path_, n, loaded ? files::kReleased : files::kSuperseded)));
  }
  if (!on_disk) return status;
  // Also where a full disk took no mark: the sequence is then reported as missing.
  status.Update(RemoveFilesOf(released));
  status.Update(files::SyncFolder(path_));
  return status;
}

absl::Status Snapshot::Retire() {
  if (!In(State::kStored).empty() || !In(State::kSuperseded).empty()) {
    return Withdraw(In(State::kLoaded));
  }
  // A mark for each would take longer than saving them did.
  for (Sequence& sequence : sequences_) sequence.state = State::kReleased;
  ABSL_RETURN_IF_ERROR(Delete());
  return files::SyncFolder(path_.parent_path());
}

absl::Status Snapshot::Sweep(std::span<const Snapshot> others) {
  for (const Snapshot& other : others) {
    // Any other pair has been served since, or is a backup that the operator has put back.
    if (!files::Exists(path_ / files::kInUseFile) ||
        files::Exists(other.path_ / files::kInUseFile)) {
      continue;
    }
    for (const v1::ReplacedSequences& replaced : other.index_.replaced()) {
      if (replaced.snapshot() != number_ || replaced.id() != index_.id()) continue;
      for (const uint32_t n : replaced.sequences()) {
        if (n < sequences_.size() && sequences_[n].state == State::kStored) SetLoaded(n);
      }
    }
  }
  absl::Status status = RemoveFilesOf(In(State::kReleased));
  if (const std::vector<uint32_t> replaced = In(State::kLoaded); !replaced.empty()) {
    status.Update(Withdraw(replaced));
  }
  return status;
}

absl::Status Snapshot::Delete() const { return files::RemoveOwnFiles(path_); }

}  // namespace attnprep::service
