// The bookkeeping of a managed cache: which sequence has which pages. It touches no device.
#ifndef ATTNPREP_SERVICE_SEQUENCES_SEQUENCE_TABLE_H_
#define ATTNPREP_SERVICE_SEQUENCES_SEQUENCE_TABLE_H_

#include <array>
#include <cstdint>
#include <functional>
#include <map>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "absl/functional/function_ref.h"
#include "absl/status/statusor.h"
#include "attnprep/v1/model.pb.h"
#include "attnprep/v1/sequences.pb.h"
#include "kernels/common/step_layout.h"
#include "service/sequences/pools.h"
#include "service/sequences/prefix_tree.h"

namespace attnprep::service {

class TableJournal;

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
    uint32_t decode_sequences = 0;  // Only the host needs these.
    bool moved = false;             // The last commit has lowered a start.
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

  // Copies within the slab, in order, and returns when that is done.
  using Mover = std::function<absl::Status(std::span<const Pools::Move>)>;

  // Ids count up from `first_serial`, which is below 2^47. Without `mover`, pages have no bytes.
  SequenceTable(const v1::Model& model, uint64_t first_serial, Mover mover = nullptr);
  SequenceTable(const SequenceTable&) = delete;
  SequenceTable& operator=(const SequenceTable&) = delete;

  absl::StatusOr<uint64_t> Create(const v1::CreateSequenceRequest& request);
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
  Content CommittedContent(uint64_t id) const;
  bool Contains(uint64_t id) { return Lookup(id) != nullptr; }
  // Whether any sequence has committed tokens, and whether that or a cached prefix has rows.
  bool HasTokens() const;
  bool HasRows() const { return !prefixes_.empty() || HasTokens(); }
  const Pools& pools() const { return pools_; }
  PrefixTree& prefixes() { return prefixes_; }
  // Empties the prefix tree. Sequences that exist add their blocks again, unless it is `for_good`.
  void ForgetPrefixes(bool for_good = false);

  // The descriptor stays valid until the next call.
  absl::StatusOr<const StepDescriptor*> Append(const v1::AppendRequest& request);
  // The step that CancelLast would undo, if it has this ticket; null if that is cancelled already.
  absl::StatusOr<const StepDescriptor*> CheckCancel(uint64_t ticket) const;
  // The last step is uncommitted, and no engine will run it.
  void CancelLast();
  // Whether Commit would take the request, if the step is yet to be committed; false if it has
  // been.
  absl::StatusOr<bool> CheckCommit(const v1::CommitRequest& request) const;
  // The engine has ended the step. Unless `objection` is empty, it says why the step does not
  // count. Without `runs`, the step ran as it is described now, and the engine kept all of it.
  absl::Status Commit(const v1::CommitRequest& request, v1::CommitResponse& response,
                      std::string_view objection = "", std::span<const kernels::StepRun> runs = {});
  // Of a step that is uncommitted. A commit that loses drafts lowers the starts of later steps.
  const StepDescriptor& Descriptor(uint64_t step) { return Slot(step).descriptor; }
  // Returns how many steps it dropped.
  uint32_t Recover();
  bool HasUncommittedSteps() const { return last_step_ > last_committed_; }
  uint64_t last_step() const { return last_step_; }

  // Takes all that the sequence has committed and still has here, and says what that is.
  absl::StatusOr<PageSet> Hold(uint64_t id, v1::ExportedSequence& description);
  // The same for the pages that it shares with no other, which Offload can then free.
  absl::StatusOr<PageSet> HoldOwn(uint64_t id, v1::ExportedSequence& description);
  absl::Status Offload(uint64_t id);
  // The pages that such a sequence has, without their numbers: if they are split, the shared ones
  // or its `own`. Errors start with the field's name.
  absl::StatusOr<PageSet> PagesNeeded(const v1::ExportedSequence& description,
                                      bool own = false) const;
  // The offloaded sequence that is waiting for the own pages of `description`.
  absl::StatusOr<uint64_t> FindOffloaded(const v1::ExportedSequence& description) const;
  // Gives it those pages, which the caller holds.
  absl::Status Return(const v1::ExportedSequence& description, const PageSet& own);
  // Gets pages ready for imports that follow, so that they lie side by side.
  void Expect(const Pools::Counts& pages) { pools_.Provide(pages, Pools::Writer::kOther); }
  // The sequence that an earlier import of the same `origin` made, if it is unchanged.
  std::optional<uint64_t> FindImported(std::string_view key, uint64_t origin) const;
  // Holds `pages`, with an idle page for each that has no number yet.
  absl::Status Take(PageSet& pages);
  // Takes `needed`, and makes a sequence of it that is still arriving, and offloaded if it is
  // split. Only if it is `appendable` does it take steps before Arrived.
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
  friend class TableJournal;
  using Ranges = std::array<PoolRule::Range, kernels::kMaxPools>;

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
    bool offloaded = false;  // Its points then have only their lengths.
    ResumePoint committed;   // A point holds a reference to each of its pages.
    ResumePoint previous;
    std::vector<int32_t> context;  // The full pages of the context pool, with a reference each.
    std::map<uint32_t, ResumePoint> checkpoints;
    Content content;      // Up to `scheduled` or `prompt`.
    uint32_t prompt = 0;  // The tokens that it was created for.
    PrefixTree::Node* tip = nullptr;
    std::optional<v1::PageSplit> split;  // From HoldOwn, until it changes.
    PageSet shared;                      // What it holds while it is offloaded.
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
    bool at_every_block;    // It holds a resume point at each block's end.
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
  // A sequence that is neither arriving nor offloaded; the second to change it.
  absl::StatusOr<Sequence*> Settled(uint64_t id);
  absl::StatusOr<Sequence*> Changed(uint64_t id);
  std::optional<uint64_t> Repeated(std::string_view key, uint64_t origin) const;
  absl::Status CheckNewKey(std::string_view key) const;
  // Call it for any change to a sequence but those of steps and RecordTokens.
  void Changes(const Sequence& sequence);
  Sequence& Add(std::string_view key, uint64_t origin);

