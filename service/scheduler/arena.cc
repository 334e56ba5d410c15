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
  gaps_[capacity()] = 0;
}

absl::StatusOr<std::shared_ptr<Arena::Block>> Arena::Allocate(uint64_t bytes) {
  const uint64_t size = Footprint(std::min(bytes, capacity() + 1));
  const absl::MutexLock lock(mutex_);
  uint64_t largest = 0;
  for (auto gap = gaps_.begin(); gap != gaps_.end(); ++gap) {
    auto& [end, start] = *gap;
    largest = std::max(largest, end - start);
    if (end - start < size) continue;
    const uint64_t offset = start;
    start += size;
    if (start == end) gaps_.erase(gap);
    used_ += size;
    return std::make_shared<Block>(*this, offset, bytes);
  }
  return absl::ResourceExhaustedError(
      absl::StrFormat("needs %d bytes, but the %s has %d of %d free, at most %d in one piece; %s",
                      bytes, name_, capacity() - used_, capacity(), largest, cure_));
}

uint64_t Arena::used() const {
  const absl::MutexLock lock(mutex_);
  return used_;
}

void Arena::Free(uint64_t offset, uint64_t bytes) {
  const uint64_t end = offset + Footprint(bytes);
  const absl::MutexLock lock(mutex_);
  used_ -= end - offset;
  uint64_t start = offset;
  if (const auto before = gaps_.find(offset); before != gaps_.end()) {
    start = before->second;
    gaps_.erase(before);
  }
  if (const auto after = gaps_.upper_bound(end); after != gaps_.end() && after->second == end) {
    after->second = start;
  } else {
    gaps_[end] = start;
  }
}

}  // namespace attnprep::service
