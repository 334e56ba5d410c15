#include "service/durable/journal.h"

#include <nmmintrin.h>

#include <algorithm>
#include <cstring>

#include "absl/strings/str_cat.h"
#include "runtime/words.h"

namespace attnprep::service {
namespace {

// In the word. The bits below it are the end of the last record.
constexpr uint64_t kSecondHalf = uint64_t{1} << 63;

struct RecordHeader {
  uint32_t bytes;
  uint32_t crc32c;
};

// CRC-32C without its last inversion, so that zeros are no record. The prebuilt Abseil computes it
// from tables, which would be half of the journal's cost to a step.
__attribute__((target("sse4.2"))) uint32_t RecordChecksum(std::string_view record) {
  uint64_t crc = UINT32_MAX;
  for (uint64_t word = 0; record.size() >= sizeof(word); record.remove_prefix(sizeof(word))) {
    std::memcpy(&word, record.data(), sizeof(word));
    crc = _mm_crc32_u64(crc, word);
  }
  for (const char byte : record) crc = _mm_crc32_u8(crc, byte);
  return crc;
}

}  // namespace

uint64_t Journal::state() const {
  return runtime::Load(reinterpret_cast<const uint64_t*>(memory_.data()));
}

std::span<std::byte> Journal::Half(uint64_t state) const {
  const size_t bytes = std::min<size_t>((memory_.size() - sizeof(uint64_t)) / 2, UINT32_MAX);
  return memory_.subspan(sizeof(uint64_t) + ((state & kSecondHalf) != 0 ? bytes : 0), bytes);
}

absl::StatusOr<std::vector<std::string_view>> Journal::Read() const {
  const std::span<std::byte> half = Half(state());
  const uint64_t end = state() & ~kSecondHalf;
  if (end > half.size()) return absl::DataLossError("its journal ends outside its memory");
  std::vector<std::string_view> records;
  for (std::string_view rest(reinterpret_cast<const char*>(half.data()), end); !rest.empty();) {
    RecordHeader header = {};
    rest.remove_prefix(rest.copy(reinterpret_cast<char*>(&header), sizeof(header)));
    const std::string_view record = rest.substr(0, header.bytes);
    if (record.size() != header.bytes || RecordChecksum(record) != header.crc32c) {
      return absl::DataLossError(
          absl::StrCat("record ", records.size(), " of its journal is damaged"));
    }
    records.push_back(record);
    rest.remove_prefix(record.size());
  }
  return records;
}

bool Journal::Reset(std::string_view checkpoint) {
  const bool fits = Write(~state() & kSecondHalf, checkpoint);
  if (!fits) Clear();
  checkpoint_end_ = state() & ~kSecondHalf;
  return fits;
}

bool Journal::Append(std::string_view change, uint64_t limit) {
  const uint64_t end = state() & ~kSecondHalf;
  return end != 0 && checkpoint_end_ != 0 &&
         end - checkpoint_end_ < std::max(limit, checkpoint_end_ / 4) && Write(state(), change);
}

bool Journal::Write(uint64_t state, std::string_view record) {
  const std::span<std::byte> room = Half(state).subspan(state & ~kSecondHalf);
  const size_t bytes = sizeof(RecordHeader) + record.size();
  if (bytes > room.size()) return false;
  const RecordHeader header = {static_cast<uint32_t>(record.size()), RecordChecksum(record)};
  std::memcpy(room.data(), &header, sizeof(header));
  record.copy(reinterpret_cast<char*>(room.data()) + sizeof(header), record.size());
  Publish(state + bytes);
  return true;
}

void Journal::Publish(uint64_t state) {
  if (hook_) hook_();
  runtime::Store(reinterpret_cast<uint64_t*>(memory_.data()), state);
  if (hook_) hook_();
}

}  // namespace attnprep::service
