// Getting pages for a SequenceTable: free ones, then those of cached prefixes, then the gaps'.
#include <algorithm>

#include "absl/status/status_macros.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "base/text.h"
#include "service/sequences/sequence_table.h"

namespace attnprep::service {

using kernels::kContextPool;
using kernels::PageEntry;

// Not RESOURCE_EXHAUSTED, which tells a scheduler to wait for pages.
absl::Status SequenceTable::NeverFits(std::string_view what, const Pools::Counts& wanted) const {
  std::vector<std::string> pages;
  for (uint32_t p = 0; p < pools_.size(); ++p) {
    if (wanted[p] > 0)
      pages.push_back(absl::StrCat(wanted[p], " of pool \"", pools_.name(p), "\""));
  }
  return absl::OutOfRangeError(
      absl::StrCat(what, " more pages than the cache has (", absl::StrJoin(pages, ", "),
                   "), so it can never fit; create the cache with a larger budget_bytes"));
}

absl::Status SequenceTable::Reserve(const Pools::Counts& wanted, Pools::Writer writer) {
  constexpr Pools::Counts kNone = {};
  Pools::Counts missing = pools_.Provide(wanted, writer);
  if (missing == kNone) return absl::OkStatus();
  if (pools_.MissingInAll(wanted) != kNone) return NeverFits("this takes", wanted);
  const Pools::Counts hopeless = pools_.MissingBesideUsed(wanted);
  if (hopeless != kNone) missing = hopeless;
  for (uint32_t evicted = 0; hopeless == kNone && pools_.AnyCached();) {
    // What is left then are blocks that sequences end in, but have pages of their own for.
    if (!prefixes_.Evict()) ForgetPrefixes();
    for (uint32_t more = evicted++ / 8; more > 0 && prefixes_.Evict(); --more) ++evicted;
    missing = pools_.Provide(wanted, writer);
    if (missing == kNone) return absl::OkStatus();
  }
  v1::MissingPages details;
  std::vector<std::string> problems;
  for (uint32_t p = 0; p < pools_.size(); ++p) {
    if (missing[p] == 0) continue;
    (*details.mutable_pages())[pools_.name(p)] = missing[p];
    problems.push_back(absl::StrCat("pool \"", pools_.name(p), "\" is missing ", missing[p],
                                    " (needs ", wanted[p], ")"));
  }
  absl::Status status =
      absl::ResourceExhaustedError(absl::StrCat("out of pages: ", absl::StrJoin(problems, "; ")));
  status.SetPayload("attnprep-missing-pages-bin", details.SerializeAsCord());
  return status;
}

absl::Status SequenceTable::Compact(const Pools::Counts& wanted) {
  std::array<absl::flat_hash_map<int32_t, uint32_t>, kernels::kMaxPools> references;
  for (const auto& [key, row] : rows_by_key_) {
    ForPages(sequences_[row], [&](uint32_t pool, int32_t page) { ++references[pool][page]; });
  }
  Pools::Numbers numbers;
  for (uint32_t p = 0; p < pools_.size(); ++p) {
    for (const auto& [page, count] : references[p]) {
      if (count == pools_.references(p, page)) numbers[p][page] = page;  // No transfer holds it.
    }
  }
  const std::vector<Pools::Move> moves = pools_.Compact(wanted, numbers);
  if (moves.empty()) return absl::OkStatus();
  prefixes_.Renumber(numbers);
  for (const auto& [key, row] : rows_by_key_) {
    ForPages(sequences_[row],
             [&](uint32_t pool, int32_t& page) { Pools::Renumber(numbers, pool, page); });
    sequences_[row].synced = 0;
  }
  return mover_ ? mover_(moves) : absl::OkStatus();
}

absl::Status SequenceTable::ReserveStepPages(const v1::AppendRequest& append) {
  const StepDescriptor& descriptor = draft_.descriptor;
  Pools::Counts counts = {};
  for (const Wanted& wanted : wanted_) ++counts[descriptor.entries[wanted.entry].pool];
  absl::Status status = Reserve(counts, Pools::Writer::kStep);
  if (!status.ok() && pools_.shared() && !HasUncommittedSteps() &&
      pools_.MissingBesideUsed(counts) == Pools::Counts{}) {
    ABSL_RETURN_IF_ERROR(Compact(counts));
    ABSL_RETURN_IF_ERROR(Draft(append));
    status = Reserve(counts, Pools::Writer::kStep);
  }
  if (!absl::IsResourceExhausted(status)) return status;
  const bool alone = rows_by_key_.size() == 1 && !HasUncommittedSteps();
  for (const kernels::StepRequest& request : descriptor.requests) {
    const Sequence& sequence = sequences_[request.row];
    Pools::Counts own = {};
    for (const PageEntry& entry :
         std::span(descriptor.entries).subspan(request.first_entry, request.entries)) {
      ++own[entry.pool];
    }
    // Until its next commit, a sequence that has to copy its last page holds both.
    const bool twice = !sequence.owns_tail && request.start == sequence.committed.length &&
                       request.start % Block() != 0;
    const uint32_t end = request.start + request.tokens;
    own[kContextPool] = pools_.rule(kContextPool).Pages(end) + (twice ? 1 : 0);
    if (!(alone && sequence.checkpoints.empty()) && pools_.MissingInAll(own) == Pools::Counts{})
      continue;
    return NeverFits(absl::StrCat("at ", end, " tokens, ", Quoted(sequence.key), " takes"), own);
  }
  return status;
}

}  // namespace attnprep::service
