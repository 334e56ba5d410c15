#ifndef ATTNPREP_RUNTIME_SHARED_MEMORY_H_
#define ATTNPREP_RUNTIME_SHARED_MEMORY_H_

#include <cstdint>
#include <memory>
#include <span>
#include <string>

#include "absl/status/statusor.h"
#include "base/descriptor.h"
#include "runtime/device.h"

namespace attnprep::runtime {

// A mapping of POSIX shared memory. The creator's destructor removes the name.
class SharedMemory final : public Memory {
 public:
  // Zeroed, and for this user only. Up to 1 MiB is taken at once, so that a full /dev/shm refuses
  // it. Of more, pages are taken when first touched.
  static absl::StatusOr<std::unique_ptr<SharedMemory>> Create(uint64_t bytes);
  // Maps `bytes` from `offset`, a multiple of the page size; by default, everything.
  static absl::StatusOr<std::unique_ptr<SharedMemory>> Open(const std::string& name,
                                                            uint64_t offset = 0,
                                                            uint64_t bytes = 0);
  // Lets the group open all that Create makes in this process from now on.
  static void ShareWithGroup(uint32_t group);
  // Removes the names that Create made in processes that have since been killed.
  static void RemoveOrphans();

  // From now on, a page that its file lacks, as it was shortened or /dev/shm is full, no longer
  // kills this process. It becomes zeros that are not shared, and its mapping counts as damaged.
  static void SurviveDamage();
  static bool IsDamaged(const void* address);

  SharedMemory(const SharedMemory&) = delete;
  SharedMemory& operator=(const SharedMemory&) = delete;
  ~SharedMemory() override;

  std::span<std::byte> bytes() const override { return bytes_; }
  v1::MemoryHandle handle() const override;
  const std::string& name() const { return name_; }
  // Whether the destructor removes the name.
  void set_owns_name(bool owns) { owns_name_ = owns; }
  // For as long as any process has a copy of the result, RemoveOrphans spares the name.
  absl::StatusOr<Descriptor> LockName() const;

 private:
  explicit SharedMemory(std::string name) : name_(std::move(name)) {}
  absl::Status Map(int fd, uint64_t offset, uint64_t bytes);

  std::string name_;
  std::span<std::byte> bytes_;
  bool owns_name_ = false;
};

}  // namespace attnprep::runtime

#endif  // ATTNPREP_RUNTIME_SHARED_MEMORY_H_
