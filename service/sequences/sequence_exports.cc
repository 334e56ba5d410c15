// A SequenceTable's part in exports and imports: which pages travel, and holding them meanwhile.
#include <algorithm>
#include <array>
#include <functional>
#include <utility>
#include <vector>

#include "absl/status/status_macros.h"
#include "absl/strings/str_cat.h"
#include "service/sequences/sequence_table.h"

namespace attnprep::service {
namespace {

using kernels::kContextPool;
using kernels::PageEntry;

// The lengths that an exported sequence can go on from, ascending.
std::vector<uint32_t> Lengths(const v1::ExportedSequence& description) {
  std::vector<uint32_t> lengths(description.checkpoints().begin(), description.checkpoints().end());
  lengths.push_back(description.previous_length());
  lengths.push_back(description.length());
  std::ranges::sort(lengths);
  return lengths;
}

// Null if the sequence has no page at `index`.
template <typename Pages>
auto* FindIndex(Pages& pages, uint32_t index) {
  const auto it = std::ranges::lower_bound(pages, index, {}, &SequenceTable::LivePage::index);
  return it != pages.end() && it->index == index ? &*it : nullptr;
}

}  // namespace

absl::StatusOr<SequenceTable::PageSet> SequenceTable::PagesNeeded(
    const v1::ExportedSequence& description) const {
  const std::vector<uint32_t> lengths = Lengths(description);
  if (description.length() > spec_.max_context()) {
    return absl::FailedPreconditionError(absl::StrCat("length is ", description.length(),
                                                      ", but the cache's max_context is ",
                                                      spec_.max_context()));
  }
  const auto& checkpoints = description.checkpoints();
  if (lengths.back() != description.length() ||
      lengths.size() > kMaxCheckpoints + kernels::kStepSlots + 2 ||
      std::ranges::adjacent_find(checkpoints, std::greater_equal()) != checkpoints.end()) {
    return absl::DataLossError("checkpoints and previous_length do not fit the length");
  }
  if (std::cmp_greater(description.token_ids_size(), description.length())) {
    return absl::DataLossError("token_ids are more than the length");
  }
  PageSet held(pools_.size());
  for (size_t p = 0; p < pools_.size(); ++p) {
    const PoolRule& rule = pools_[p].rule();
    uint32_t done = 0;
    for (const uint32_t length : lengths) {
      // Where two lengths need the same page, their tokens in it leave no gap.
      const uint32_t first = std::max(done, p == kContextPool ? 0 : rule.First(length));
      for (uint32_t at = first; at < length;) {
        const uint32_t index = rule.Index(at);
        const uint32_t start = index * rule.page_tokens();
        if (held[p].empty() || held[p].back().index != index) {
          held[p].push_back({.index = index, .page = 0, .first = at - start});
        }
        at = std::min(length, start + rule.page_tokens());
        held[p].back().end = at - start;
      }
      done = length;
    }
  }
  return held;
}

absl::StatusOr<SequenceTable::PageSet> SequenceTable::Hold(uint64_t id,
                                                           v1::ExportedSequence& description) {
  ABSL_ASSIGN_OR_RETURN(const Sequence* sequence, Settled(id));
  std::vector<const ResumePoint*> points = {&sequence->previous, &sequence->committed};
  description.set_key(sequence->key);
  description.set_length(sequence->committed.length);
  description.set_previous_length(sequence->previous.length);
  description.mutable_token_ids()->Assign(TokenIds(id).begin(), TokenIds(id).end());
  for (const auto& [length, point] : sequence->checkpoints) {
    description.add_checkpoints(length);
    points.push_back(&point);
  }
  ABSL_ASSIGN_OR_RETURN(PageSet held, PagesNeeded(description));
  // A later point's page is the earlier one's, or a copy of it with more rows.
  std::ranges::sort(points, {}, &ResumePoint::length);
  for (const ResumePoint* point : points) {
    for (const PageEntry& entry : point->entries) {
      FindIndex(held[entry.pool], entry.index)->page = entry.page;
    }
  }
  for (size_t i = 0; i < sequence->context.size(); ++i) {
    held[kContextPool][i].page = sequence->context[i];
  }
  for (size_t p = 0; p < pools_.size(); ++p) {
    for (const LivePage& live : held[p]) pools_[p].Ref(live.page);
  }
  return held;
}

std::optional<uint64_t> SequenceTable::FindImported(std::string_view key, uint64_t origin) const {
  return Repeated(key, origin | 2);
}

absl::Status SequenceTable::Take(PageSet& pages) {
  std::array<uint32_t, kernels::kMaxPools> wanted = {};
  for (size_t p = 0; p < pools_.size(); ++p) {
    wanted[p] = std::ranges::count(pages[p], 0, &LivePage::page);
  }
  ABSL_RETURN_IF_ERROR(CheckPages(wanted, /*idle=*/true));
  for (size_t p = 0; p < pools_.size(); ++p) {
    for (LivePage& live : pages[p]) {
      if (live.page == 0) {
        live.page = pools_[p].TakeIdle();
      } else {
        pools_[p].Ref(live.page);
      }
    }
  }
  return absl::OkStatus();
}

absl::StatusOr<uint64_t> SequenceTable::Adopt(const v1::ExportedSequence& description,
                                              bool appendable, PageSet& needed) {
  ABSL_RETURN_IF_ERROR(CheckNewKey(description.key()));
  ABSL_RETURN_IF_ERROR(Take(needed));

  std::vector<PageEntry> entries;
  for (uint32_t p = 0; p < pools_.size(); ++p) {
    for (const LivePage& live : needed[p]) {
      entries.push_back({.index = live.index, .pool = p, .page = live.page});
    }
  }
  Sequence& sequence = Add(description.key(), 0);
  sequence.arriving = true;
  sequence.appendable = appendable;
  sequence.scheduled = description.length();
  sequence.token_ids.assign(description.token_ids().begin(), description.token_ids().end());
  sequence.committed = Select(entries, description.length());
  sequence.previous = Select(entries, description.previous_length());
  for (const uint32_t length : description.checkpoints()) {
    sequence.checkpoints.emplace(length, Select(entries, length));
  }
  PagePool& context = pools_[kContextPool];
  for (uint32_t i = 0; i < context.rule().Index(description.length()); ++i) {
    sequence.context.push_back(needed[kContextPool][i].page);
    context.Ref(sequence.context.back());
  }
  return sequence.id;
}

void SequenceTable::Arrived(uint64_t id, uint64_t origin) {
  Sequence* sequence = Lookup(id);
  if (sequence == nullptr) return;
  sequence->arriving = false;
  sequence->appendable = true;
  if (sequence->seen == 0) sequence->origin = origin | 2;
}

void SequenceTable::Restored(uint64_t id, bool owns_tail) {
  Sequence& sequence = sequences_[Row(id)];
  sequence.arriving = false;
  sequence.owns_tail = owns_tail;
}

void SequenceTable::Drop(const PageSet& held) {
  for (size_t p = 0; p < held.size(); ++p) {
    for (const LivePage& live : held[p]) pools_[p].Unref(live.page, last_step_);
  }
}

}  // namespace attnprep::service
