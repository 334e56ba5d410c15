// The bookkeeping of a managed cache: which sequence has which pages. It touches no device.
#ifndef ATTNPREP_SERVICE_SEQUENCES_SEQUENCE_TABLE_H_
#define ATTNPREP_SERVICE_SEQUENCES_SEQUENCE_TABLE_H_

#include <array>
#include <cstdint>
#include <map>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "absl/container/inlined_vector.h"
#include "absl/status/statusor.h"
#include "attnprep/v1/model.pb.h"
#include "attnprep/v1/sequences.pb.h"
#include "kernels/common/step_layout.h"
#include "service/sequences/page_pool.h"

namespace attnprep::service {

// Every method changes everything or nothing, and does what the RPC of its name says. A step costs
// the same at any context length. Not thread-safe.
class SequenceTable {
 public:
  static constexpr size_t kMaxKeyBytes = 256;
  static constexpr size_t kMaxCheckpoints = 1024;  // Of one sequence.

  // A step, as it goes into its slot of the ring.
  struct StepDescriptor {
    kernels::StepHeader header = {};
    std::vector<kernels::StepRequest> requests;
    std::vector<kernels::PageEntry> entries;
    std::vector<kernels::PageCopy> copies;
    uint32_t decode_sequences = 0;  // Only the host needs it.
  };

  // A page of which a sequence needs the tokens [first, end), counted from the page's start.
  struct LivePage {
    uint32_t index;
    int32_t page;
    uint32_t first;
    uint32_t end;
  };
  // For each pool, ascending. Each holds a reference until it is given to Drop.
  using PageSet = std::vector<std::vector<LivePage>>;

  // Ids count up from `first_serial`, which is below 2^47.
  SequenceTable(const v1::Model& model, uint64_t first_serial);

  absl::StatusOr<uint64_t> Create(std::string_view key);
  absl::StatusOr<uint64_t> Find(std::string_view key) const;
  v1::ListSequencesResponse List(std::string_view after_key, int limit) const;
  // `id` names a sequence.
  v1::Sequence Describe(uint64_t id) const;
  bool Release(uint64_t id);
  absl::StatusOr<uint64_t> Fork(uint64_t id, std::string_view key, std::optional<uint32_t> length);
  absl::Status Truncate(uint64_t id, uint32_t length);
  absl::Status Pin(uint64_t id, uint32_t length);
  absl::Status Unpin(uint64_t id, uint32_t length);

  absl::Status RecordTokens(const v1::RecordTokensRequest& request);
  // `id` names a sequence.
  std::span<const uint32_t> TokenIds(uint64_t id) const;
  bool Contains(uint64_t id) { return Lookup(id) != nullptr; }
  // Whether any sequence has committed tokens.
  bool HasTokens() const;

  // The descriptor stays valid until the next call.
  absl::StatusOr<const StepDescriptor*> Append(const v1::AppendRequest& request);
  // The step that CancelLast would undo, if it has this ticket; null if that is cancelled already.
  absl::StatusOr<const StepDescriptor*> CheckCancel(uint64_t ticket) const;
  // The last step is uncommitted, and no engine will run it.
  void CancelLast();
  // Whether Commit would take the request, if the step is yet to be committed; false if it has
  // been.
  absl::StatusOr<bool> CheckCommit(const v1::CommitRequest& request) const;
  // The engine has ended the step. If it is `aborted`, `why` says what the step did.
  absl::Status Commit(const v1::CommitRequest& request, bool aborted, v1::CommitResponse& response,
                      std::string_view why = "was cut short");
  // Returns how many steps it dropped.
  uint32_t Recover();
  bool HasUncommittedSteps() const { return last_step_ > last_committed_; }
  uint64_t last_step() const { return last_step_; }

  // Takes all that the sequence has committed, and says what that is.
  absl::StatusOr<PageSet> Hold(uint64_t id, v1::ExportedSequence& description);
  // The pages that such a sequence has, without their numbers. Errors start with the field's name.
  absl::StatusOr<PageSet> PagesNeeded(const v1::ExportedSequence& description) const;
  // The sequence that an earlier import of the same `origin` made, if it is unchanged.
  std::optional<uint64_t> FindImported(std::string_view key, uint64_t origin) const;
  // Holds `pages`, with an idle page for each that has no number yet.
  absl::Status Take(PageSet& pages);
  // Takes `needed`, and makes a sequence of it that is still arriving. Only if it is `appendable`
  // does it take steps before Arrived.
  absl::StatusOr<uint64_t> Adopt(const v1::ExportedSequence& description, bool appendable,
                                 PageSet& needed);
  void Arrived(uint64_t id, uint64_t origin);
  void Drop(const PageSet& held);
  // For a sequence that is stored together with those that share its pages. `id` names one.
  bool OwnsTail(uint64_t id) const { return sequences_[Row(id)].owns_tail; }
  void Restored(uint64_t id, bool owns_tail);

  // Fills in all but what the cache itself knows.
  void Report(v1::CacheStatus& status) const;

 private:
  using Entries = absl::InlinedVector<kernels::PageEntry, 8>;
  using Ranges = std::array<PoolRule::Range, kernels::kMaxPools>;

