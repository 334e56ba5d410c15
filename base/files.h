#ifndef ATTNPREP_BASE_FILES_H_
#define ATTNPREP_BASE_FILES_H_

#include <sys/types.h>

#include <cstdint>
#include <memory>
#include <string>
#include <string_view>

#include "absl/functional/function_ref.h"
#include "absl/status/statusor.h"

namespace attnprep {

// An open file or folder. Errors name its path. Not thread-safe.
class File {
 public:
  // `flags` are those of open(2). A new file is its owner's alone.
  static absl::StatusOr<std::unique_ptr<File>> Open(const std::string& path, int flags);
  File(const File&) = delete;
  File& operator=(const File&) = delete;
  ~File();

  // Gives `sink` a file that was just opened, in pieces. Its error ends the reading.
  absl::Status Read(absl::FunctionRef<absl::Status(std::string_view)> sink);
  // Likewise for up to `bytes` from `offset`.
  absl::Status Read(uint64_t offset, uint64_t bytes,
                    absl::FunctionRef<absl::Status(std::string_view)> sink);
  // Gives that part's space back to the disk. It then reads as zeros.
  absl::Status Erase(uint64_t offset, uint64_t bytes);
  absl::Status Write(std::string_view data);
  // Returns once the contents, or a folder's names, are on the disk.
  absl::Status Sync();
  // Starts writing the contents to the disk, and does not wait for that.
  void StartSync();
  // Returns once all of its file system is on the disk. It reports the failed writes since Open.
  absl::Status SyncFileSystem();
  // Locks it until it is closed or the process dies. UNAVAILABLE if someone else has.
  absl::Status Lock();

 private:
  File(std::string path, int fd) : path_(std::move(path)), fd_(fd) {}
  absl::Status Error(std::string_view verb) const;

  const std::string path_;
  const int fd_;
};

// Refuses a file of more than `max_bytes`.
absl::StatusOr<std::string> ReadFile(const std::string& path, size_t max_bytes);

}  // namespace attnprep

#endif  // ATTNPREP_BASE_FILES_H_
