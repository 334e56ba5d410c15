#include "service/sequences/pools.h"

#include <algorithm>
#include <bit>
#include <functional>
#include <tuple>

#include "base/round.h"
#include "service/model/budget.h"

namespace attnprep::service {
namespace {

// Bytes are lost wherever pages of two sizes meet, so while there is room a pool takes this share
// of it at a time.
constexpr uint64_t kRunsOfPages = 32;
// The most bytes that are moved for each one that this frees.
constexpr uint64_t kMostMoved = 64;

}  // namespace

Pools::Pools(const v1::Model& model) {
  for (const v1::Pool& given : model.pools()) {
    largest_first_.push_back(pools_.size());
    const uint64_t stride = given.page_stride(), extent = PageExtent(given);
    const int shift = stride > 0 ? std::bit_width(extent / stride) - 1 : 0;
    Pool& pool = pools_.emplace_back(given.name(), PoolRule::Of(given), given.state(), stride,
                                     extent, given.page_bytes(), given.pages(), shift,
                                     std::vector<Page>(((given.pages() - 1) >> shift) + 1));
    for (uint32_t page = given.pages() - 1; pool.stride == 0 && page > 0; --page) {
      pool.free.push_back({static_cast<int32_t>(page), 0});
    }
  }
  if (model.shared_bytes() == 0) return;
  std::ranges::sort(largest_first_, std::greater(), [&](uint32_t p) { return pools_[p].extent; });
  const uint64_t begin = pools_[largest_first_[0]].extent;
  shared_bytes_ = model.shared_bytes() - begin;
  AddGap(begin, {.end = model.shared_bytes()});
}

bool Pools::FreeTheRest(std::vector<std::pair<uint32_t, int32_t>> held) {
  for (Pool& pool : pools_) {
    pool.cached = 0;
    for (const FreePage& free : std::exchange(pool.free, {})) {
      const Page& page = pool[free.page];
      if (page.references == 0 && page.keeps == 0) Free(pool, {free.page, last_});
    }
  }
  std::ranges::sort(held);
  held.erase(std::ranges::unique(held).begin(), held.end());
  std::vector<std::pair<uint64_t, uint64_t>> taken;  // Of the shared bytes.
  for (const auto& [p, number] : held) {
    Pool& pool = pools_[p];
    pool[number].last_step = last_;
    pool.cached += pool[number].references == 0 ? 1 : 0;
    if (pool.stride > 0)
      taken.emplace_back(number * pool.stride, number * pool.stride + pool.extent);
  }
  if (gaps_.empty()) return taken.empty();
  uint64_t begin = gaps_.begin()->first;
  const uint64_t last = RemoveGap(begin).end;
  std::ranges::sort(taken);
  taken.emplace_back(last, last);
  for (const auto& [first, end] : taken) {
    if (first < begin) return false;
    AddGap(std::exchange(begin, end), {first, last_});
  }
  return true;
}

void Pools::AddGap(uint64_t begin, Gap gap) {
  if (begin == gap.end) return;
  gaps_.emplace(begin, gap);
  for (Pool& pool : pools_) {
    if (pool.stride > 0 && RoundUp(begin, pool.stride) + pool.extent <= gap.end) {
      pool.gaps.emplace(gap.end - begin, begin);
    }
  }
}

Pools::Gap Pools::RemoveGap(uint64_t begin) {
  const Gap gap = gaps_.extract(begin).mapped();
  for (Pool& pool : pools_) pool.gaps.erase({gap.end - begin, begin});
  return gap;
}

void Pools::MergeGap(uint64_t begin, Gap gap) {
  if (gaps_.contains(gap.end)) {
    const Gap after = RemoveGap(gap.end);
    gap = {after.end, std::max(gap.last_step, after.last_step)};
  }
  if (const auto next = gaps_.lower_bound(begin);
      next != gaps_.begin() && std::prev(next)->second.end == begin) {
    begin = std::prev(next)->first;
    gap.last_step = std::max(gap.last_step, RemoveGap(begin).last_step);
  }
  AddGap(begin, gap);
}

uint32_t Pools::Ready(const Pool& pool, Writer writer) const {
  if (writer == Writer::kStep) return pool.free.size();
  const auto idle = [this](const FreePage& page) { return Idle(page.last_step); };
  return std::ranges::partition_point(pool.free, idle) - pool.free.begin();
}

// From the smallest gaps. Context pages, which live longest, come from a gap's start and the others
// from its end, so that the two keep apart.
void Pools::Cut(uint32_t p, uint64_t pages, Writer writer) {
  Pool& pool = pools_[p];
  while (pages > 0) {
    const auto found = std::ranges::find_if(pool.gaps, [&](const auto& gap) {
      return writer == Writer::kStep || Idle(gaps_.at(gap.second).last_step);
    });
    if (found == pool.gaps.end()) return;
    const uint64_t begin = found->second;
    const Gap gap = RemoveGap(begin);
    uint64_t first = RoundUp(begin, pool.stride), end = gap.end / pool.stride * pool.stride;
    const uint64_t count = std::min(pages, (end - first) / pool.extent);
    const bool from_start = p == kernels::kContextPool;
    from_start ? end = first + count* pool.extent : first = end - count * pool.extent;
    AddGap(begin, {first, gap.last_step});
    AddGap(end, gap);
    for (uint64_t i = 0; i < count; ++i) {
      const uint64_t at = first + (from_start ? i : count - 1 - i) * pool.extent;
      Free(pool, {static_cast<int32_t>(at / pool.stride), gap.last_step});
    }
    pages -= count;
  }
}

Pools::Counts Pools::Cut(const Counts& wanted, Writer writer, uint64_t spare_bytes) {
  Counts missing = {};
  for (const uint32_t p : largest_first_) {
    const Pool& pool = pools_[p];
    const uint32_t ready = Ready(pool, writer);
    if (ready >= wanted[p]) continue;
    if (pool.stride > 0) Cut(p, wanted[p] - ready + spare_bytes / pool.extent, writer);
    missing[p] = wanted[p] - std::min(wanted[p], Ready(pool, writer));
  }
  return missing;
}

Pools::Counts Pools::Provide(const Counts& wanted, Writer writer) {
  uint64_t room = shared_bytes_;
  for (const Pool& pool : pools_) room -= (pool.used + pool.cached) * pool.extent;
  if (Cut(wanted, writer, room / kRunsOfPages) == Counts{}) return {};
  // Moving the pages that are wanted too is slow, and so left until nothing can be evicted.
  GiveBack(AnyCached() ? wanted : Counts{}, writer);
  return Cut(wanted, writer, 0);
}

void Pools::GiveBack(const Counts& except, Writer writer) {
  for (uint32_t p = 0; p < size(); ++p) {
    Pool& pool = pools_[p];
    for (uint32_t n = pool.stride > 0 ? Ready(pool, writer) : 0; n > except[p]; --n) {
      const auto [page, last_step] = pool.free.front();
      pool.free.pop_front();
      MergeGap(page * pool.stride, {page * pool.stride + pool.extent, last_step});
    }
  }
}

std::optional<uint64_t> Pools::DensestGaps(uint64_t bytes) const {
  std::optional<uint64_t> best;
  uint64_t shortest = kMostMoved * bytes, sum = 0;
  auto first = gaps_.begin();
  for (const auto& [begin, gap] : gaps_) {
    for (sum += gap.end - begin; sum >= bytes; ++first) {
      if (gap.end - first->first < shortest) {
        shortest = gap.end - first->first;
        best = first->first;
      }
      sum -= first->second.end - first->first;
    }
  }
  return best;
}

std::vector<Pools::Move> Pools::Compact(const Counts& wanted, Numbers& numbers) {
  GiveBack({}, Writer::kStep);
  uint64_t bytes = 0;
  std::vector<std::tuple<uint64_t, uint32_t, int32_t*>> pages;
  for (uint32_t p = 0; p < size(); ++p) {
    if (pools_[p].stride == 0) continue;
    bytes += wanted[p] * pools_[p].extent + (wanted[p] > 0 ? pools_[p].stride : 0);
    for (auto& [old, now] : numbers[p]) pages.emplace_back(now * pools_[p].stride, p, &now);
  }
  const std::optional<uint64_t> start = DensestGaps(bytes);
  if (!start.has_value()) return {};
  std::ranges::sort(pages);
  std::vector<Move> moves;
  for (const auto& [from, p, number] : pages) {
    if (from < *start) continue;
    const auto [begin, gap] = *std::prev(gaps_.upper_bound(from));
    if (gap.end - begin >= bytes || from - *start > kMostMoved * bytes) break;
    Pool& pool = pools_[p];
    const uint64_t to = RoundUp(begin, pool.stride);
    if (gap.end != from || to == from) continue;
    RemoveGap(begin);
    AddGap(begin, {.end = to});
    MergeGap(to + pool.extent, {.end = from + pool.extent});
    const Page page = std::exchange(pool[*number], {});
    *number = static_cast<int32_t>(to / pool.stride);
    pool[*number] = page;
    moves.push_back({from, to, pool.page_bytes});
  }
  return moves;
}

Pools::Counts Pools::Used() const {
  Counts used = {};
  for (uint32_t p = 0; p < size(); ++p) used[p] = pools_[p].used;
  return used;
}

Pools::Counts Pools::Missing(const Counts& wanted, const Counts& taken) const {
  uint64_t room = shared_bytes_;
  for (uint32_t p = 0; p < size(); ++p) room -= taken[p] * pools_[p].extent;
  Counts missing = {};
  for (const uint32_t p : largest_first_) {
    const Pool& pool = pools_[p];
    const uint64_t fit = pool.stride > 0 ? room / pool.extent : pool.numbers - 1 - taken[p];
    missing[p] = wanted[p] - std::min<uint64_t>(wanted[p], fit);
    room -= (wanted[p] - missing[p]) * pool.extent;
  }
  return missing;
}

void Pools::Unkeep(uint32_t p, int32_t number) {
  Pool& pool = pools_[p];
  Page& page = pool[number];
  if (--page.keeps > 0 || page.references > 0) return;
  --pool.cached;
  Free(pool, {number, page.last_step});
}

bool Pools::AnyCached() const {
  return std::ranges::any_of(pools_, [](const Pool& pool) { return pool.cached > 0; });
}

void Pools::Report(v1::CacheStatus& status) const {
  for (int p = 0; p < status.pools_size(); ++p) {
    Counts all = {};
    all[p] = pools_[p].numbers;
    v1::PoolStatus& pool = *status.mutable_pools(p);
    pool.set_pages(pools_[p].used + all[p] - MissingBesideUsed(all)[p]);
    pool.set_used_pages(pools_[p].used);
    pool.set_cached_pages(pools_[p].cached);
  }
}

}  // namespace attnprep::service