  // The result holds references of its own.
  absl::StatusOr<ResumePoint> ResumePointAt(const Sequence& sequence, uint32_t length);
  ResumePoint Select(std::span<const kernels::PageEntry> entries, uint32_t length);
  Ranges Needed(uint32_t length) const;
  void Unref(const kernels::PageEntry& entry) { pools_.Unref(entry.pool, entry.page); }
  void Clear(ResumePoint& point);
  void Shorten(Sequence& sequence, uint32_t pages);
  void DropPages(Sequence& sequence);
  void GivePages(Sequence& sequence, const v1::ExportedSequence& description, const PageSet& pages);
  void VoidSteps(Sequence& sequence) const;
  uint32_t Block() const { return pools_.rule(kernels::kContextPool).page_tokens(); }
  // Gets pages ready to be taken, and evicts prefixes for that.
  absl::Status Reserve(const Pools::Counts& wanted, Pools::Writer writer);
  // The same for the step that is drafted, which it may draft again.
  absl::Status ReserveStepPages(const v1::AppendRequest& append);
  // Moves pages together, so that the gaps between them hold `wanted`.
  absl::Status Compact(const Pools::Counts& wanted);
  // Calls `visit` with the pool and the number, which it may change, of each reference.
  static void ForPages(Sequence& sequence, absl::FunctionRef<void(uint32_t, int32_t&)> visit);
  absl::Status NeverFits(std::string_view what, const Pools::Counts& wanted) const;

  absl::Status CheckContent(const Content& content, uint32_t most_tokens) const;
  // Forgets what the sequence's tokens are from `length` on, but for those of its prompt.
  void CutContent(Sequence& sequence, uint32_t length) const;
  void Record(Sequence& sequence, uint32_t start, std::span<const uint32_t> ids) const;
  // Lets other sequences find the blocks that are committed, and then where it ends too.
  void Publish(Sequence& sequence);
  void Retire(Sequence& sequence);

  Step& Slot(uint64_t step) { return steps_[step % kernels::kStepSlots]; }
  static std::span<const kernels::PageEntry> HeldBy(const Step& step, uint32_t member);
  absl::StatusOr<const StepDescriptor*> AppendAgain(const v1::AppendRequest& request);
  bool Decodes(const v1::AppendRequest& request, int i, uint32_t start) const;
  absl::Status CheckBatch(const v1::AppendRequest& request) const;
  absl::Status CheckMember(const v1::AppendRequest& request, int i, const Sequence* sequence) const;
  absl::Status Draft(const v1::AppendRequest& request);
  uint32_t LeastStart(const Sequence& sequence) const;
  bool KeepsEveryBlock(const Sequence& sequence, uint32_t tokens) const;
  void AddMember(const Sequence& sequence, uint32_t tokens, uint32_t checkpoint, bool decodes,
                 Step& step);
  void TakePages(Step& step);
  // How many of each member's tokens the request accepts.
  absl::Status CountAccepted(const v1::CommitRequest& request,
                             std::span<const kernels::StepRun> runs);
  void Accept(Sequence& sequence, const Step& step, uint32_t member, uint32_t length,
              std::span<const uint32_t> ids);
  void MoveLaterSteps(Sequence& sequence, uint32_t lost);

  const v1::ModelSpec spec_;
  const Mover mover_;
  Pools pools_;
  PrefixTree prefixes_{pools_};
  std::vector<Sequence> sequences_;  // By row.
  std::vector<uint32_t> free_rows_;
  std::map<std::string, uint32_t, std::less<>> rows_by_key_;
  uint64_t serial_;

  std::array<Step, kernels::kStepSlots> steps_;
  uint64_t last_step_ = 0;
  uint64_t last_committed_ = 0;  // Or dropped. The steps after it are in steps_.
  uint64_t failed_steps_ = 0;
  TableJournal* journal_ = nullptr;  // Null unless the cache is durable.
  // While a journal's calls are made again, the tree is left alone and a step is given its pages.
  bool replaying_ = false;
  std::span<const int32_t> replayed_pages_;
  // Scratch of Append. The draft changes places with its slot once the step is certain.
  uint64_t appends_ = 0;
  Step draft_;
  std::vector<Wanted> wanted_;
  std::vector<uint32_t> accepted_;  // Scratch of Commit.
};

}  // namespace attnprep::service

#endif  // ATTNPREP_SERVICE_SEQUENCES_SEQUENCE_TABLE_H_
