#include "base/files.h"

#include <fcntl.h>
#include <sys/file.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>

#include "absl/status/status_macros.h"
#include "absl/strings/str_cat.h"
#include "base/text.h"

namespace attnprep {

absl::StatusOr<std::unique_ptr<File>> File::Open(const std::string& path, int flags) {
  std::unique_ptr<File> file(new File(path, open(path.c_str(), flags | O_CLOEXEC, 0600)));
  if (file->fd_ < 0) return file->Error("open");
  return file;
}

File::~File() {
  if (fd_ >= 0) close(fd_);
}

absl::Status File::Error(std::string_view verb) const {
  const int error = errno;
  return absl::ErrnoToStatus(error, absl::StrCat("cannot ", verb, " ", Quoted(path_)));
}

absl::Status File::Read(absl::FunctionRef<absl::Status(std::string_view)> sink) {
  return Read(0, UINT64_MAX, sink);
}

absl::Status File::Read(uint64_t offset, uint64_t bytes,
                        absl::FunctionRef<absl::Status(std::string_view)> sink) {
  if (offset > 0 && lseek(fd_, offset, SEEK_SET) < 0) return Error("read");
  std::string piece(std::min<uint64_t>(bytes, 1 << 20), '\0');
  while (true) {
    const ssize_t got =
        TEMP_FAILURE_RETRY(read(fd_, piece.data(), std::min<uint64_t>(bytes, piece.size())));
    if (got <= 0) return got == 0 ? absl::OkStatus() : Error("read");
    ABSL_RETURN_IF_ERROR(sink(std::string_view(piece.data(), got)));
    bytes -= got;
  }
}

absl::Status File::Erase(uint64_t offset, uint64_t bytes) {
  const bool erased =
      fallocate(fd_, FALLOC_FL_PUNCH_HOLE | FALLOC_FL_KEEP_SIZE, offset, bytes) == 0;
  return erased ? absl::OkStatus() : Error("erase a part of");
}

absl::Status File::Write(std::string_view data) {
  while (!data.empty()) {
    const ssize_t bytes = TEMP_FAILURE_RETRY(write(fd_, data.data(), data.size()));
    if (bytes < 0) return Error("write");
    data.remove_prefix(bytes);
  }
  return absl::OkStatus();
}

absl::Status File::Sync() { return fsync(fd_) == 0 ? absl::OkStatus() : Error("write"); }

void File::StartSync() { sync_file_range(fd_, 0, 0, SYNC_FILE_RANGE_WRITE); }

absl::Status File::SyncFileSystem() { return syncfs(fd_) == 0 ? absl::OkStatus() : Error("write"); }

absl::Status File::Lock() {
  return flock(fd_, LOCK_EX | LOCK_NB) == 0 ? absl::OkStatus() : Error("lock");
}

absl::StatusOr<std::string> ReadFile(const std::string& path, size_t max_bytes) {
  ABSL_ASSIGN_OR_RETURN(const auto file, File::Open(path, O_RDONLY));
  std::string contents;
  ABSL_RETURN_IF_ERROR(file->Read([&](std::string_view piece) {
    contents += piece;
    if (contents.size() <= max_bytes) return absl::OkStatus();
    return absl::InvalidArgumentError(
        absl::StrCat(Quoted(path), " has more than ", max_bytes, " bytes"));
  }));
  return contents;
}

}  // namespace attnprep
