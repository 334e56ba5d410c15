#ifndef ATTNPREP_SERVICE_SCHEDULER_ARENA_H_
#define ATTNPREP_SERVICE_SCHEDULER_ARENA_H_

#include <cstdint>
#include <map>
#include <memory>
#include <set>
#include <span>
#include <string>
#include <utility>

#include "absl/status/statusor.h"
#include "absl/synchronization/mutex.h"
#include "runtime/device.h"
#include "service/scheduler/resource.h"

namespace attnprep::service {

// Hands out parts of one allocation that never moves, from the smallest gap that fits. Thread-safe.
// It must outlive its blocks.
class Arena {
 public:
  static constexpr uint64_t kAlignment = 256;

  // Free again when it is destroyed. It holds whatever its last user left.
  class Block final : public Resource {
   public:
    Block(Arena& arena, uint64_t offset, uint64_t size)
        : arena_(arena), offset_(offset), size_(size) {}
    Block(const Block&) = delete;
    Block& operator=(const Block&) = delete;
    ~Block() override { arena_.Free(offset_, size_); }

    std::span<std::byte> bytes() const override {
      return arena_.memory().bytes().subspan(offset_, size_);
    }
    uint64_t offset() const { return offset_; }

   private:
    Arena& arena_;
    uint64_t offset_;
    uint64_t size_;
  };

  // `name` and `cure` go into the error of a full arena.
  Arena(std::unique_ptr<runtime::Memory> memory, std::string name, std::string cure);

  // RESOURCE_EXHAUSTED, with the sizes, if no gap is large enough.
  absl::StatusOr<std::shared_ptr<Block>> Allocate(uint64_t bytes);

  const runtime::Memory& memory() const { return *memory_; }
  uint64_t capacity() const { return memory_->bytes().size(); }
  uint64_t used() const;

 private:
  void Free(uint64_t offset, uint64_t bytes);
  void AddGap(uint64_t start, uint64_t end) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  void RemoveGap(uint64_t start, uint64_t end) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);

  const std::unique_ptr<runtime::Memory> memory_;
  const std::string name_;
  const std::string cure_;
  mutable absl::Mutex mutex_;
  // From the end of each gap to its start. No two gaps touch.
  std::map<uint64_t, uint64_t> gaps_ ABSL_GUARDED_BY(mutex_);
  // The size and the start of each.
  std::set<std::pair<uint64_t, uint64_t>> by_size_ ABSL_GUARDED_BY(mutex_);
  uint64_t used_ ABSL_GUARDED_BY(mutex_) = 0;
};

}  // namespace attnprep::service

#endif  // ATTNPREP_SERVICE_SCHEDULER_ARENA_H_
