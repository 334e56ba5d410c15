// What a SequenceTable's sequences hold, and finding it again for new ones.
#include <algorithm>
#include <utility>

#include "absl/status/status_macros.h"
#include "absl/strings/str_cat.h"
#include "service/sequences/sequence_table.h"
#include "service/sequences/table_journal.h"

namespace attnprep::service {
namespace {

constexpr uint64_t kCreated = 1;  // The origin of a sequence from Create. 0 matches no request.
constexpr size_t kMaxHashBytes = 48;

// Overwrites `to` from `start` on, which is within it or at its end.
template <typename T, typename Range>
void Overwrite(std::vector<T>& to, size_t start, const Range& from) {
  to.resize(std::max<size_t>(to.size(), start + from.size()));
  std::ranges::copy(from, to.begin() + start);
}

// Whether Overwrite would change any of the first `count`.
template <typename T, typename Range>
bool Differs(const std::vector<T>& to, size_t count, size_t start, const Range& from) {
  const size_t end = std::min({count, to.size(), start + from.size()});
  return start < end && !std::equal(to.begin() + start, to.begin() + end, from.begin());
}

}  // namespace

absl::Status SequenceTable::CheckContent(const Content& content, uint32_t most_tokens) const {
  if (content.salt.has_value() && content.salt->size() > kMaxKeyBytes) {
    return absl::InvalidArgumentError(
        absl::StrCat("salt has ", content.salt->size(), " bytes, but the most is ", kMaxKeyBytes));
  }
  for (const std::string& hash : content.block_hashes) {
    if (!hash.empty() && hash.size() <= kMaxHashBytes) continue;
    return absl::InvalidArgumentError(absl::StrCat("block_hashes has one of ", hash.size(),
                                                   " bytes, but each must have 1 to ",
                                                   kMaxHashBytes));
  }
  const size_t tokens = std::max(content.token_ids.size(), content.block_hashes.size() * Block());
  if (tokens <= most_tokens) return absl::OkStatus();
  return absl::OutOfRangeError(absl::StrCat("token_ids or block_hashes are for ", tokens,
                                            " tokens, but the sequence can have ", most_tokens));
}

absl::StatusOr<uint64_t> SequenceTable::Create(const v1::CreateSequenceRequest& request) {
  if (!request.token_ids().empty() && !request.block_hashes().empty()) {
    return absl::InvalidArgumentError("give token_ids or block_hashes, and not both");
  }
  Content content = {
      .token_ids = {request.token_ids().data(),
                    request.token_ids().data() + request.token_ids_size()},
      .block_hashes = {request.block_hashes().begin(), request.block_hashes().end()}};
  const uint32_t prompt = content.token_ids.size() + content.block_hashes.size() * Block();
  if (prompt > 0) content.salt = request.salt();
  if (const auto id = Repeated(request.key(), kCreated); id && Lookup(*id)->content == content) {
    return *id;
  }
  ABSL_RETURN_IF_ERROR(CheckContent(content, spec_.max_context()));
  ABSL_RETURN_IF_ERROR(CheckNewKey(request.key()));
  Sequence& sequence = Add(request.key(), kCreated);
  if (prompt == 0) return sequence.id;

  // The engine needs the last token's output.
  uint32_t limit = content.token_ids.empty() ? prompt : prompt - 1;
  if (request.has_max_length()) limit = std::min(limit, request.max_length());
  sequence.committed = prefixes_.Find(content, limit, sequence.context, sequence.tip);
  for (const int32_t page : sequence.context) pools_.Ref(kernels::kContextPool, page);
  for (const kernels::PageEntry& entry : sequence.committed.entries)
    pools_.Ref(entry.pool, entry.page);
  sequence.scheduled = sequence.committed.length;
  sequence.owns_tail = false;
  sequence.prompt = prompt;
  sequence.content = std::move(content);
  return sequence.id;
}

void SequenceTable::CutContent(Sequence& sequence, uint32_t length) const {
  Content& content = sequence.content;
  length = std::max(length, sequence.prompt);
  if (content.token_ids.size() > length) content.token_ids.resize(length);
  if (content.block_hashes.size() > length / Block()) content.block_hashes.resize(length / Block());
}

Content SequenceTable::CommittedContent(uint64_t id) const {
  Sequence copy = {.content = sequences_[Row(id)].content};
  CutContent(copy, sequences_[Row(id)].committed.length);
  return std::move(copy.content);
}

void SequenceTable::Record(Sequence& sequence, uint32_t start,
                           std::span<const uint32_t> ids) const {
  if (Differs(sequence.content.token_ids, sequence.prompt, start, ids)) {
    sequence.prompt = 0;  // It has taken another turn, so the rest of its prompt will not follow.
    CutContent(sequence, start);
  }
  Overwrite(sequence.content.token_ids, start, ids);
}

absl::Status SequenceTable::RecordTokens(const v1::RecordTokensRequest& request) {
  ABSL_ASSIGN_OR_RETURN(Sequence * sequence, Settled(request.sequence()));
  Content& content = sequence->content;
  const Content given = {
      .block_hashes = {request.block_hashes().begin(), request.block_hashes().end()}};
  ABSL_RETURN_IF_ERROR(CheckContent(given, spec_.max_context()));
  const bool hashed = !given.block_hashes.empty();
  const uint32_t start = request.start();
  if (hashed &&
      (!request.token_ids().empty() || start % Block() != 0 ||
       (content.salt.has_value() && content.block_hashes.empty() && !content.token_ids.empty()))) {
    return absl::InvalidArgumentError(
        absl::StrCat("block_hashes need a start that is a multiple of ", Block(),
                     ", and a sequence without token ids"));
  }
  const size_t known = hashed ? content.block_hashes.size() * Block() : content.token_ids.size();
  const uint64_t end =
      uint64_t{start} + request.token_ids_size() + given.block_hashes.size() * Block();
  if (start > known || end > sequence->scheduled) {
    return absl::OutOfRangeError(absl::StrCat(hashed ? "block_hashes" : "token_ids",
                                              " are for the positions from ", start, " to below ",
                                              end, ", but the sequence has ", sequence->scheduled,
                                              " tokens, of which ", known, " are recorded"));
  }
  const uint32_t found = sequence->tip != nullptr ? sequence->tip->length : 0;
  if (Differs(content.token_ids, found, start, request.token_ids()) ||
      Differs(content.block_hashes, found / Block(), start / Block(), given.block_hashes)) {
    return absl::FailedPreconditionError(
        absl::StrCat("other sequences can find the first ", found,
                     " tokens, so these cannot change; truncate it"));
  }
  if (hashed) {
    Overwrite(content.block_hashes, start / Block(), given.block_hashes);
  } else {
    Record(*sequence, start, request.token_ids());
  }
  Publish(*sequence);
  if (journal_ != nullptr) journal_->Recorded(request);
  return absl::OkStatus();
}

void SequenceTable::Publish(Sequence& sequence) {
  if (!sequence.content.salt.has_value() || sequence.arriving || replaying_) return;
  prefixes_.Extend(sequence.content, sequence.context, sequence.tip);
}

void SequenceTable::Retire(Sequence& sequence) {
  if (!sequence.content.salt.has_value() || sequence.arriving || sequence.offloaded) return;
  Publish(sequence);
  for (const auto& [length, point] : sequence.checkpoints) {
    prefixes_.Offer(sequence.content, point, /*useful=*/true, sequence.tip);
  }
  prefixes_.Offer(sequence.content, sequence.committed, /*useful=*/true, sequence.tip);
  prefixes_.Leave(sequence.tip);
}

void SequenceTable::ForgetPrefixes(bool for_good) {
  for (const auto& [key, row] : rows_by_key_) {
    prefixes_.Leave(sequences_[row].tip);
    if (!for_good) continue;
    Changes(sequences_[row]);
    sequences_[row].content.salt.reset();
  }
  prefixes_.Clear();
}

}  // namespace attnprep::service
