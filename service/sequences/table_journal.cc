// The writing half of TableJournal. table_adoption.cc reads.
#include "service/sequences/table_journal.h"

#include <algorithm>

#include "absl/log/log.h"

namespace attnprep::service {
namespace {

// About 2,500 steps of 256 sequences, which the next service replays in a tenth of a second.
constexpr uint64_t kLogBytes = 8 << 20;

template <typename Range>
std::string_view BytesOf(const Range& elements) {
  return {reinterpret_cast<const char*>(std::data(elements)), std::span(elements).size_bytes()};
}

// One copy, where Assign would convert element by element.
template <typename T>
void CopyNumbers(const T* from, size_t count, google::protobuf::RepeatedField<T>& to) {
  to.Reserve(static_cast<int>(count));
  std::copy_n(from, count, to.AddNAlreadyReserved(static_cast<int>(count)));
}

void DescribePoint(const ResumePoint& point, v1::JournalPoint& out) {
  out.set_length(point.length);
  out.set_entries(BytesOf(point.entries));
}

void DescribeNode(const PrefixTree::Node& node, bool first, v1::JournalNode& out) {
  out.set_id(node.id);
  out.set_page(node.page);
  out.set_resumable(node.resumable);
  out.set_point(BytesOf(node.point));
  out.set_last_use(node.last_use);
  if (!first) return;
  out.set_parent(node.parent != nullptr ? node.parent->id : 0);
  out.set_name(node.name);
  out.set_length(node.length);
  out.set_hash(node.hash);
}

}  // namespace

void TableJournal::Appended(const v1::AppendRequest& request,
                            const SequenceTable::StepDescriptor& step) {
  v1::JournalAppend& out = *record_.add_calls()->mutable_append();
  v1::AppendRequest& rest = *out.mutable_rest();
  *rest.mutable_checkpoints() = request.checkpoints();
  rest.set_pad_tokens(request.pad_tokens());
  rest.set_pad_sequences(request.pad_sequences());
  rest.set_decode_sequences(step.decode_sequences);
  CopyNumbers(request.sequences().data(), request.sequences_size(), *out.mutable_sequences());
  CopyNumbers(request.tokens().data(), request.tokens_size(), *out.mutable_tokens());
  out.mutable_pages()->Reserve(static_cast<int>(table_.wanted_.size()));
  for (const SequenceTable::Wanted& wanted : table_.wanted_) {
    out.add_pages(step.entries[wanted.entry].page);
  }
}

void TableJournal::Committed(const v1::CommitRequest& request, std::string_view objection,
                             std::span<const kernels::StepRun> runs) {
  v1::JournalCommit& out = *record_.add_calls()->mutable_commit();
  if (!objection.empty()) out.set_objection(objection);
  CopyNumbers(request.accepted().data(), request.accepted_size(), *out.mutable_accepted());
  CopyNumbers(request.token_ids().data(), request.token_ids_size(), *out.mutable_token_ids());
  const auto as_described = [](const kernels::StepRun& run, const kernels::StepRequest& asked) {
    return run.start == asked.start && run.tokens == asked.tokens;
  };
  if (!std::ranges::equal(runs, table_.Descriptor(request.step()).requests, as_described)) {
    out.set_runs(BytesOf(runs));
  }
}

void TableJournal::Recorded(const v1::RecordTokensRequest& request) {
  // A sequence that is written as a whole may not exist yet when the calls are made again.
  if (std::ranges::count(rows_, SequenceTable::Row(request.sequence())) > 0) return;
  *record_.add_calls()->mutable_record_tokens() = request;
}

void TableJournal::Describe(uint32_t row, v1::JournalSequence& out) const {
  const SequenceTable::Sequence& sequence = table_.sequences_[row];
  out.set_row(row);
  if (sequence.id == 0) return;
  out.set_id(sequence.id);
  out.set_key(sequence.key);
  out.set_epoch(sequence.epoch);
  out.set_scheduled(sequence.scheduled);
  out.set_head_slot(sequence.head_slot);
  out.set_head_member(sequence.head_member);
  out.set_synced(sequence.synced);
  out.set_owns_tail(sequence.owns_tail);
  out.set_arriving(sequence.arriving);
  out.set_appendable(sequence.appendable);
  out.set_offloaded(sequence.offloaded);
  DescribePoint(sequence.committed, *out.mutable_committed());
  DescribePoint(sequence.previous, *out.mutable_previous());
  for (const auto& [length, point] : sequence.checkpoints) {
    DescribePoint(point, *out.add_checkpoints());
  }
  CopyNumbers(sequence.context.data(), sequence.context.size(), *out.mutable_context());
  const Content& content = sequence.content;
  if (content.salt.has_value()) out.set_salt(*content.salt);
  CopyNumbers(content.token_ids.data(), content.token_ids.size(), *out.mutable_token_ids());
  out.mutable_block_hashes()->Assign(content.block_hashes.begin(), content.block_hashes.end());
  out.set_prompt(sequence.prompt);
  if (sequence.split.has_value()) *out.mutable_split() = *sequence.split;
  for (const auto& pages : sequence.shared) out.add_shared(BytesOf(pages));
  out.set_origin(sequence.origin);
}

v1::JournalRecord TableJournal::Checkpoint() const {
  v1::JournalRecord all;
  v1::JournalCounters& counters = *all.mutable_counters();
  counters.set_serial(table_.serial_);
  counters.set_last_step(table_.last_step_);
  counters.set_last_committed(table_.last_committed_);
  counters.set_failed_steps(table_.failed_steps_);
  for (const SequenceTable::Step& step : table_.steps_) {
    v1::JournalStep& out = *counters.add_steps();
    out.set_header(BytesOf(std::span(&step.descriptor.header, 1)));
    out.set_requests(BytesOf(step.descriptor.requests));
    out.set_entries(BytesOf(step.descriptor.entries));
    out.set_copies(BytesOf(step.descriptor.copies));
    out.set_decode_sequences(step.descriptor.decode_sequences);
    for (const SequenceTable::Member& member : step.members) {
      v1::JournalMember& to = *out.add_members();
      to.set_id(member.id);
      to.set_epoch(member.epoch);
      to.set_first_held(member.first_held);
      to.set_checkpoint(member.checkpoint);
      to.set_at_every_block(member.at_every_block);
      to.set_earlier_slot(member.earlier_slot);
      to.set_earlier_member(member.earlier_member);
    }
    // Until its commit, a slot may still have the outcome of any earlier step.
    const uint64_t number = step.descriptor.header.step;
    if (number == 0 || number > table_.last_committed_) continue;
    out.set_failure(step.failure.message());
    *out.mutable_result() = step.result;
  }
  for (const auto& [key, row] : table_.rows_by_key_) Describe(row, *all.add_sequences());
  table_.prefixes_.ForEach(
      [&](const PrefixTree::Node& node) { DescribeNode(node, /*first=*/true, *all.add_nodes()); });
  if (!moves_.done()) {
    all.set_moves(BytesOf(moves_.all));
    all.set_copies(moves_.copies);
  }
  return all;
}

void TableJournal::BeginMoves(std::span<const Pools::Move> moves) {
  moves_ = {.all = {moves.begin(), moves.end()}};
  Compact();
}

void TableJournal::Copied() {
  record_.set_copies(++moves_.copies);
  Flush();
}

void TableJournal::Flush() {
  if (record_.calls().empty() && record_.copies() == 0 && rows_.empty() && nodes_.empty()) return;
  if (overflowed_) return Forget();
  std::ranges::sort(rows_);
  rows_.erase(std::ranges::unique(rows_).begin(), rows_.end());
  for (const uint32_t row : rows_) Describe(row, *record_.add_sequences());
  for (const auto& [id, node] : nodes_) {
    if (node == nullptr) {
      record_.add_evicted(id);
    } else {
      DescribeNode(*node, id > last_node_, *record_.add_nodes());
    }
  }
  if (!record_.SerializeToString(&bytes_) || !journal_.Append(bytes_, kLogBytes)) return Compact();
  Forget();
}

void TableJournal::Compact() {
  std::string checkpoint;
  overflowed_ = !Checkpoint().SerializeToString(&checkpoint) || !journal_.Reset(checkpoint);
  if (overflowed_) {
    journal_.Clear();
    LOG(ERROR) << "A cache's sequences have outgrown their journal, and would not survive a crash";
  }
  Forget();
}

void TableJournal::Forget() {
  record_.Clear();
  rows_.clear();
  nodes_.clear();
  last_node_ = table_.prefixes_.last_id();
}

}  // namespace attnprep::service
