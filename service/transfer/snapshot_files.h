// The files in a snapshot's folder. docs/deployment.md says what each holds.
#ifndef ATTNPREP_SERVICE_TRANSFER_SNAPSHOT_FILES_H_
#define ATTNPREP_SERVICE_TRANSFER_SNAPSHOT_FILES_H_

#include <cstdint>
#include <filesystem>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "absl/functional/function_ref.h"
#include "absl/status/status.h"
#include "base/files.h"
#include "google/protobuf/message.h"
#include "google/protobuf/repeated_field.h"

namespace attnprep::service::snapshot_files {

namespace fs = std::filesystem;
using Sink = absl::FunctionRef<absl::Status(std::string_view)>;

// Raise it with any change that an earlier release would misread.
inline constexpr uint32_t kCurrentVersion = 2;

inline constexpr std::string_view kVersionFile = "version";  // Absent in version 1.
inline constexpr std::string_view kCacheFile = "cache.pb";
inline constexpr std::string_view kWeightsFile = "weights.pb";
inline constexpr std::string_view kIndexFile = "index.pb";
// Extensions of numbered files. In version 1 an export is a whole sequence, and later segments.
inline constexpr std::string_view kExport = ".export";
inline constexpr std::string_view kRecord = ".sequence";
// Empty files, which say what has become of a sequence or of the whole.
inline constexpr std::string_view kReleased = ".released";
inline constexpr std::string_view kSuperseded = ".superseded";
inline constexpr std::string_view kInUseFile = "in_use";
inline constexpr std::string_view kFailedFile = "failed";

using Ends = google::protobuf::RepeatedField<uint64_t>;

// A part of a file, by default all of it.
struct Extent {
  fs::path path;
  uint64_t offset = 0;
  uint64_t bytes = UINT64_MAX;
};

fs::path Numbered(const fs::path& folder, uint32_t number, std::string_view extension);
// The number of a file that Numbered names.
std::optional<uint32_t> NumberOf(const fs::path& file);

bool Exists(const fs::path& path);
// Sorted. Empty if the folder cannot be read.
std::vector<fs::path> Entries(const fs::path& folder);
// Those entries whose names a service gives.
std::vector<fs::path> OwnFiles(const fs::path& folder);

absl::Status MakeFolder(const fs::path& path);
absl::Status Rename(const fs::path& from, const fs::path& to);
absl::Status SyncFolder(const fs::path& path);
// Of a file, which may be gone already.
absl::Status Remove(const fs::path& path);
// Removes OwnFiles, and the folder if that was all.
absl::Status RemoveOwnFiles(const fs::path& folder);

// Makes an empty file, unless it is there.
absl::Status Mark(const fs::path& path);
// These do not wait for the disk.
absl::Status WriteFile(const fs::path& path, absl::FunctionRef<absl::Status(Sink)> contents);
absl::Status WriteMessage(const fs::path& path, const google::protobuf::Message& message);
absl::Status ReadMessage(const Extent& from, google::protobuf::Message& message);
// As WriteMessage stores it.
std::string Framed(const google::protobuf::Message& message);
absl::Status Read(const Extent& from, Sink sink);
// Of a file that may be gone already.
absl::Status Erase(const Extent& part);

// Writes items end to end into numbered files, so many into each.
class SeriesWriter {
 public:
  // `ends` gets where each item ends in its file.
  SeriesWriter(fs::path folder, std::string_view extension, uint32_t per_file, Ends& ends)
      : folder_(std::move(folder)), extension_(extension), per_file_(per_file), ends_(ends) {}

  absl::Status Add(absl::FunctionRef<absl::Status(Sink)> contents);
  absl::Status Finish();

 private:
  absl::Status Flush();

  const fs::path folder_;
  const std::string_view extension_;
  const uint32_t per_file_;
  Ends& ends_;
  std::unique_ptr<File> file_;
  uint64_t end_ = 0;
  std::string unwritten_;
};

}  // namespace attnprep::service::snapshot_files

#endif  // ATTNPREP_SERVICE_TRANSFER_SNAPSHOT_FILES_H_
