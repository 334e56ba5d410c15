#include "runtime/shared_memory.h"

#include <fcntl.h>
#include <sys/file.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include <atomic>
#include <cerrno>
#include <csignal>
#include <cstring>
#include <filesystem>
#include <map>
#include <mutex>
#include <random>
#include <string_view>

#include "absl/base/no_destructor.h"
#include "absl/cleanup/cleanup.h"
#include "absl/status/status_macros.h"
#include "absl/strings/str_format.h"
#include "base/text.h"

namespace attnprep::runtime {
namespace {

constexpr std::string_view kPrefix = "/attnprep-";
// What Create makes. Its mapping keeps a lock on the file, which is how an orphan is told apart.
constexpr std::string_view kLockedPrefix = "/attnprep-locked-";
constexpr uint64_t kMaxBytes = uint64_t{1} << 40;
constexpr uint64_t kReservedBytes = 1 << 20;

std::atomic<int64_t> shared_group = -1;

// This process's mappings. No thread touches one while it holds the lock, so the handler of the
// fault that this would raise may take it.
struct Mappings {
  struct Mapping {
    uintptr_t start;
    bool damaged = false;
  };

  Mapping* Find(const void* address) {
    const auto found = by_end.upper_bound(reinterpret_cast<uintptr_t>(address));
    const bool inside =
        found != by_end.end() && found->second.start <= reinterpret_cast<uintptr_t>(address);
    return inside ? &found->second : nullptr;
  }

