// Which of a managed cache's pages are free, and who holds the others.
#ifndef ATTNPREP_SERVICE_SEQUENCES_POOLS_H_
#define ATTNPREP_SERVICE_SEQUENCES_POOLS_H_

#include <algorithm>
#include <array>
#include <cstdint>
#include <deque>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "absl/container/btree_map.h"
#include "absl/container/btree_set.h"
#include "absl/container/flat_hash_map.h"
#include "attnprep/v1/model.pb.h"
#include "attnprep/v1/sequences.pb.h"
#include "kernels/common/step_layout.h"
#include "service/model/pool_rule.h"

namespace attnprep::service {

// A page is used while a sequence, a step or a transfer refers to it, cached while only the prefix
// tree keeps it, and otherwise free. Page 0 is never handed out. Not thread-safe.
//
// A page may be freed while scheduled steps still use it. Steps run in order, so a later step can
// take it at once; any other writer must wait until those steps have ended.
//
// Shared pools cut their pages from the gaps of one range of bytes. A pool keeps its free pages, so
// that a step seldom touches the gaps, until another pool runs short.
class Pools {
 public:
  using Counts = std::array<uint32_t, kernels::kMaxPools>;
  enum class Writer : uint8_t { kStep, kOther };

  // A copy within the shared bytes, to a lower place that may overlap.
  struct Move {
    uint64_t from;
    uint64_t to;
    uint64_t bytes;
  };
  // For each pool, from the old number of a page to its new one.
  using Numbers = std::array<absl::flat_hash_map<int32_t, int32_t>, kernels::kMaxPools>;
  static void Renumber(const Numbers& numbers, uint32_t pool, int32_t& page) {
    const auto found = numbers[pool].find(page);
    if (found != numbers[pool].end()) page = found->second;
  }

  explicit Pools(const v1::Model& model);

  uint32_t size() const { return pools_.size(); }
  const std::string& name(uint32_t pool) const { return pools_[pool].name; }
  const PoolRule& rule(uint32_t pool) const { return pools_[pool].rule; }
  bool state(uint32_t pool) const { return pools_[pool].state; }

  // A page's number without the bits that only place it finely. It is unique too.
  uint32_t Ordinal(uint32_t pool, int32_t page) const { return page >> pools_[pool].shift; }
  uint32_t Ordinals(uint32_t pool) const { return pools_[pool].pages.size(); }

  bool Has(uint32_t pool, int32_t page) const {
    return pool < size() && page > 0 && std::cmp_less(page, pools_[pool].numbers);
  }

  // For new pools that were told of an earlier service's pages with Ref and Keep alone. `held`
  // lists them by pool, and all others count as freed just now. False if two of them overlap.
  bool FreeTheRest(std::vector<std::pair<uint32_t, int32_t>> held);

  // The steps after `ended`, up to `last`, are scheduled.
  void SetSteps(uint64_t ended, uint64_t last) {
    ended_ = ended;
    last_ = last;
  }

  // Gets `wanted` free pages ready for Take, as far as it can, and returns how many are missing.
  Counts Provide(const Counts& wanted, Writer writer);
  // How many would be missing at best: with no page cached, and with no page used either.
  Counts MissingBesideUsed(const Counts& wanted) const { return Missing(wanted, Used()); }
  Counts MissingInAll(const Counts& wanted) const { return Missing(wanted, {}); }
  // Slides the used pages that `numbers` lists together, until one gap holds `wanted`, unless that
  // would move far more than it frees. Returns the copies to make, in order. No step may be
  // scheduled.
  std::vector<Move> Compact(const Counts& wanted, Numbers& numbers);
  // The page has one reference.
  int32_t Take(uint32_t pool, Writer writer) {
    std::deque<FreePage>& free = pools_[pool].free;
    const int32_t page = (writer == Writer::kStep ? free.back() : free.front()).page;
    writer == Writer::kStep ? free.pop_back() : free.pop_front();
    Ref(pool, page);
    return page;
  }

  void Ref(uint32_t p, int32_t number) {
    Pool& pool = pools_[p];
    Page& page = pool[number];
    if (page.references++ > 0) return;
    ++pool.used;
    pool.cached -= page.keeps > 0 ? 1 : 0;
  }
  void Unref(uint32_t p, int32_t number) {
    Pool& pool = pools_[p];
    Page& page = pool[number];
    if (--page.references > 0) return;
    --pool.used;
    page.last_step = last_;
    if (page.keeps > 0) {
      ++pool.cached;
    } else {
      Free(pool, {number, last_});
    }
  }
  uint32_t references(uint32_t pool, int32_t page) const {
    return pools_[pool].pages[Ordinal(pool, page)].references;
  }
  // For the prefix tree. A page that it keeps is used at the time.
  void Keep(uint32_t pool, int32_t page) { ++pools_[pool][page].keeps; }
  void Unkeep(uint32_t pool, int32_t number);
  bool AnyCached() const;
  bool shared() const { return shared_bytes_ > 0; }

  // `status` lists the pools.
  void Report(v1::CacheStatus& status) const;

 private:
  struct Page {
    uint32_t references = 0;
    uint32_t keeps = 0;
    uint64_t last_step = 0;  // That may use it, once it has no references.
  };
  struct FreePage {
    int32_t page;
    uint64_t last_step;
  };
  struct Gap {
    uint64_t end;
    uint64_t last_step;
  };
  struct Pool {
    Page& operator[](int32_t number) { return pages[number >> shift]; }

    std::string name;
    PoolRule rule;
    bool state;
    // Page n takes `extent` of the shared bytes from n * stride on. Both are 0 if it has its own.
    uint64_t stride;
    uint64_t extent;
    uint64_t page_bytes;
    uint32_t numbers;  // That pages can have.
    int shift;         // No two pages at a time have numbers that are the same above these bits.
    std::vector<Page> pages;
    uint32_t used = 0;
    uint32_t cached = 0;
    std::deque<FreePage> free;  // Ascending by last_step.
    // The size and start of each gap that holds one of its pages.
    absl::btree_set<std::pair<uint64_t, uint64_t>> gaps;
  };

  bool Idle(uint64_t last_step) const { return std::min(last_step, last_) <= ended_; }
  void Free(Pool& pool, FreePage page) {
    if (Idle(page.last_step)) return pool.free.push_front({page.page, 0});
    if (!pool.free.empty()) page.last_step = std::max(page.last_step, pool.free.back().last_step);
    pool.free.push_back(page);
  }
  uint32_t Ready(const Pool& pool, Writer writer) const;
  Counts Used() const;
  Counts Missing(const Counts& wanted, const Counts& taken) const;
  // Each pool that is short also takes up to `spare_bytes` more.
  Counts Cut(const Counts& wanted, Writer writer, uint64_t spare_bytes);
  void Cut(uint32_t p, uint64_t pages, Writer writer);
  void GiveBack(const Counts& except, Writer writer);
  // Where the shortest range starts whose gaps have so many bytes, if it is short enough.
  std::optional<uint64_t> DensestGaps(uint64_t bytes) const;
  void AddGap(uint64_t begin, Gap gap);
  Gap RemoveGap(uint64_t begin);
  void MergeGap(uint64_t begin, Gap gap);

  std::vector<Pool> pools_;
  std::vector<uint32_t> largest_first_;
  uint64_t shared_bytes_ = 0;            // Without the pages 0.
  absl::btree_map<uint64_t, Gap> gaps_;  // By start. No two touch.
  uint64_t ended_ = 0;
  uint64_t last_ = 0;
};

}  // namespace attnprep::service

#endif  // ATTNPREP_SERVICE_SEQUENCES_POOLS_H_