  // A length that a sequence can go on from. It holds a reference to each page that
  // PoolRule::Needed names, sorted by pool and index.
  struct ResumePoint {
    uint32_t length = 0;
    Entries entries;
  };

  // Committed rows never change. Sequences that share a page read different lengths of it, and only
  // the one with `owns_tail` may add rows in place; the others first take a copy.
  struct Sequence {
    uint64_t id = 0;     // 0 while the row is free.
    uint64_t epoch = 0;  // Raised to void its uncommitted steps.
    uint32_t scheduled = 0;
    uint32_t head_slot = 0;  // Where its last uncommitted step is, while it has one.
    uint32_t head_member = 0;
    uint32_t synced = 0;  // So much of `context` is in the device's page table.
    uint64_t seen = 0;    // The last call of Append that named it.
    bool owns_tail = true;
    bool arriving = false;
    bool appendable = true;
    ResumePoint committed;
    ResumePoint previous;
    std::vector<int32_t> context;  // The full pages of the context pool, with a reference each.
    std::map<uint32_t, ResumePoint> checkpoints;
    std::vector<uint32_t> token_ids;  // Of its first tokens, up to `scheduled`.
    std::string key;
    uint64_t origin = 0;  // Tells the request that made it, until it changes.
  };

  // A sequence's part of a step. The step holds the pages of the request's entries from
  // `first_held`.
  struct Member {
    uint64_t id;
    uint64_t epoch;
    uint32_t first_held;
    uint32_t checkpoint;
    uint32_t earlier_slot;  // The sequence's head before this step.
    uint32_t earlier_member;
  };
  struct Step {
    StepDescriptor descriptor;
    std::vector<Member> members;
    absl::Status failure;       // Once it is committed,
    v1::CommitResponse result;  // for a caller that asks again.
  };
  // An entry of the step being drafted that needs a page, and the page to copy into it, or 0.
  struct Wanted {
    uint32_t entry;
    int32_t copy_of;
  };

  static uint32_t Row(uint64_t id) { return id & 0xFFFF; }
  // Null if there is none.
  Sequence* Lookup(uint64_t id) {
    return id != 0 && Row(id) < sequences_.size() && sequences_[Row(id)].id == id
               ? &sequences_[Row(id)]
               : nullptr;
  }
  static absl::Status Unknown(std::string_view field, uint64_t id);
  // A sequence that is not arriving.
  absl::StatusOr<Sequence*> Settled(uint64_t id);
  std::optional<uint64_t> Repeated(std::string_view key, uint64_t origin) const;
  absl::Status CheckNewKey(std::string_view key) const;
  Sequence& Add(std::string_view key, uint64_t origin);

  // The result holds references of its own.
  absl::StatusOr<ResumePoint> ResumePointAt(const Sequence& sequence, uint32_t length);
  ResumePoint Select(std::span<const kernels::PageEntry> entries, uint32_t length);
  Ranges Needed(uint32_t length) const;
  void Unref(const kernels::PageEntry& entry) { pools_[entry.pool].Unref(entry.page, last_step_); }
  void Clear(ResumePoint& point);
  void Shorten(Sequence& sequence, uint32_t pages);
  static void VoidSteps(Sequence& sequence);
  absl::Status CheckPages(const std::array<uint32_t, kernels::kMaxPools>& wanted, bool idle) const;
  // The same for a step that is drafted, and whose new pages are in wanted_.
  absl::Status CheckStepPages(const StepDescriptor& descriptor) const;

  Step& Slot(uint64_t step) { return steps_[step % kernels::kStepSlots]; }
  static std::span<const kernels::PageEntry> HeldBy(const Step& step, uint32_t member);
  absl::StatusOr<const StepDescriptor*> AppendAgain(const v1::AppendRequest& request);
  uint32_t DecodeSequences(const v1::AppendRequest& request, const StepDescriptor& step) const;
  absl::Status CheckBatch(const v1::AppendRequest& request) const;
  absl::Status CheckMember(const v1::AppendRequest& request, int i, const Sequence* sequence) const;
  void AddMember(const Sequence& sequence, uint32_t tokens, uint32_t checkpoint, Step& step);
  void TakePages(Step& step);
  void Accept(Sequence& sequence, std::span<const kernels::PageEntry> held, uint32_t length);

  const v1::ModelSpec spec_;
  std::vector<PagePool> pools_;
  std::vector<Sequence> sequences_;  // By row.
  std::vector<uint32_t> free_rows_;
  std::map<std::string, uint32_t, std::less<>> rows_by_key_;
  uint64_t serial_;

  std::array<Step, kernels::kStepSlots> steps_;
  uint64_t last_step_ = 0;
  uint64_t last_committed_ = 0;  // Or dropped. The steps after it are in steps_.
  uint64_t failed_steps_ = 0;
  // Scratch of Append. The draft changes places with its slot once the step is certain.
  uint64_t appends_ = 0;
  Step draft_;
  std::vector<Wanted> wanted_;
};

}  // namespace attnprep::service

#endif  // ATTNPREP_SERVICE_SEQUENCES_SEQUENCE_TABLE_H_
