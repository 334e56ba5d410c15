// Making a SequenceTable's steps count.
#include <algorithm>
#include <array>
#include <numeric>
#include <tuple>
#include <utility>

#include "absl/status/status_macros.h"
#include "absl/strings/str_cat.h"
#include "service/sequences/sequence_table.h"
#include "service/sequences/table_journal.h"

namespace attnprep::service {

using kernels::kContextPool;
using kernels::PageEntry;
using kernels::StepRequest;

absl::StatusOr<bool> SequenceTable::CheckCommit(const v1::CommitRequest& request) const {
  const Step& step = steps_[request.step() % kernels::kStepSlots];
  if (request.step() == 0 || request.step() > last_step_) {
    return absl::FailedPreconditionError(
        absl::StrCat("step is ", request.step(), ", which has not been scheduled"));
  }
  if (request.step() <= last_committed_) {
    if (step.descriptor.header.step == request.step()) return false;
    return absl::AlreadyExistsError(
        absl::StrCat("step is ", request.step(), ", which was settled long ago"));
  }
  if (request.step() != last_committed_ + 1) {
    return absl::FailedPreconditionError(absl::StrCat("step is ", request.step(), ", but step ",
                                                      last_committed_ + 1,
                                                      " must be committed first"));
  }
  if (request.accepted().empty()) return true;
  if (std::cmp_not_equal(request.accepted_size(), step.members.size())) {
    return absl::InvalidArgumentError(absl::StrCat("accepted has ", request.accepted_size(),
                                                   " entries, but the step has ",
                                                   step.members.size(), " sequences"));
  }
  for (int i = 0; i < request.accepted_size(); ++i) {
    const uint32_t accepted = request.accepted(i);
    const uint32_t tokens = step.descriptor.requests[i].tokens;
    if (accepted == 0 || accepted == tokens) continue;
    if (accepted < tokens && tokens <= spec_.max_draft_tokens()) continue;
    return absl::InvalidArgumentError(absl::StrCat(
        "accepted[", i, "] is ", accepted, ", but the sequence has ", tokens, " new tokens",
        accepted > tokens ? ""
                          : absl::StrCat("; more than the cache's max_draft_tokens of ",
                                         spec_.max_draft_tokens(), " count whole or not at all")));
  }
  return true;
}

absl::Status SequenceTable::CountAccepted(const v1::CommitRequest& request,
                                          std::span<const kernels::StepRun> runs) {
  const std::vector<StepRequest>& requests = Slot(request.step()).descriptor.requests;
  accepted_.assign(request.accepted().begin(), request.accepted().end());
  for (size_t i = 0; i < requests.size(); ++i) {
    const uint32_t tokens = requests[i].tokens;
    uint32_t kept = runs.empty() ? tokens : std::min(runs[i].tokens, tokens);
    if (kept < tokens && tokens > spec_.max_draft_tokens()) kept = 0;
    if (request.accepted().empty()) accepted_.push_back(kept);
    if (accepted_[i] <= kept) continue;
    // A later step may have written over the rest.
    return absl::InvalidArgumentError(absl::StrCat("accepted[", i, "] is ", accepted_[i],
                                                   ", but the engine has kept only ", kept));
  }
  const int64_t total = std::reduce(accepted_.begin(), accepted_.end(), int64_t{0});
  if (request.token_ids().empty() || request.token_ids_size() == total) return absl::OkStatus();
  return absl::InvalidArgumentError(absl::StrCat("token_ids has ", request.token_ids_size(),
                                                 " entries, but ", total, " tokens are accepted"));
}

// Moves the step's references to the sequence, and drops those that it does not need at `length`.
void SequenceTable::Accept(Sequence& sequence, const Step& step, uint32_t member, uint32_t length,
                           std::span<const uint32_t> ids) {
  const std::span<const PageEntry> held = HeldBy(step, member);
  const uint32_t start = sequence.committed.length;
  const uint32_t checkpoint = step.members[member].checkpoint;
  if (checkpoint > start && checkpoint <= length && !sequence.checkpoints.contains(checkpoint)) {
    sequence.checkpoints.emplace(checkpoint, Select(held, checkpoint));
  }
  const uint32_t full_pages = pools_.rule(kContextPool).Index(length);
  std::vector<ResumePoint> points;
  for (uint32_t i = sequence.context.size(); step.members[member].at_every_block && i < full_pages;
       ++i) {
    points.push_back(Select(held, (i + 1) * Block()));
  }

  Clear(sequence.previous);
  sequence.previous.length = start;
  sequence.previous.entries.swap(sequence.committed.entries);
  sequence.committed.length = length;
  const Ranges needed = Needed(length);
  for (const PageEntry& entry : held) {
    if (needed[entry.pool].Contains(entry.index)) {
      sequence.committed.entries.push_back(entry);
    } else if (entry.pool == kContextPool && entry.index < full_pages &&
               entry.index == sequence.context.size()) {
      sequence.context.push_back(entry.page);
    } else {
      Unref(entry);
    }
  }
  sequence.synced = full_pages;
  sequence.owns_tail = true;

  if (!ids.empty() && start <= sequence.content.token_ids.size()) Record(sequence, start, ids);
  Publish(sequence);
  for (ResumePoint& point : points) {
    // The same prompt again would go on from its last block.
    const bool useful = point.length < sequence.prompt && sequence.prompt <= point.length + Block();
    prefixes_.Offer(sequence.content, point, useful, sequence.tip);
    Clear(point);
  }
}

// The oldest step has lost tokens. The sequence's later steps start earlier by so many if all of
// them can, and otherwise do not count.
void SequenceTable::MoveLaterSteps(Sequence& sequence, uint32_t lost) {
  sequence.prompt = 0;
  std::array<std::pair<StepDescriptor*, StepRequest*>, kernels::kStepSlots> later;
  size_t count = 0;
  const uint32_t oldest = (last_committed_ + 1) % kernels::kStepSlots;
  for (uint32_t slot = sequence.head_slot, i = sequence.head_member; slot != oldest;) {
    Step& step = steps_[slot];
    StepRequest& request = step.descriptor.requests[i];
    if (request.start < request.least + lost) return VoidSteps(sequence);
    later[count++] = {&step.descriptor, &request};
    std::tie(slot, i) = std::pair(step.members[i].earlier_slot, step.members[i].earlier_member);
  }
  for (const auto& [descriptor, request] : std::span(later).first(count)) {
    request->start -= lost;
    descriptor->moved = true;
  }
  sequence.scheduled -= lost;
  CutContent(sequence, sequence.committed.length);
}

absl::Status SequenceTable::Commit(const v1::CommitRequest& request, v1::CommitResponse& response,
                                   std::string_view objection,
                                   std::span<const kernels::StepRun> runs) {
  ABSL_ASSIGN_OR_RETURN(const bool pending, CheckCommit(request));
  Step& step = Slot(request.step());
  if (pending) {
    const bool aborted = !objection.empty();
    if (aborted) {
      accepted_.assign(step.members.size(), 0);
      step.failure = absl::AbortedError(absl::StrCat("step ", request.step(), " ", objection,
                                                     "; its sequences are at their last commit"));
    } else {
      ABSL_RETURN_IF_ERROR(CountAccepted(request, runs));
      step.failure = absl::OkStatus();
    }
    step.result.Clear();
    for (Step& other : steps_) other.descriptor.moved = false;
    pools_.SetSteps(last_committed_ + 1, last_step_);
    std::span<const uint32_t> all_ids = request.token_ids();
    for (uint32_t i = 0; i < step.members.size(); ++i) {
      const StepRequest& asked = step.descriptor.requests[i];
      const auto ids = all_ids.first(all_ids.empty() ? 0 : accepted_[i]);
      all_ids = all_ids.subspan(ids.size());
      Sequence* sequence = Lookup(step.members[i].id);
      const bool live = sequence != nullptr && sequence->epoch == step.members[i].epoch;
      const bool in_place = live && (runs.empty() || runs[i].start == asked.start);

      if (in_place && accepted_[i] > 0) {
        Accept(*sequence, step, i, asked.start + accepted_[i], ids);
        if (accepted_[i] < asked.tokens) MoveLaterSteps(*sequence, asked.tokens - accepted_[i]);
      } else {
        for (const PageEntry& entry : HeldBy(step, i)) Unref(entry);
        if (live) VoidSteps(*sequence);
      }
      // A step that failed may not have begun, and so not have filled the device's page table.
      if (aborted && sequence != nullptr) sequence->synced = 0;
      if (!in_place) step.result.add_dropped(i);
      step.result.add_lengths(sequence != nullptr ? sequence->committed.length : 0);
    }
    ++last_committed_;
    if (journal_ != nullptr) journal_->Committed(request, objection, runs);
    failed_steps_ += aborted ? 1 : 0;
  }
  ABSL_RETURN_IF_ERROR(step.failure);
  response = step.result;
  return absl::OkStatus();
}

uint32_t SequenceTable::Recover() {
  const uint32_t dropped = last_step_ - last_committed_;
  v1::CommitRequest request;
  v1::CommitResponse response;
  while (last_committed_ < last_step_) {
    request.set_step(last_committed_ + 1);
    Commit(request, response, "was cut short").IgnoreError();
  }
  return dropped;
}

}  // namespace attnprep::service
