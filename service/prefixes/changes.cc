#include "service/prefixes/changes.h"

#include <algorithm>
#include <string_view>
#include <tuple>

namespace attnprep::service {
namespace {

constexpr int kBlocksInAMessage = 4096;

std::string_view HashOf(const PrefixRecord& record) {
  return {reinterpret_cast<const char*>(record.hash),
          std::min<size_t>(record.hash_bytes, sizeof(record.hash))};
}

bool HasRecord(std::span<const PrefixRecord> records, size_t block, const PrefixRecord& record) {
  return block < records.size() && records[block].tokens == record.tokens &&
         records[block].group == record.group && HashOf(records[block]) == HashOf(record);
}

}  // namespace

std::vector<v1::WatchDirectoryResponse> Changes(std::span<const PrefixRecord> before,
                                                std::span<const PrefixRecord> after) {
  using Response = v1::WatchDirectoryResponse;
  std::vector<Response> messages;
  int count = 0;
  for (const auto& [records, others, add] : {std::tuple(before, after, &Response::add_removed),
                                             std::tuple(after, before, &Response::add_stored)}) {
    for (size_t number = 0; number < records.size(); ++number) {
      const PrefixRecord& record = records[number];
      if (record.tokens == 0 || HasRecord(others, number, record)) continue;
      if (count++ % kBlocksInAMessage == 0) messages.emplace_back();
      v1::PrefixBlock& block = *(messages.back().*add)();
      block.set_block(number);
      block.set_hash(HashOf(record));
      block.set_tokens(record.tokens);
      block.set_group(record.group);
    }
  }
  return messages;
}

}  // namespace attnprep::service
