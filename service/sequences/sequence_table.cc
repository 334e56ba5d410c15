// The life of sequences. Each other sequence_*.cc has one more part of SequenceTable.
#include "service/sequences/sequence_table.h"

#include <algorithm>
#include <utility>

#include "absl/status/status_macros.h"
#include "absl/strings/str_cat.h"
#include "base/text.h"
#include "service/sequences/table_journal.h"

namespace attnprep::service {
namespace {

using kernels::kContextPool;
using kernels::PageEntry;

}  // namespace

SequenceTable::SequenceTable(const v1::Model& model, uint64_t first_serial, Mover mover)
    : spec_(model.spec()),
      mover_(std::move(mover)),
      pools_(model),
      sequences_(spec_.max_sequences()),
      serial_(first_serial) {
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
  if (!sequence->arriving && !sequence->offloaded) return sequence;
  return absl::FailedPreconditionError(
      absl::StrCat("sequence ", Quoted(sequence->key),
                   sequence->offloaded ? " is offloaded; import its own pages first"
                                       : " is still being imported"));
}

absl::StatusOr<SequenceTable::Sequence*> SequenceTable::Changed(uint64_t id) {
  ABSL_ASSIGN_OR_RETURN(Sequence * sequence, Settled(id));
  Changes(*sequence);
  return sequence;
}

void SequenceTable::Changes(const Sequence& sequence) {
  if (journal_ != nullptr) journal_->Changes(&sequence - sequences_.data());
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
  Changes(sequences_[row]);
  return sequences_[row] = {.id = ++serial_ << 16 | row, .key = std::string(key), .origin = origin};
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
  description.set_offloaded(sequence.offloaded);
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
    pools_.Unref(kContextPool, sequence.context.back());
  }
  sequence.synced = std::min(sequence.synced, pages);
}

void SequenceTable::VoidSteps(Sequence& sequence) const {
  ++sequence.epoch;
  sequence.scheduled = sequence.committed.length;
  CutContent(sequence, sequence.scheduled);
}

bool SequenceTable::HasTokens() const {
  return std::ranges::any_of(rows_by_key_, [&](const auto& entry) {
    return sequences_[entry.second].committed.length > 0;
  });
}

void SequenceTable::ForPages(Sequence& sequence,
                             absl::FunctionRef<void(uint32_t, int32_t&)> visit) {
  const auto of_point = [&](ResumePoint& point) {
    for (PageEntry& entry : point.entries) visit(entry.pool, entry.page);
  };
  for (int32_t& page : sequence.context) visit(kContextPool, page);
  of_point(sequence.committed);
  of_point(sequence.previous);
  for (auto& [length, point] : sequence.checkpoints) of_point(point);
  for (uint32_t p = 0; p < sequence.shared.size(); ++p) {
    for (LivePage& live : sequence.shared[p]) visit(p, live.page);
  }
}

// The points keep their lengths.
void SequenceTable::DropPages(Sequence& sequence) {
  Shorten(sequence, 0);
  ForPages(sequence, [this](uint32_t pool, int32_t page) { pools_.Unref(pool, page); });
  sequence.committed.entries.clear();
  sequence.previous.entries.clear();
  for (auto& [length, point] : sequence.checkpoints) point.entries.clear();
  sequence.shared.clear();
}

bool SequenceTable::Release(uint64_t id) {
  Sequence* sequence = Lookup(id);
  if (sequence == nullptr) return false;
  Changes(*sequence);
  Retire(*sequence);
  DropPages(*sequence);
  rows_by_key_.erase(sequence->key);
  *sequence = {};
  free_rows_.push_back(Row(id));
  return true;
}

SequenceTable::Ranges SequenceTable::Needed(uint32_t length) const {
  Ranges ranges = {};
  for (uint32_t p = 0; p < pools_.size(); ++p) ranges[p] = pools_.rule(p).Needed(length);
  return ranges;
}

ResumePoint SequenceTable::Select(std::span<const PageEntry> entries, uint32_t length) {
  const Ranges needed = Needed(length);
  ResumePoint point = {.length = length};
  for (const PageEntry& entry : entries) {
    if (!needed[entry.pool].Contains(entry.index)) continue;
    point.entries.push_back(entry);
    pools_.Ref(entry.pool, entry.page);
  }
  return point;
}

absl::StatusOr<ResumePoint> SequenceTable::ResumePointAt(const Sequence& sequence,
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
    const uint32_t index = length / Block();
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
  // The same in every process, since the request may be repeated to the next service.
  const uint64_t origin =
      (id * 0x9E3779B97F4A7C15 + (uint64_t{length.value_or(UINT32_MAX)} << 2)) | 2;
  if (const auto child = Repeated(key, origin)) return *child;
  ABSL_ASSIGN_OR_RETURN(const Sequence* parent, Settled(id));
  ABSL_RETURN_IF_ERROR(CheckNewKey(key));
  ABSL_ASSIGN_OR_RETURN(ResumePoint point,
                        ResumePointAt(*parent, length.value_or(parent->committed.length)));

  Sequence& child = Add(key, origin);
  child.owns_tail = false;
  child.scheduled = point.length;
  child.context.assign(parent->context.begin(), parent->context.begin() + point.length / Block());
  for (const int32_t page : child.context) pools_.Ref(kContextPool, page);
  child.content = parent->content;
  CutContent(child, point.length);
  child.committed = std::move(point);
  Publish(child);
  return child.id;
}

absl::Status SequenceTable::Truncate(uint64_t id, uint32_t length) {
  ABSL_ASSIGN_OR_RETURN(Sequence * sequence, Changed(id));
  if (length != sequence->committed.length) {
    ABSL_ASSIGN_OR_RETURN(ResumePoint point, ResumePointAt(*sequence, length));
    prefixes_.Leave(sequence->tip);
    Shorten(*sequence, length / Block());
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
    sequence->split.reset();
  }
  sequence->prompt = 0;
  VoidSteps(*sequence);
  Publish(*sequence);
  return absl::OkStatus();
}

absl::Status SequenceTable::Pin(uint64_t id, uint32_t length) {
  ABSL_ASSIGN_OR_RETURN(Sequence * sequence, Changed(id));
  if (length == 0 || sequence->checkpoints.contains(length)) return absl::OkStatus();
  if (sequence->checkpoints.size() >= kMaxCheckpoints) {
    return absl::ResourceExhaustedError(
        absl::StrCat("the sequence has ", kMaxCheckpoints, " checkpoints, which is the limit"));
  }
  ABSL_ASSIGN_OR_RETURN(ResumePoint point, ResumePointAt(*sequence, length));
  sequence->checkpoints.emplace(length, std::move(point));
  sequence->split.reset();
  return absl::OkStatus();
}

absl::Status SequenceTable::Unpin(uint64_t id, uint32_t length) {
  ABSL_ASSIGN_OR_RETURN(Sequence * sequence, Changed(id));
  if (auto node = sequence->checkpoints.extract(length)) {
    Clear(node.mapped());
    sequence->split.reset();
  }
  return absl::OkStatus();
}

void SequenceTable::Report(v1::CacheStatus& status) const {
  pools_.Report(status);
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
