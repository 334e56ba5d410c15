#include "service/prefixes/managed_directory.h"

#include <algorithm>

namespace attnprep::service {

std::vector<PrefixRecord> ManagedRecords(const SequenceStore::Handle& handle) {
  constexpr int kBlocksAtATime = 1024;  // Steps go on in between.
  std::vector<PrefixRecord> records;
  int32_t next_page = 0;
  const auto read_more = [&](SequenceTable& table) {
    const auto& blocks = table.prefixes().blocks();
    auto at = blocks.lower_bound(next_page);
    for (int n = 0; n < kBlocksAtATime && at != blocks.end(); ++n, ++at) {
      const PrefixTree::Node& node = *at->second;
      next_page = node.page + 1;
      records.resize(table.pools().Ordinal(kernels::kContextPool, node.page) + 1);
      records.back() = {.tokens = node.length,
                        .group = !node.resumable,
                        .hash_bytes = static_cast<uint16_t>(node.hash.size())};
      std::ranges::copy(node.hash, records.back().hash);
    }
    return at != blocks.end();
  };
  while (handle.managed()->WithTable(read_more)) {
  }
  return records;
}

v1::DirectoryInfo ManagedInfo(const SequenceStore::Handle& handle, Metrics& metrics) {
  v1::DirectoryInfo info;
  info.set_cache(handle.cache->name());
  CountLookups(handle.managed()->WithTable([&](SequenceTable& table) {
    info.set_blocks(table.pools().Ordinals(kernels::kContextPool));
    info.set_published(table.prefixes().blocks().size());
    return table.prefixes().TakeCounts();
  }),
               metrics);
  return info;
}

void CountLookups(const PrefixTree::Counts& counts, Metrics& metrics) {
  const std::string lookups = "New sequences with a prompt, by whether a prefix of it was found.";
  metrics.Counter("prefix_lookups_total", lookups, {{"outcome", "hit"}}).Increment(counts.hits);
  metrics.Counter("prefix_lookups_total", lookups, {{"outcome", "miss"}}).Increment(counts.misses);
  metrics.Counter("prefix_asked_tokens_total", "The tokens of their prompts.")
      .Increment(counts.asked_tokens);
  metrics.Counter("prefix_found_tokens_total", "Those that were found.")
      .Increment(counts.found_tokens);
  metrics.Counter("prefix_blocks_evicted_total", "Blocks that managed caches have given up.")
      .Increment(counts.evicted_blocks);
}

}  // namespace attnprep::service
