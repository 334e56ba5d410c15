#include "service/transfer/snapshot_files.h"

#include <fcntl.h>

#include <algorithm>
#include <string>

#include "absl/crc/crc32c.h"
#include "absl/status/status_macros.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_format.h"
#include "base/files.h"
#include "base/text.h"
#include "service/options.h"

namespace attnprep::service::snapshot_files {
namespace {

absl::Status FileStatus(std::error_code error, std::string_view verb, const fs::path& path) {
  if (!error) return absl::OkStatus();
  return absl::ErrnoToStatus(error.value(),
                             absl::StrCat("cannot ", verb, " ", Quoted(path.native())));
}

// A message follows a line with its checksum.
std::string ChecksumLine(std::string_view bytes) {
  return absl::StrFormat("%08x\n", static_cast<uint32_t>(absl::ComputeCrc32c(bytes)));
}

}  // namespace

fs::path Numbered(const fs::path& folder, uint32_t number, std::string_view extension) {
  return folder / absl::StrFormat("%06d%s", number, extension);
}

std::optional<uint32_t> NumberOf(const fs::path& file) {
  uint32_t number = 0;
  if (!absl::SimpleAtoi(file.stem().native(), &number)) return std::nullopt;
  for (const std::string_view extension : {kExport, kRecord, kReleased, kSuperseded}) {
    if (file == Numbered(file.parent_path(), number, extension)) return number;
  }
  return std::nullopt;
}

bool Exists(const fs::path& path) {
  std::error_code unknown;
  return fs::exists(path, unknown);
}

std::vector<fs::path> Entries(const fs::path& folder) {
  std::error_code missing;
  std::vector<fs::path> entries(fs::directory_iterator(folder, missing), {});
  std::ranges::sort(entries);
  return entries;
}

std::vector<fs::path> OwnFiles(const fs::path& folder) {
  static constexpr std::string_view kNames[] = {kVersionFile, kCacheFile, kWeightsFile,
                                                kIndexFile,   kInUseFile, kFailedFile};
  std::vector<fs::path> files = Entries(folder);
  std::erase_if(files, [](const fs::path& file) {
    return !NumberOf(file) && std::ranges::count(kNames, file.filename().native()) == 0;
  });
  return files;
}

absl::Status MakeFolder(const fs::path& path) {
  std::error_code error;
  fs::create_directories(path, error);
  return FileStatus(error, "make", path);
}

absl::Status Rename(const fs::path& from, const fs::path& to) {
  std::error_code error;
  fs::rename(from, to, error);
  return FileStatus(error, "rename", from);
}

absl::Status SyncFolder(const fs::path& path) {
  ABSL_ASSIGN_OR_RETURN(const auto folder, File::Open(path, O_RDONLY | O_DIRECTORY));
  return folder->Sync();
}

absl::Status Remove(const fs::path& path) {
  std::error_code error;
  fs::remove(path, error);
  return FileStatus(error, "remove", path);
}

absl::Status RemoveOwnFiles(const fs::path& folder) {
  absl::Status status;
  for (const fs::path& file : OwnFiles(folder)) status.Update(Remove(file));
  if (Entries(folder).empty()) status.Update(Remove(folder));
  return status;
}

absl::Status Mark(const fs::path& path) { return File::Open(path, O_WRONLY | O_CREAT).status(); }

absl::Status WriteFile(const fs::path& path, absl::FunctionRef<absl::Status(Sink)> contents) {
  ABSL_ASSIGN_OR_RETURN(const auto file, File::Open(path, O_WRONLY | O_CREAT | O_EXCL));
  return contents([&](std::string_view piece) { return file->Write(piece); });
}

std::string Framed(const google::protobuf::Message& message) {
  const std::string bytes = message.SerializeAsString();
  return ChecksumLine(bytes) + bytes;
}

absl::Status WriteMessage(const fs::path& path, const google::protobuf::Message& message) {
  return WriteFile(path, [&](Sink sink) { return sink(Framed(message)); });
}

absl::Status Read(const Extent& from, Sink sink) {
  ABSL_ASSIGN_OR_RETURN(const auto file, File::Open(from.path, O_RDONLY));
  return file->Read(from.offset, from.bytes, sink);
}

absl::Status ReadMessage(const Extent& from, google::protobuf::Message& message) {
  std::string file;
  ABSL_RETURN_IF_ERROR(
      Read({from.path, from.offset, std::min(from.bytes, MiB(2047))}, [&](std::string_view piece) {
        file += piece;
        return absl::OkStatus();
      }));
  const std::string_view bytes = std::string_view(file).substr(file.find('\n') + 1);
  if (file.starts_with(ChecksumLine(bytes)) && message.ParseFromString(bytes)) {
    return absl::OkStatus();
  }
  return absl::DataLossError(Quoted(from.path.native()) + " is damaged");
}

absl::Status Erase(const Extent& part) {
  const auto file = File::Open(part.path, O_WRONLY);
  if (!file.ok()) return absl::IsNotFound(file.status()) ? absl::OkStatus() : file.status();
  return (*file)->Erase(part.offset, part.bytes);
}

absl::Status SeriesWriter::Add(absl::FunctionRef<absl::Status(Sink)> contents) {
  if (ends_.size() % per_file_ == 0) {
    ABSL_RETURN_IF_ERROR(Finish());
    ABSL_ASSIGN_OR_RETURN(file_, File::Open(Numbered(folder_, ends_.size() / per_file_, extension_),
                                            O_WRONLY | O_CREAT | O_EXCL));
    end_ = 0;
  }
  ABSL_RETURN_IF_ERROR(contents([&](std::string_view piece) {
    unwritten_ += piece;
    end_ += piece.size();
    return unwritten_.size() < MiB(1) ? absl::OkStatus() : Flush();
  }));
  ends_.Add(end_);
  return absl::OkStatus();
}

absl::Status SeriesWriter::Finish() { return file_ == nullptr ? absl::OkStatus() : Flush(); }

absl::Status SeriesWriter::Flush() {
  ABSL_RETURN_IF_ERROR(file_->Write(unwritten_));
  unwritten_.clear();
  file_->StartSync();
  return absl::OkStatus();
}

}  // namespace attnprep::service::snapshot_files
