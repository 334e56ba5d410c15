// One cache as it was saved, on the disk. Reading and deleting it needs no service.
#ifndef ATTNPREP_SERVICE_TRANSFER_SNAPSHOT_H_
#define ATTNPREP_SERVICE_TRANSFER_SNAPSHOT_H_

#include <cstdint>
#include <filesystem>
#include <span>
#include <string>
#include <vector>

#include "absl/functional/function_ref.h"
#include "absl/status/status.h"
#include "attnprep/v1/service.pb.h"
#include "attnprep/v1/snapshot.pb.h"
#include "service/transfer/snapshot_files.h"

namespace attnprep::service {

// Every sequence in it is a true prefix of what its key stands for, or is marked as superseded. So
// it can be loaded at any start, whatever ended the last service. Not thread-safe.
class Snapshot {
 public:
  enum class State : uint8_t {
    kStored,
    kLoaded,      // The running service has it too.
    kSuperseded,  // It was not loaded, and its key has since been used for other tokens.
    kReleased,    // Its files are gone.
  };
  struct Sequence {
    State state = State::kStored;
    absl::Status problem;  // A file of it is missing, or its record cannot be read.
    v1::SnapshotSequence record;
    std::vector<uint32_t> segments;
  };

  // The snapshots in `folder`, newest first.
  static std::vector<Snapshot> List(const std::filesystem::path& folder);

  const std::filesystem::path& path() const { return path_; }
  uint64_t number() const { return number_; }
  uint32_t version() const { return version_; }
  // Why none of it can be loaded. The rest is then empty as far as it could not be read.
  const absl::Status& problem() const { return problem_; }
  const v1::CreateCacheRequest& request() const { return request_; }
  const v1::SnapshotIndex& index() const { return index_; }
  const std::vector<Sequence>& sequences() const { return sequences_; }
  // The numbers of the sequences in that state.
  std::vector<uint32_t> In(State state) const;
  // All of its sequences are released.
  bool empty() const { return problem_.ok() && In(State::kReleased).size() == sequences_.size(); }
  uint64_t Bytes() const;
  snapshot_files::Extent SegmentAt(uint32_t segment) const;

  void SetLoaded(uint32_t sequence) { sequences_[sequence].state = State::kLoaded; }
  // No later start will load these sequences. Those that are loaded are deleted, with the pages
  // that no other needs; the others stay until the operator deletes them.
  absl::Status Withdraw(std::span<const uint32_t> sequences);
  // Withdraws all that are loaded, and deletes it if no other is left.
  absl::Status Retire();
  // Ends a Withdraw that was cut short, and withdraws the sequences that one of `others` has saved
  // again, if its service died before it could.
  absl::Status Sweep(std::span<const Snapshot> others);
  // Leaves the files that no service wrote.
  absl::Status Delete() const;

 private:
  Snapshot(std::filesystem::path path, uint64_t number);
  absl::Status Read();
  absl::Status ReadSequence(uint32_t number, Sequence& sequence) const;
  snapshot_files::Extent ItemAt(std::string_view extension, const snapshot_files::Ends& ends,
                                uint32_t item) const;
  // Removes the files of those records or segments, or erases them from a file that has others.
  absl::Status RemoveItems(std::string_view extension, const snapshot_files::Ends& ends,
                           std::span<const uint32_t> items,
                           absl::FunctionRef<bool(uint32_t)> unneeded) const;
  absl::Status RemoveFilesOf(std::span<const uint32_t> sequences) const;

  std::filesystem::path path_;
  uint64_t number_;
  uint32_t version_ = 1;
  absl::Status problem_;
  v1::CreateCacheRequest request_;
  v1::SnapshotIndex index_;
  std::vector<Sequence> sequences_;
};

}  // namespace attnprep::service

#endif  // ATTNPREP_SERVICE_TRANSFER_SNAPSHOT_H_
