#include "runtime/unnamed_memory.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/stat.h>

#include <cerrno>
#include <utility>

#include "absl/strings/str_cat.h"
#include "base/descriptor.h"

namespace attnprep::runtime {
namespace {

class UnnamedMemory final : public Memory {
 public:
  static absl::StatusOr<std::unique_ptr<Memory>> Map(int fd, uint64_t bytes, Descriptor owned) {
    void* data = mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_SHARED, fd, 0);
    if (data == MAP_FAILED) {
      return absl::ErrnoToStatus(errno, absl::StrCat("cannot map ", bytes, " bytes"));
    }
    madvise(data, bytes, MADV_DONTDUMP);  // A core dump would fill in all of its pages.
    return std::make_unique<UnnamedMemory>(std::span(static_cast<std::byte*>(data), bytes),
                                           std::move(owned));
  }

  UnnamedMemory(std::span<std::byte> bytes, Descriptor owned)
      : bytes_(bytes), owned_(std::move(owned)) {}
  ~UnnamedMemory() override { munmap(bytes_.data(), bytes_.size()); }

  std::span<std::byte> bytes() const override { return bytes_; }
  v1::MemoryHandle handle() const override { return {}; }
  int descriptor() const override { return owned_.get(); }

 private:
  const std::span<std::byte> bytes_;
  const Descriptor owned_;
};

}  // namespace

absl::StatusOr<std::unique_ptr<Memory>> CreateUnnamedMemory(uint64_t bytes) {
  Descriptor file(memfd_create("attnprep", MFD_CLOEXEC | MFD_ALLOW_SEALING));
  const int fd = file.get();
  if (fd < 0 || ftruncate(fd, bytes) != 0 ||
      fcntl(fd, F_ADD_SEALS, F_SEAL_SHRINK | F_SEAL_GROW | F_SEAL_SEAL) != 0) {
    return absl::ErrnoToStatus(errno, absl::StrCat("cannot allocate ", bytes, " bytes"));
  }
  return UnnamedMemory::Map(fd, bytes, std::move(file));
}

absl::StatusOr<std::unique_ptr<Memory>> MapUnnamedMemory(int descriptor, uint64_t bytes) {
  if (struct stat file{}; fstat(descriptor, &file) != 0 || std::cmp_less(file.st_size, bytes)) {
    return absl::InvalidArgumentError(
        absl::StrCat("the descriptor is not that of ", bytes, " bytes of host memory"));
  }
  return UnnamedMemory::Map(descriptor, bytes, Descriptor());
}

}  // namespace attnprep::runtime
