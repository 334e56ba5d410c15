// A SequenceTable's part in exports and imports: which pages travel, and holding them meanwhile.
#include <algorithm>
#include <array>
#include <functional>
#include <random>
#include <utility>
#include <vector>

#include "absl/container/flat_hash_map.h"
#include "absl/status/status_macros.h"
#include "absl/strings/str_cat.h"
#include "base/text.h"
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

// Leaves the shared pages, or the sequence's `own`. False if the split is of other pages.
bool KeepPart(const v1::PageSplit& split, bool own, SequenceTable::PageSet& pages) {
  int next = 0;
  for (auto& pool : pages) {
    std::vector<SequenceTable::LivePage> kept;
    for (const SequenceTable::LivePage& live : pool) {
      if (next == split.shared_size()) return false;
      if (split.shared(next++) != own) kept.push_back(live);
    }
    pool = std::move(kept);
  }
  return next == split.shared_size();
}

// Moves the shared ones out of `pages`, which the split is of.
SequenceTable::PageSet TakeShared(const v1::PageSplit& split, SequenceTable::PageSet& pages) {
  SequenceTable::PageSet shared = pages;
  KeepPart(split, /*own=*/false, shared);
  KeepPart(split, /*own=*/true, pages);
  return shared;
}

Content ContentOf(const v1::ExportedSequence& description) {
  return {description.has_salt() ? std::optional(description.salt()) : std::nullopt,
          {description.token_ids().begin(), description.token_ids().end()},
          {description.block_hashes().begin(), description.block_hashes().end()}};
}

}  // namespace

