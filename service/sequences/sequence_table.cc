// The life of sequences. sequence_steps.cc has the steps, and sequence_exports.cc the transfers.
#include "service/sequences/sequence_table.h"

#include <algorithm>
#include <utility>

#include "absl/hash/hash.h"
#include "absl/status/status_macros.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "base/text.h"

namespace attnprep::service {
namespace {

using kernels::kContextPool;
using kernels::PageEntry;

constexpr uint64_t kCreated = 1;  // The origin of a sequence from Create. 0 matches no request.

// Not RESOURCE_EXHAUSTED, which tells a scheduler to wait for pages.
absl::Status NeverFits(std::string_view what, uint32_t pages, const PagePool& pool) {
  return absl::OutOfRangeError(absl::StrCat(
      what, " ", pages, " pages of pool \"", pool.name(), "\", which has ", pool.capacity(),
      " in all, so it can never fit; create the cache with a larger budget_bytes"));
}

}  // namespace

SequenceTable::SequenceTable(const v1::Model& model, uint64_t first_serial)
    : spec_(model.spec()), sequences_(spec_.max_sequences()), serial_(first_serial) {
  for (const v1::Pool& pool : model.pools()) {
    pools_.emplace_back(pool.name(), PoolRule::Of(pool), pool.state(), pool.pages());
  }
  for (uint32_t row = sequences_.size(); row-- > 0;) free_rows_.push_back(row);
}

absl::Status SequenceTable::Unknown(std::string_view field, uint64_t id) {
  return absl::NotFoundError(
      absl::StrCat(field, " is ", id,
                   ", which is no sequence of this cache; it was released, or is from before a "
                   "restart, after which sequences are found by key"));
}

absl::StatusOr<SequenceTable::Sequence*> SequenceTable::Settled(uint64_t id) {
  Sequence* sequence = Lookup(id);
  if (sequence == nullptr) return Unknown("sequence", id);
  if (!sequence->arriving) return sequence;
  return absl::FailedPreconditionError(
      absl::StrCat("sequence ", Quoted(sequence->key), " is still being imported"));
}

std::optional<uint64_t> SequenceTable::Repeated(std::string_view key, uint64_t origin) const {
  const auto it = rows_by_key_.find(key);
  if (it == rows_by_key_.end() || sequences_[it->second].origin != origin) return std::nullopt;
  return sequences_[it->second].id;
}

absl::Status SequenceTable::CheckNewKey(std::string_view key) const {
  if (key.empty() || key.size() > kMaxKeyBytes) {
    return absl::InvalidArgumentError(
        absl::StrCat("key has ", key.size(), " bytes, but must have 1 to ", kMaxKeyBytes));
  }
  if (rows_by_key_.contains(key)) {
    return absl::AlreadyExistsError(absl::StrCat("key ", Quoted(key), " names a sequence already"));
  }
  if (free_rows_.empty()) {
    return absl::ResourceExhaustedError(
        absl::StrCat("the cache has ", sequences_.size(),
                     " sequences, which is its max_sequences; release one"));
  }
  return absl::OkStatus();
}

SequenceTable::Sequence& SequenceTable::Add(std::string_view key, uint64_t origin) {
  const uint32_t row = free_rows_.back();
  free_rows_.pop_back();
  rows_by_key_.emplace(key, row);
  return sequences_[row] = {.id = ++serial_ << 16 | row, .key = std::string(key), .origin = origin};
}

absl::StatusOr<uint64_t> SequenceTable::Create(std::string_view key) {
  if (const auto id = Repeated(key, kCreated)) return *id;
  ABSL_RETURN_IF_ERROR(CheckNewKey(key));
  return Add(key, kCreated).id;
}

absl::StatusOr<uint64_t> SequenceTable::Find(std::string_view key) const {
  const auto it = rows_by_key_.find(key);
  if (it != rows_by_key_.end()) return sequences_[it->second].id;
  return absl::NotFoundError(absl::StrCat("key ", Quoted(key), " names no sequence"));
}

v1::Sequence SequenceTable::Describe(uint64_t id) const {
  const Sequence& sequence = sequences_[Row(id)];
  v1::Sequence description;
  description.set_id(id);
  description.set_key(sequence.key);
  description.set_length(sequence.committed.length);
  description.set_scheduled_length(sequence.scheduled);
  description.set_previous_length(sequence.previous.length);
  for (const auto& [length, point] : sequence.checkpoints) description.add_checkpoints(length);
  description.set_arriving(sequence.arriving);
  return description;
}

v1::ListSequencesResponse SequenceTable::List(std::string_view after_key, int limit) const {
  v1::ListSequencesResponse response;
  auto it = rows_by_key_.upper_bound(after_key);
  for (; it != rows_by_key_.end() && response.sequences_size() < limit; ++it) {
    *response.add_sequences() = Describe(sequences_[it->second].id);
  }
  response.set_more(it != rows_by_key_.end());
  return response;
}

void SequenceTable::Clear(ResumePoint& point) {
  for (const PageEntry& entry : point.entries) Unref(entry);
  point.length = 0;
  point.entries.resize(0);  // Unlike clear, this keeps the memory.
}

void SequenceTable::Shorten(Sequence& sequence, uint32_t pages) {
  for (; sequence.context.size() > pages; sequence.context.pop_back()) {
    pools_[kContextPool].Unref(sequence.context.back(), last_step_);
  }
  sequence.synced = std::min(sequence.synced, pages);
}

void SequenceTable::VoidSteps(Sequence& sequence) {
  ++sequence.epoch;
  sequence.scheduled = sequence.committed.length;
  if (sequence.token_ids.size() > sequence.scheduled) sequence.token_ids.resize(sequence.scheduled);
}

absl::Status SequenceTable::RecordTokens(const v1::RecordTokensRequest& request) {
  ABSL_ASSIGN_OR_RETURN(Sequence * sequence, Settled(request.sequence()));
  std::vector<uint32_t>& ids = sequence->token_ids;
  const uint64_t end = uint64_t{request.start()} + request.token_ids_size();
  if (request.start() > ids.size() || end > sequence->scheduled) {
    return absl::OutOfRangeError(absl::StrCat("token_ids are for the positions from ",
                                              request.start(), " to below ", end,
                                              ", but the sequence has ", sequence->scheduled,
                                              " tokens, of which ", ids.size(), " are recorded"));
  }
  ids.resize(std::max<uint64_t>(ids.size(), end));
  std::ranges::copy(request.token_ids(), ids.begin() + request.start());
  return absl::OkStatus();
}

std::span<const uint32_t> SequenceTable::TokenIds(uint64_t id) const {
  const Sequence& sequence = sequences_[Row(id)];
  return {sequence.token_ids.data(),
          std::min<size_t>(sequence.token_ids.size(), sequence.committed.length)};
}

bool SequenceTable::HasTokens() const {
  return std::ranges::any_of(rows_by_key_, [&](const auto& entry) {
    return sequences_[entry.second].committed.length > 0;
  });
}

bool SequenceTable::Release(uint64_t id) {
  Sequence* sequence = Lookup(id);
  if (sequence == nullptr) return false;
  Shorten(*sequence, 0);
  Clear(sequence->committed);
  Clear(sequence->previous);
  for (auto& [length, point] : sequence->checkpoints) Clear(point);
  rows_by_key_.erase(sequence->key);
  *sequence = {};
  free_rows_.push_back(Row(id));
  return true;
}

SequenceTable::Ranges SequenceTable::Needed(uint32_t length) const {
  Ranges ranges = {};
  for (size_t p = 0; p < pools_.size(); ++p) ranges[p] = pools_[p].rule().Needed(length);
  return ranges;
}

SequenceTable::ResumePoint SequenceTable::Select(std::span<const PageEntry> entries,
                                                 uint32_t length) {
  const Ranges needed = Needed(length);
  ResumePoint point = {.length = length};
  for (const PageEntry& entry : entries) {
    if (!needed[entry.pool].Contains(entry.index)) continue;
    point.entries.push_back(entry);
    pools_[entry.pool].Ref(entry.page);
  }
  return point;
}

absl::StatusOr<SequenceTable::ResumePoint> SequenceTable::ResumePointAt(const Sequence& sequence,
                                                                        uint32_t length) {
  const ResumePoint& committed = sequence.committed;
  if (length > committed.length) {
    return absl::OutOfRangeError(absl::StrCat("length is ", length, ", but the sequence has ",
                                              committed.length, " committed tokens"));
  }
  const ResumePoint start;
  const ResumePoint* below = &start;
  const ResumePoint* above = &committed;
  const auto consider = [&](const ResumePoint& point) {
    if (point.length <= length && point.length > below->length) below = &point;
    if (point.length > length && point.length < above->length) above = &point;
  };
  consider(committed);
  consider(sequence.previous);
  for (const auto& [at, point] : sequence.checkpoints) consider(point);
  if (below->length == length) return Select(below->entries, length);

  if (pools_.size() == 1) {
    const uint32_t index = pools_[kContextPool].rule().Index(length);
    if (index == sequence.context.size()) return Select(committed.entries, length);
    const PageEntry entry = {.index = index, .pool = kContextPool, .page = sequence.context[index]};
    return Select({&entry, 1}, length);
  }
  return absl::FailedPreconditionError(absl::StrCat(
      "length is ", length,
      ", where the window and state are gone; the nearest length that works "
      "is ",
      below->length, ", or going up ", above->length, "; pin a checkpoint to keep others"));
}

absl::StatusOr<uint64_t> SequenceTable::Fork(uint64_t id, std::string_view key,
                                             std::optional<uint32_t> length) {
  const uint64_t origin = absl::HashOf(id, length) | 2;
  if (const auto child = Repeated(key, origin)) return *child;
  ABSL_ASSIGN_OR_RETURN(const Sequence* parent, Settled(id));
  ABSL_RETURN_IF_ERROR(CheckNewKey(key));
  ABSL_ASSIGN_OR_RETURN(ResumePoint point,
                        ResumePointAt(*parent, length.value_or(parent->committed.length)));

  Sequence& child = Add(key, origin);
  child.owns_tail = false;
  child.scheduled = point.length;
  PagePool& context = pools_[kContextPool];
  child.context.assign(parent->context.begin(),
                       parent->context.begin() + context.rule().Index(point.length));
  for (const int32_t page : child.context) context.Ref(page);
  const std::span<const uint32_t> ids = TokenIds(id);
  child.token_ids.assign(ids.begin(), ids.begin() + std::min<size_t>(ids.size(), point.length));
  child.committed = std::move(point);
  return child.id;
}

absl::Status SequenceTable::Truncate(uint64_t id, uint32_t length) {
  ABSL_ASSIGN_OR_RETURN(Sequence * sequence, Settled(id));
  if (length != sequence->committed.length) {
    ABSL_ASSIGN_OR_RETURN(ResumePoint point, ResumePointAt(*sequence, length));
    Shorten(*sequence, pools_[kContextPool].rule().Index(length));
    Clear(sequence->committed);
    Clear(sequence->previous);
    auto& checkpoints = sequence->checkpoints;
    for (auto it = checkpoints.upper_bound(length); it != checkpoints.end();) {
      Clear(it->second);
      it = checkpoints.erase(it);
    }
    sequence->committed = std::move(point);
    sequence->owns_tail = false;  // A fork may have the rows that follow.
    sequence->origin = 0;
  }
  VoidSteps(*sequence);
  return absl::OkStatus();
}

absl::Status SequenceTable::Pin(uint64_t id, uint32_t length) {
  ABSL_ASSIGN_OR_RETURN(Sequence * sequence, Settled(id));
  if (length == 0 || sequence->checkpoints.contains(length)) return absl::OkStatus();
  if (sequence->checkpoints.size() >= kMaxCheckpoints) {
    return absl::ResourceExhaustedError(
        absl::StrCat("the sequence has ", kMaxCheckpoints, " checkpoints, which is the limit"));
  }
  ABSL_ASSIGN_OR_RETURN(ResumePoint point, ResumePointAt(*sequence, length));
  sequence->checkpoints.emplace(length, std::move(point));
  return absl::OkStatus();
}

absl::Status SequenceTable::Unpin(uint64_t id, uint32_t length) {
  ABSL_ASSIGN_OR_RETURN(Sequence * sequence, Settled(id));
  if (auto node = sequence->checkpoints.extract(length)) Clear(node.mapped());
  return absl::OkStatus();
}

absl::Status SequenceTable::CheckPages(const std::array<uint32_t, kernels::kMaxPools>& wanted,
                                       bool idle) const {
  std::vector<std::string> problems;
  for (size_t p = 0; p < pools_.size(); ++p) {
    const uint32_t free = idle ? pools_[p].idle(last_committed_) : pools_[p].free();
    if (wanted[p] <= free) continue;
    if (wanted[p] > pools_[p].capacity()) return NeverFits("this takes", wanted[p], pools_[p]);
    problems.push_back(absl::StrCat("pool \"", pools_[p].name(), "\" is missing ", wanted[p] - free,
                                    " (needs ", wanted[p], ", has ", free, " free of ",
                                    pools_[p].capacity(), ")"));
  }
  if (problems.empty()) return absl::OkStatus();
  return absl::ResourceExhaustedError(
      absl::StrCat("out of pages: ", absl::StrJoin(problems, "; ")));
}

absl::Status SequenceTable::CheckStepPages(const StepDescriptor& descriptor) const {
  std::array<uint32_t, kernels::kMaxPools> counts = {};
  for (const Wanted& wanted : wanted_) ++counts[descriptor.entries[wanted.entry].pool];
  absl::Status status = CheckPages(counts, /*idle=*/false);
  if (!absl::IsResourceExhausted(status)) return status;
  const PagePool& context = pools_[kContextPool];
  for (const kernels::StepRequest& request : descriptor.requests) {
    const Sequence& sequence = sequences_[request.row];
    // Until its next commit, a sequence that has to copy its last page holds both.
    const bool twice = !sequence.owns_tail && request.start == sequence.committed.length &&
                       request.start % context.rule().page_tokens() != 0;
    const uint32_t end = request.start + request.tokens;
    const uint32_t pages = context.rule().Pages(end) + (twice ? 1 : 0);
    if (pages <= context.capacity()) continue;
    return NeverFits(absl::StrCat("at ", end, " tokens, ", Quoted(sequence.key), " takes"), pages,
                     context);
  }
  return status;
}

void SequenceTable::Report(v1::CacheStatus& status) const {
  for (int p = 0; p < status.pools_size(); ++p) {
    status.mutable_pools(p)->set_pages(pools_[p].capacity());
    status.mutable_pools(p)->set_used_pages(pools_[p].capacity() - pools_[p].free());
  }
  status.set_managed(true);
  status.set_sequences(rows_by_key_.size());
  for (const auto& [key, row] : rows_by_key_) {
    status.set_tokens(status.tokens() + sequences_[row].committed.length);
    status.set_checkpoints(status.checkpoints() + sequences_[row].checkpoints.size());
  }
  status.set_uncommitted_steps(last_step_ - last_committed_);
  status.set_next_step(last_step_ + 1);
  status.set_committed_steps(last_committed_ - failed_steps_);
  status.set_failed_steps(failed_steps_);
}

}  // namespace attnprep::service