  std::mutex mutex;
  std::map<uintptr_t, Mapping> by_end;
};

Mappings& AllMappings() {
  static absl::NoDestructor<Mappings> mappings;
  return *mappings;
}

std::atomic<bool> any_damaged = false;
struct sigaction earlier_action;

// Puts zeros of this process's own where the file has no page. The access is then repeated.
void OnBusError(int, siginfo_t* info, void*) {
  const uintptr_t page_bytes = getpagesize();
  void* page =
      reinterpret_cast<void*>(reinterpret_cast<uintptr_t>(info->si_addr) & ~(page_bytes - 1));
  const std::scoped_lock lock(AllMappings().mutex);
  Mappings::Mapping* mapping = info->si_code == BUS_ADRERR ? AllMappings().Find(page) : nullptr;
  if (mapping != nullptr && mmap(page, page_bytes, PROT_READ | PROT_WRITE,
                                 MAP_FIXED | MAP_PRIVATE | MAP_ANONYMOUS, -1, 0) == page) {
    any_damaged = mapping->damaged = true;
    return;
  }
  sigaction(SIGBUS, &earlier_action, nullptr);
  raise(SIGBUS);
}

}  // namespace

absl::StatusOr<std::unique_ptr<SharedMemory>> SharedMemory::Create(uint64_t bytes) {
  if (bytes > kMaxBytes) {
    return absl::ResourceExhaustedError(absl::StrFormat(
        "cannot allocate %d bytes: the CPU device's limit is %d", bytes, kMaxBytes));
  }
  std::random_device random;
  std::unique_ptr<SharedMemory> memory(
      new SharedMemory(absl::StrFormat("%s%08x%08x", kLockedPrefix, random(), random())));
  const int fd = shm_open(memory->name_.c_str(), O_RDWR | O_CREAT | O_EXCL, 0600);
  if (fd < 0) return absl::ErrnoToStatus(errno, "cannot create a file in /dev/shm");
  const absl::Cleanup close_fd = [fd] { close(fd); };
  memory->owns_name_ = true;
  if (shared_group >= 0 && (fchown(fd, -1, shared_group) != 0 || fchmod(fd, 0660) != 0)) {
    return absl::ErrnoToStatus(errno, "cannot give a file in /dev/shm to the socket's group");
  }
  if (flock(fd, LOCK_SH) != 0 || ftruncate(fd, bytes) != 0 ||
      (bytes <= kReservedBytes && TEMP_FAILURE_RETRY(fallocate(fd, 0, 0, bytes)) != 0)) {
    return absl::ErrnoToStatus(errno, absl::StrFormat("cannot take %d bytes of /dev/shm", bytes));
  }
  ABSL_RETURN_IF_ERROR(memory->Map(fd, 0, bytes));
  return memory;
}

absl::StatusOr<std::unique_ptr<SharedMemory>> SharedMemory::Open(const std::string& name,
                                                                 uint64_t offset, uint64_t bytes) {
  const std::string shown = "shm_name " + Quoted(name);
  if (!name.starts_with(kPrefix) || name.find_first_of("/\0", 1, 2) != std::string::npos) {
    return absl::InvalidArgumentError(
        absl::StrFormat("%s must start with \"%s\" and have no other slash", shown, kPrefix));
  }
  const int fd = shm_open(name.c_str(), O_RDWR | O_NONBLOCK, 0);
  if (fd < 0) {
    return absl::InvalidArgumentError(absl::StrFormat(
        "%s cannot be opened (%s); the client and the service need one /dev/shm and one user",
        shown, std::strerror(errno)));
  }
  const absl::Cleanup close_fd = [fd] { close(fd); };
  struct stat file{};
  if (fstat(fd, &file) != 0) return absl::ErrnoToStatus(errno, shown);
  const uint64_t size = file.st_size;
  if (offset >= size || bytes > size - offset) {
    return absl::InvalidArgumentError(absl::StrFormat("%s has only %d bytes", shown, size));
  }
  std::unique_ptr<SharedMemory> memory(new SharedMemory(name));
  ABSL_RETURN_IF_ERROR(memory->Map(fd, offset, bytes > 0 ? bytes : size - offset));
  return memory;
}

void SharedMemory::ShareWithGroup(uint32_t group) { shared_group = group; }

void SharedMemory::RemoveOrphans() {
  std::error_code ignored;
  for (const auto& entry : std::filesystem::directory_iterator("/dev/shm", ignored)) {
    const std::string name = "/" + entry.path().filename().string();
    if (!name.starts_with(kLockedPrefix)) continue;
    const int fd = shm_open(name.c_str(), O_RDWR | O_NONBLOCK, 0);
    if (fd < 0) continue;
    // An empty file may be one that Create is about to lock.
    if (lseek(fd, 0, SEEK_END) > 0 && flock(fd, LOCK_EX | LOCK_NB) == 0) shm_unlink(name.c_str());
    close(fd);
  }
}

absl::StatusOr<Descriptor> SharedMemory::LockName() const {
  Descriptor file(shm_open(name_.c_str(), O_RDWR | O_NONBLOCK, 0));
  if (file.valid() && flock(file.get(), LOCK_SH | LOCK_NB) == 0) return file;
  return absl::ErrnoToStatus(errno, "cannot lock " + Quoted(name_));
}

void SharedMemory::SurviveDamage() {
  static std::once_flag once;
  std::call_once(once, [] {
    struct sigaction action{};
    action.sa_sigaction = OnBusError;
    action.sa_flags = SA_SIGINFO;
    sigaction(SIGBUS, &action, &earlier_action);
  });
}

bool SharedMemory::IsDamaged(const void* address) {
  if (!any_damaged) return false;
  const std::scoped_lock lock(AllMappings().mutex);
  const Mappings::Mapping* mapping = AllMappings().Find(address);
  return mapping != nullptr && mapping->damaged;
}

SharedMemory::~SharedMemory() {
  if (owns_name_) shm_unlink(name_.c_str());
  if (bytes_.empty()) return;
  {
    const std::scoped_lock lock(AllMappings().mutex);
    AllMappings().by_end.erase(reinterpret_cast<uintptr_t>(bytes_.data() + bytes_.size()));
  }
  munmap(bytes_.data(), bytes_.size());
}

v1::MemoryHandle SharedMemory::handle() const {
  v1::MemoryHandle handle;
  handle.set_shm_name(name_);
  return handle;
}

absl::Status SharedMemory::Map(int fd, uint64_t offset, uint64_t bytes) {
  void* data = mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_SHARED, fd, offset);
  if (data == MAP_FAILED) {
    return absl::ErrnoToStatus(errno, absl::StrFormat("cannot map %d bytes", bytes));
  }
  bytes_ = {static_cast<std::byte*>(data), bytes};
  const auto start = reinterpret_cast<uintptr_t>(data);
  const std::scoped_lock lock(AllMappings().mutex);
  AllMappings().by_end[start + bytes] = {start};
  return absl::OkStatus();
}

}  // namespace attnprep::runtime