absl::StatusOr<SequenceTable::PageSet> SequenceTable::PagesNeeded(
    const v1::ExportedSequence& description, bool own) const {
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
  if (const absl::Status status = CheckContent(ContentOf(description), description.length());
      !status.ok()) {
    return absl::DataLossError(status.message());
  }
  PageSet held(pools_.size());
  for (uint32_t p = 0; p < pools_.size(); ++p) {
    const PoolRule& rule = pools_.rule(p);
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
  if (description.has_split() && !KeepPart(description.split(), own, held)) {
    return absl::DataLossError("split does not fit the length");
  }
  return held;
}

absl::StatusOr<SequenceTable::PageSet> SequenceTable::Hold(uint64_t id,
                                                           v1::ExportedSequence& description) {
  const Sequence* sequence = Lookup(id);
  if (sequence == nullptr || sequence->arriving) return Settled(id).status();
  std::vector<const ResumePoint*> points = {&sequence->previous, &sequence->committed};
  description.set_key(sequence->key);
  description.set_length(sequence->committed.length);
  description.set_previous_length(sequence->previous.length);
  const Content content = CommittedContent(id);
  if (content.salt.has_value()) description.set_salt(*content.salt);
  description.mutable_token_ids()->Assign(content.token_ids.begin(), content.token_ids.end());
  description.mutable_block_hashes()->Assign(content.block_hashes.begin(),
                                             content.block_hashes.end());
  for (const auto& [length, point] : sequence->checkpoints) {
    description.add_checkpoints(length);
    points.push_back(&point);
  }
  if (sequence->offloaded) *description.mutable_split() = *sequence->split;
  ABSL_ASSIGN_OR_RETURN(PageSet held,
                        sequence->offloaded ? sequence->shared : PagesNeeded(description));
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
  for (uint32_t p = 0; p < pools_.size(); ++p) {
    for (const LivePage& live : held[p]) pools_.Ref(p, live.page);
  }
  return held;
}

absl::StatusOr<SequenceTable::PageSet> SequenceTable::HoldOwn(uint64_t id,
                                                              v1::ExportedSequence& description) {
  ABSL_ASSIGN_OR_RETURN(Sequence * sequence, Changed(id));
  if (sequence->scheduled != sequence->committed.length) {
    return absl::FailedPreconditionError(
        absl::StrCat("sequence ", Quoted(sequence->key), " has uncommitted steps"));
  }
  ABSL_ASSIGN_OR_RETURN(PageSet own, Hold(id, description));
  if (!sequence->split.has_value()) {
    // Its references to each page, other than those of `own`.
    absl::flat_hash_map<std::pair<uint32_t, int32_t>, uint32_t> references;
    ForPages(*sequence, [&](uint32_t pool, int32_t page) { ++references[{pool, page}]; });
    v1::PageSplit& split = sequence->split.emplace();
    std::random_device random;
    split.set_id(uint64_t{random()} << 32 | random());
    for (uint32_t p = 0; p < pools_.size(); ++p) {
      for (const LivePage& live : own[p]) {
        split.add_shared(pools_.references(p, live.page) > references[{p, live.page}] + 1);
      }
    }
  }
  *description.mutable_split() = *sequence->split;
  Drop(TakeShared(*sequence->split, own));
  return own;
}

absl::Status SequenceTable::Offload(uint64_t id) {
  if (Contains(id) && Lookup(id)->offloaded) return absl::OkStatus();
  ABSL_ASSIGN_OR_RETURN(Sequence * sequence, Changed(id));
  if (!sequence->split.has_value()) {
    return absl::FailedPreconditionError(absl::StrCat(
        "sequence ", Quoted(sequence->key), " has not been exported with own_pages as it is now"));
  }
  v1::ExportedSequence description;
  ABSL_ASSIGN_OR_RETURN(PageSet own, Hold(id, description));
  PageSet shared = TakeShared(*sequence->split, own);
  prefixes_.Leave(sequence->tip);
  DropPages(*sequence);
  Drop(own);
  sequence->shared = std::move(shared);
  sequence->offloaded = true;
  sequence->origin = 0;
  sequence->seen = 0;
  return absl::OkStatus();
}

absl::StatusOr<uint64_t> SequenceTable::FindOffloaded(
    const v1::ExportedSequence& description) const {
  if (const auto id = Find(description.key()); id.ok()) {
    const Sequence& sequence = sequences_[Row(*id)];
    const v1::Sequence now = Describe(*id);
    if (sequence.offloaded &&
        sequence.split->SerializeAsString() == description.split().SerializeAsString() &&
        now.length() == description.length() &&
        now.previous_length() == description.previous_length() &&
        std::ranges::equal(now.checkpoints(), description.checkpoints())) {
      return id;
    }
  }
  return absl::FailedPreconditionError(
      absl::StrCat("the export has only the own pages of ", Quoted(description.key()),
                   ", and that sequence is not offloaded here as it was then"));
}

absl::Status SequenceTable::Return(const v1::ExportedSequence& description, const PageSet& own) {
  ABSL_ASSIGN_OR_RETURN(const uint64_t id, FindOffloaded(description));
  Sequence& sequence = *Lookup(id);
  Changes(sequence);
  PageSet all(pools_.size());
  for (uint32_t p = 0; p < pools_.size(); ++p) {
    std::ranges::merge(own[p], sequence.shared[p], std::back_inserter(all[p]), {}, &LivePage::index,
                       &LivePage::index);
  }
  GivePages(sequence, description, all);
  Drop(std::exchange(sequence.shared, {}));
  sequence.offloaded = false;
  sequence.split.reset();
  return absl::OkStatus();
}

std::optional<uint64_t> SequenceTable::FindImported(std::string_view key, uint64_t origin) const {
  return Repeated(key, origin | 2);
}

absl::Status SequenceTable::Take(PageSet& pages) {
  Pools::Counts wanted = {};
  for (uint32_t p = 0; p < pools_.size(); ++p) {
    wanted[p] = std::ranges::count(pages[p], 0, &LivePage::page);
  }
  ABSL_RETURN_IF_ERROR(Reserve(wanted, Pools::Writer::kOther));
  for (uint32_t p = 0; p < pools_.size(); ++p) {
    for (LivePage& live : pages[p]) {
      if (live.page == 0) {
        live.page = pools_.Take(p, Pools::Writer::kOther);
      } else {
        pools_.Ref(p, live.page);
      }
    }
  }
  return absl::OkStatus();
}

void SequenceTable::GivePages(Sequence& sequence, const v1::ExportedSequence& description,
                              const PageSet& pages) {
  std::vector<PageEntry> entries;
  for (uint32_t p = 0; p < pages.size(); ++p) {
    for (const LivePage& live : pages[p]) {
      entries.push_back({.index = live.index, .pool = p, .page = live.page});
      if (p != kContextPool || live.index >= description.length() / Block()) continue;
      sequence.context.push_back(live.page);
      pools_.Ref(p, live.page);
    }
  }
  sequence.committed = Select(entries, description.length());
  sequence.previous = Select(entries, description.previous_length());
  for (const uint32_t length : description.checkpoints()) {
    sequence.checkpoints[length] = Select(entries, length);
  }
}

absl::StatusOr<uint64_t> SequenceTable::Adopt(const v1::ExportedSequence& description,
                                              bool appendable, PageSet& needed) {
  ABSL_RETURN_IF_ERROR(CheckNewKey(description.key()));
  ABSL_RETURN_IF_ERROR(Take(needed));
  Sequence& sequence = Add(description.key(), 0);
  sequence.arriving = true;
  sequence.appendable = appendable;
  sequence.scheduled = description.length();
  sequence.content = ContentOf(description);
  sequence.offloaded = description.has_split();
  GivePages(sequence, description, sequence.offloaded ? PageSet() : needed);
  if (sequence.offloaded) {
    sequence.split = description.split();
    ABSL_RETURN_IF_ERROR(Take(sequence.shared = needed));  // They all have numbers now.
  }
  return sequence.id;
}

void SequenceTable::Arrived(uint64_t id, uint64_t origin) {
  Sequence* sequence = Lookup(id);
  if (sequence == nullptr) return;
  Changes(*sequence);
  sequence->arriving = false;
  sequence->appendable = true;
  if (sequence->seen == 0) sequence->origin = origin | 2;
  Publish(*sequence);
}

void SequenceTable::Restored(uint64_t id, bool owns_tail) {
  Sequence& sequence = sequences_[Row(id)];
  Changes(sequence);
  sequence.arriving = false;
  sequence.owns_tail = owns_tail;
  Publish(sequence);
}

void SequenceTable::Drop(const PageSet& held) {
  for (uint32_t p = 0; p < held.size(); ++p) {
    for (const LivePage& live : held[p]) pools_.Unref(p, live.page);
  }
}

}  // namespace attnprep::service
