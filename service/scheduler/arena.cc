#include "service/scheduler/arena.h"

#include <algorithm>
#include <iterator>

#include "absl/strings/str_format.h"
#include "base/round.h"

namespace attnprep::service {
namespace {

// An empty block takes room too, so that no two blocks share an address.
uint64_t Footprint(uint64_t bytes) {
  return RoundUp(std::max<uint64_t>(bytes, 1), Arena::kAlignment);
}

}  // namespace

Arena::Arena(std::unique_ptr<runtime::Memory> memory, std::string name, std::string cure)
    : memory_(std::move(memory)), name_(std::move(name)), cure_(std::move(cure)) {
  AddGap(0, capacity());
}

absl::StatusOr<std::shared_ptr<Arena::Block>> Arena::Allocate(uint64_t bytes) {
  const uint64_t size = Footprint(std::min(bytes, capacity() + 1));
  const absl::MutexLock lock(mutex_);
  if (const auto fit = by_size_.lower_bound({size, 0}); fit != by_size_.end()) {
    const auto [room, offset] = *fit;
    RemoveGap(offset, offset + room);
    if (room > size) AddGap(offset + size, offset + room);
    used_ += size;
    return std::make_shared<Block>(*this, offset, bytes);
  }
  const uint64_t largest = by_size_.empty() ? 0 : by_size_.rbegin()->first;
  return absl::ResourceExhaustedError(
      absl::StrFormat("needs %d bytes, but the %s has %d of %d free, at most %d in one piece; %s",
                      bytes, name_, capacity() - used_, capacity(), largest, cure_));
}

uint64_t Arena::used() const {
  const absl::MutexLock lock(mutex_);
  return used_;
}

void Arena::Free(uint64_t offset, uint64_t bytes) {
  uint64_t start = offset;
  uint64_t end = offset + Footprint(bytes);
  const absl::MutexLock lock(mutex_);
  used_ -= end - start;
  if (const auto before = gaps_.find(start); before != gaps_.end()) {
    start = before->second;
    RemoveGap(start, offset);
  }
  if (const auto after = gaps_.upper_bound(end); after != gaps_.end() && after->second == end) {
    end = after->first;
    RemoveGap(after->second, end);
  }
  AddGap(start, end);
}

void Arena::AddGap(uint64_t start, uint64_t end) {
  gaps_[end] = start;
  by_size_.emplace(end - start, start);
}

void Arena::RemoveGap(uint64_t start, uint64_t end) {
  gaps_.erase(end);
  by_size_.erase({end - start, start});
}

}  // namespace attnprep::service
