// Scheduling a SequenceTable's steps. With the commits, this is the path that runs for every token.
#include <algorithm>
#include <utility>

#include "absl/status/status_macros.h"
#include "absl/strings/str_cat.h"
#include "base/text.h"
#include "service/sequences/sequence_table.h"
#include "service/sequences/table_journal.h"

namespace attnprep::service {
namespace {

using kernels::kContextPool;
using kernels::PageEntry;
using kernels::StepRequest;

// A ticket is a step's number, plus this for each step of that number that was cancelled.
constexpr uint64_t kAttempt = uint64_t{1} << 40;

absl::Status CheckCount(std::string_view field, int count, int sequences) {
  if (count == sequences) return absl::OkStatus();
  return absl::InvalidArgumentError(
      absl::StrCat(field, " has ", count, " entries, but the step has ", sequences, " sequences"));
}

uint32_t CheckpointOf(const v1::AppendRequest& request, int i) {
  return request.checkpoints().empty() ? 0 : request.checkpoints(i);
}

}  // namespace

std::span<const PageEntry> SequenceTable::HeldBy(const Step& step, uint32_t member) {
  const StepRequest& request = step.descriptor.requests[member];
  const PageEntry* entries = step.descriptor.entries.data();
  return {entries + step.members[member].first_held,
          entries + request.first_entry + request.entries};
}

absl::Status SequenceTable::CheckBatch(const v1::AppendRequest& request) const {
  ABSL_RETURN_IF_ERROR(CheckCount("tokens", request.tokens_size(), request.sequences_size()));
  if (!request.checkpoints().empty()) {
    ABSL_RETURN_IF_ERROR(
        CheckCount("checkpoints", request.checkpoints_size(), request.sequences_size()));
  }
  if (std::cmp_greater(request.decode_sequences(), request.sequences_size())) {
    return absl::InvalidArgumentError(
        absl::StrCat("decode_sequences is ", request.decode_sequences(), ", but the step has ",
                     request.sequences_size()));
  }
  const uint32_t sequences = std::max<uint32_t>(request.sequences_size(), request.pad_sequences());
  if (sequences > spec_.max_step_sequences()) {
    return absl::InvalidArgumentError(absl::StrCat("the step has ", sequences,
                                                   " sequences with padding, but the cache's "
                                                   "max_step_sequences is ",
                                                   spec_.max_step_sequences()));
  }
  uint64_t tokens = 0;
  for (const uint32_t n : request.tokens()) tokens += n;
  tokens = std::max<uint64_t>(tokens, request.pad_tokens());
  if (tokens > spec_.max_step_tokens()) {
    return absl::InvalidArgumentError(absl::StrCat("the step has ", tokens,
                                                   " tokens with padding, but the cache's "
                                                   "max_step_tokens is ",
                                                   spec_.max_step_tokens()));
  }
  return absl::OkStatus();
}

absl::Status SequenceTable::CheckMember(const v1::AppendRequest& request, int i,
                                        const Sequence* sequence) const {
  const auto field = [i](std::string_view name) { return absl::StrCat(name, "[", i, "]"); };
  if (sequence == nullptr) return Unknown(field("sequences"), request.sequences(i));
  if (sequence->seen == appends_) {
    return absl::InvalidArgumentError(
        absl::StrCat(field("sequences"), " names ", Quoted(sequence->key), " a second time"));
  }
  if (!sequence->appendable || sequence->offloaded) {
    return absl::FailedPreconditionError(
        absl::StrCat(field("sequences"), " names ", Quoted(sequence->key), ", which is ",
                     sequence->offloaded ? "offloaded" : "still being imported"));
  }
  const uint32_t end = sequence->scheduled + request.tokens(i);
  if (request.tokens(i) == 0) {
    return absl::InvalidArgumentError(
        absl::StrCat(field("tokens"), " is 0; leave the sequence out of the step"));
  }
  if (end > spec_.max_context()) {
    return absl::OutOfRangeError(absl::StrCat(field("tokens"), " takes the sequence to ", end,
                                              ", but the cache's max_context is ",
                                              spec_.max_context()));
  }
  const uint32_t checkpoint = CheckpointOf(request, i);
  if (checkpoint == 0) return absl::OkStatus();
  const uint32_t block = Block();
  if (checkpoint % block != 0 || checkpoint <= sequence->scheduled || checkpoint > end) {
    return absl::InvalidArgumentError(absl::StrCat(field("checkpoints"), " is ", checkpoint,
                                                   ", but must be a multiple of ", block, " from ",
                                                   sequence->scheduled + 1, " to ", end));
  }
  if (sequence->checkpoints.size() >= kMaxCheckpoints) {
    return absl::ResourceExhaustedError(absl::StrCat(
        field("checkpoints"), " would pass the limit of ", kMaxCheckpoints, " for a sequence"));
  }
  return absl::OkStatus();
}

// Where the sequence ends if its uncommitted steps keep one token each of their drafts.
uint32_t SequenceTable::LeastStart(const Sequence& sequence) const {
  if (sequence.scheduled == sequence.committed.length) return sequence.scheduled;
  const StepRequest& head = steps_[sequence.head_slot].descriptor.requests[sequence.head_member];
  if (head.tokens > std::max(spec_.max_draft_tokens(), 1U)) return sequence.scheduled;
  return std::max(head.least, sequence.committed.length) + 1;
}

// State at each block's end is only for later lookups, so a step takes little of a pool for it.
bool SequenceTable::KeepsEveryBlock(const Sequence& sequence, uint32_t tokens) const {
  constexpr uint32_t kShareOfPool = 8;
  if (!sequence.content.salt.has_value() || !prefixes_.needs_points()) return false;
  if (tokens < Block()) return true;
  const Ranges needed = Needed(Block());
  Pools::Counts pages = {};
  for (uint32_t p = 0; p < pools_.size(); ++p) {
    if (!pools_.state(p)) continue;
    pages[p] = kShareOfPool * (tokens / Block()) * (needed[p].end - needed[p].begin);
  }
  return pools_.MissingInAll(pages) == Pools::Counts{};
}

// Lists the pages that the sequence reads or writes in the step, and notes in wanted_ the new ones.
void SequenceTable::AddMember(const Sequence& sequence, uint32_t tokens, uint32_t checkpoint,
                              bool decodes, Step& step) {
  std::vector<PageEntry>& entries = step.descriptor.entries;
  const uint32_t first_entry = entries.size();
  for (uint32_t i = sequence.synced; i < sequence.context.size(); ++i) {
    entries.push_back({.index = i, .pool = kContextPool, .page = sequence.context[i]});
  }
  const bool at_every_block = KeepsEveryBlock(sequence, tokens);
  step.members.push_back({.id = sequence.id,
                          .epoch = sequence.epoch,
                          .first_held = static_cast<uint32_t>(entries.size()),
                          .checkpoint = checkpoint,
                          .at_every_block = at_every_block,
                          .earlier_slot = sequence.head_slot,
                          .earlier_member = sequence.head_member});

  const uint32_t start = sequence.scheduled;
  const uint32_t end = start + tokens;
  // A longer step keeps state only at its end, which must therefore be known.
  const bool keeps_all = tokens <= std::max(spec_.max_draft_tokens(), 1U);
  const uint32_t least = decodes && keeps_all ? LeastStart(sequence) : start;
  const bool at_rest = start == sequence.committed.length;
  const std::span<const PageEntry> head =
      at_rest ? sequence.committed.entries
              : HeldBy(steps_[sequence.head_slot], sequence.head_member);
  auto old = head.begin();
  for (uint32_t p = 0; p < pools_.size(); ++p) {
    const PoolRule& rule = pools_.rule(p);
    const PoolRule::Range needed = rule.Needed(least, start);
    for (; old != head.end() && old->pool == p; ++old) {
      if (needed.Contains(old->index)) entries.push_back(*old);
    }
    uint32_t next = rule.Index(start);
    if (needed.Contains(next)) {  // The step goes on in a page that is partly filled.
      if (at_rest && !sequence.owns_tail) {
        wanted_.push_back({static_cast<uint32_t>(entries.size() - 1), entries.back().page});
      }
      ++next;
    }
    const auto want = [&](PoolRule::Range range) {
      for (next = std::max(next, range.begin); next < range.end; ++next) {
        wanted_.push_back({static_cast<uint32_t>(entries.size()), 0});
        entries.push_back({.index = next, .pool = p, .page = 0});
      }
    };
    if (!pools_.state(p) || keeps_all) {
      want({0, rule.Pages(end)});
    } else {
      for (uint32_t at = start / Block() * Block() + Block(); at < end; at += Block()) {
        if (at == checkpoint || at_every_block) want(rule.Needed(at));
      }
      want(rule.Needed(end));
    }
  }

  kernels::StepHeader& header = step.descriptor.header;
  step.descriptor.requests.push_back(
      {.row = Row(sequence.id),
       .start = start,
       .least = least,
       .tokens = tokens,
       .first_token = header.tokens,
       .first_entry = first_entry,
       .entries = static_cast<uint32_t>(entries.size()) - first_entry});
  header.tokens += tokens;
}

// Makes a drafted step hold its pages, and its sequences go on from it.
void SequenceTable::TakePages(Step& step) {
  StepDescriptor& descriptor = step.descriptor;
  // Only what a step shares with earlier points has a page yet.
  for (const Wanted& wanted : wanted_) descriptor.entries[wanted.entry].page = 0;
  for (uint32_t i = 0; i < step.members.size(); ++i) {
    for (const PageEntry& entry : HeldBy(step, i)) {
      if (entry.page != 0) pools_.Ref(entry.pool, entry.page);
    }
    Sequence& sequence = sequences_[descriptor.requests[i].row];
    sequence.scheduled += descriptor.requests[i].tokens;
    sequence.head_slot = descriptor.header.step % kernels::kStepSlots;
    sequence.head_member = i;
    sequence.synced = sequence.context.size();
    sequence.origin = 0;
    sequence.split.reset();
  }
  for (const Wanted& wanted : wanted_) {
    PageEntry& entry = descriptor.entries[wanted.entry];
    entry.page = replaying_ ? replayed_pages_[&wanted - wanted_.data()]
                            : pools_.Take(entry.pool, Pools::Writer::kStep);
    if (wanted.copy_of == 0) continue;
    descriptor.copies.push_back({.pool = entry.pool,
                                 .from = static_cast<uint32_t>(wanted.copy_of),
                                 .to = static_cast<uint32_t>(entry.page)});
  }
  descriptor.header.entries = descriptor.entries.size();
  descriptor.header.copies = descriptor.copies.size();
}

// Whether member `i` decodes, if all before it do.
bool SequenceTable::Decodes(const v1::AppendRequest& request, int i, uint32_t start) const {
  if (request.has_decode_sequences()) return std::cmp_less(i, request.decode_sequences());
  return request.tokens(i) == 1 || (start > 0 && request.tokens(i) <= spec_.max_draft_tokens());
}

absl::StatusOr<const SequenceTable::StepDescriptor*> SequenceTable::AppendAgain(
    const v1::AppendRequest& request) {
  const Step& step = Slot(request.step());
  const kernels::StepHeader& header = step.descriptor.header;
  bool same = request.step() > last_committed_ && request.step() <= last_step_ &&
              std::cmp_equal(request.sequences_size(), header.sequences) &&
              std::max(request.pad_tokens(), header.tokens) == header.padded_tokens &&
              std::max(request.pad_sequences(), header.sequences) == header.padded_sequences &&
              (!request.has_decode_sequences() ||
               request.decode_sequences() == step.descriptor.decode_sequences);
  for (int i = 0; same && i < request.sequences_size(); ++i) {
    same = request.sequences(i) == step.members[i].id &&
           request.tokens(i) == step.descriptor.requests[i].tokens &&
           CheckpointOf(request, i) == step.members[i].checkpoint;
  }
  if (same) return &step.descriptor;
  return absl::FailedPreconditionError(
      absl::StrCat("step is ", request.step(), ", but the next step is ", last_step_ + 1));
}

absl::Status SequenceTable::Draft(const v1::AppendRequest& request) {
  ++appends_;
  StepDescriptor& descriptor = draft_.descriptor;
  const uint64_t cancelled = Slot(request.step()).descriptor.header.ticket;
  descriptor.header = {
      .step = request.step(),
      .ticket = cancelled % kAttempt == request.step() ? cancelled + kAttempt : request.step(),
      .sequences = static_cast<uint32_t>(request.sequences_size())};
  descriptor.requests.clear();
  descriptor.entries.clear();
  descriptor.copies.clear();
  descriptor.decode_sequences = 0;
  draft_.members.clear();
  wanted_.clear();
  for (int i = 0; i < request.sequences_size(); ++i) {
    Sequence* sequence = Lookup(request.sequences(i));
    ABSL_RETURN_IF_ERROR(CheckMember(request, i, sequence));
    sequence->seen = appends_;
    const bool decodes =
        std::cmp_equal(descriptor.decode_sequences, i) && Decodes(request, i, sequence->scheduled);
    descriptor.decode_sequences += decodes ? 1 : 0;
    AddMember(*sequence, request.tokens(i), CheckpointOf(request, i), decodes, draft_);
  }
  descriptor.header.padded_sequences =
      std::max(descriptor.header.sequences, request.pad_sequences());
  descriptor.header.padded_tokens = std::max(descriptor.header.tokens, request.pad_tokens());
  return absl::OkStatus();
}

absl::StatusOr<const SequenceTable::StepDescriptor*> SequenceTable::Append(
    const v1::AppendRequest& request) {
  ABSL_RETURN_IF_ERROR(CheckBatch(request));
  if (request.step() != last_step_ + 1) return AppendAgain(request);
  if (last_step_ - last_committed_ == kernels::kStepSlots) {
    return absl::FailedPreconditionError(absl::StrCat(
        kernels::kStepSlots, " steps are uncommitted, which is the limit; commit step ",
        last_committed_ + 1, ", or call Recover if the engine is gone"));
  }

  ABSL_RETURN_IF_ERROR(Draft(request));
  const auto fits = [&](const Wanted& wanted, int32_t page) {
    return pools_.Has(draft_.descriptor.entries[wanted.entry].pool, page);
  };
  if (!replaying_) {
    ABSL_RETURN_IF_ERROR(ReserveStepPages(request));
  } else if (!std::ranges::equal(wanted_, replayed_pages_, fits)) {
    return absl::DataLossError("a step was given other pages than it wants");
  }

  TakePages(draft_);
  Step& step = Slot(++last_step_);
  pools_.SetSteps(last_committed_, last_step_);
  std::swap(step, draft_);
  if (journal_ != nullptr) journal_->Appended(request, step.descriptor);
  return &step.descriptor;
}

absl::StatusOr<const SequenceTable::StepDescriptor*> SequenceTable::CheckCancel(
    uint64_t ticket) const {
  const uint64_t number = ticket % kAttempt;
  const StepDescriptor& step = steps_[number % kernels::kStepSlots].descriptor;
  const kernels::StepHeader& header = step.header;
  if (number != 0 && header.ticket % kAttempt == number && ticket <= header.ticket) {
    if (ticket < header.ticket || header.step == 0) return nullptr;
    if (number == last_step_ && HasUncommittedSteps()) return &step;
  }
  return absl::FailedPreconditionError(absl::StrCat(
      "ticket is that of step ", number, ", but ",
      HasUncommittedSteps() ? absl::StrCat("only the last step, ", last_step_, ", can be cancelled")
                            : "no step is uncommitted"));
}

void SequenceTable::CancelLast() {
  Step& step = Slot(last_step_--);
  pools_.SetSteps(last_committed_, last_step_);
  for (uint32_t i = 0; i < step.members.size(); ++i) {
    for (const PageEntry& entry : HeldBy(step, i)) Unref(entry);
    const Member& member = step.members[i];
    Sequence* sequence = Lookup(member.id);
    if (sequence == nullptr) continue;
    sequence->synced = 0;  // The step would have filled the device's page table.
    if (sequence->epoch != member.epoch) continue;
    sequence->scheduled = step.descriptor.requests[i].start;
    sequence->head_slot = member.earlier_slot;
    sequence->head_member = member.earlier_member;
    CutContent(*sequence, sequence->scheduled);
  }
  step.descriptor.header.step = 0;
  if (journal_ != nullptr) journal_->Cancelled();
}

}  // namespace attnprep::service
