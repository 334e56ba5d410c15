// The reading half of TableJournal.
#include <algorithm>
#include <cstring>
#include <map>
#include <utility>

#include "absl/container/flat_hash_map.h"
#include "absl/status/status_macros.h"
#include "absl/strings/str_cat.h"
#include "service/sequences/table_journal.h"

namespace attnprep::service {

// Applies records to a table whose pools count nothing true until Finish.
class TableJournal::Reader {
 public:
  Reader(const v1::Model& model, SequenceTable& table, Moves& moves)
      : model_(model), table_(table), moves_(moves) {
    table_.replaying_ = true;
  }

  absl::Status Apply(std::string_view bytes) {
    if (!record_.ParseFromString(bytes)) return absl::DataLossError("a record cannot be parsed");
    if (record_.has_counters()) Load(record_.counters());
    for (v1::JournalCall& call : *record_.mutable_calls()) ABSL_RETURN_IF_ERROR(Repeat(call));
    for (const v1::JournalSequence& sequence : record_.sequences()) Load(sequence);
    for (v1::JournalNode& node : *record_.mutable_nodes()) {
      v1::JournalNode& known = nodes_[node.id()];
      if (known.id() != 0) {
        node.set_parent(known.parent());
        node.set_length(known.length());
        node.mutable_name()->swap(*known.mutable_name());
        node.mutable_hash()->swap(*known.mutable_hash());
      }
      known.Swap(&node);
    }
    for (const uint64_t id : record_.evicted()) nodes_.erase(id);
    if (!record_.moves().empty()) Fill(record_.moves(), moves_.all);
    moves_.copies = std::max(moves_.copies, record_.copies());
    return Verdict();
  }

  absl::Status Finish() {
    table_.replaying_ = false;
    table_.pools_ = Pools(model_);
    table_.pools_.SetSteps(table_.last_committed_, table_.last_step_);
    table_.free_rows_.clear();
    for (uint32_t row = table_.sequences_.size(); row-- > 0;) {
      const Sequence& sequence = table_.sequences_[row];
      if (sequence.id == 0) {
        table_.free_rows_.push_back(row);
        continue;
      }
      Expect(table_.rows_by_key_.emplace(sequence.key, row).second, "a key names two sequences");
      Count(sequence);
    }
    for (uint64_t number = table_.last_committed_ + 1; number <= table_.last_step_; ++number) {
      const SequenceTable::Step& step = table_.Slot(number);
      for (uint32_t i = 0; i < step.members.size(); ++i) Count(SequenceTable::HeldBy(step, i));
    }
    PlantTree();
    for (const Pools::Move& move : moves_.all) {
      Expect(move.to < move.from && move.from + move.bytes <= model_.shared_bytes(),
             "a page is moved outside the cache");
    }
    Expect(table_.pools_.FreeTheRest(std::move(held_)), "two pages overlap");
    return Verdict();
  }

 private:
  using Sequence = SequenceTable::Sequence;

  bool Expect(bool holds, std::string_view otherwise) {
    if (!holds && problem_.empty()) problem_ = otherwise;
    return holds;
  }
  absl::Status Verdict() const {
    return problem_.empty() ? absl::OkStatus() : absl::DataLossError(problem_);
  }
  bool CheckPage(uint32_t pool, int32_t page) {
    return Expect(table_.pools_.Has(pool, page), "a page is outside its pool");
  }

  template <typename Vector>
  void Fill(std::string_view bytes, Vector& elements) {
    elements.resize(bytes.size() / sizeof(elements[0]));
    if (!Expect(bytes.size() % sizeof(elements[0]) == 0, "an array is cut short")) return;
    bytes.copy(reinterpret_cast<char*>(elements.data()), bytes.size());
  }
  template <typename Vector>
  void FillEntries(std::string_view bytes, Vector& entries) {
    Fill(bytes, entries);
    for (const kernels::PageEntry& entry : entries) CheckPage(entry.pool, entry.page);
  }
  ResumePoint Point(const v1::JournalPoint& saved) {
    ResumePoint point = {.length = saved.length()};
    FillEntries(saved.entries(), point.entries);
    return point;
  }

  void Load(const v1::JournalCounters& counters) {
    table_.serial_ = counters.serial();
    table_.last_step_ = counters.last_step();
    table_.last_committed_ = counters.last_committed();
    table_.failed_steps_ = counters.failed_steps();
    if (!Expect(counters.steps_size() == kernels::kStepSlots &&
                    table_.last_step_ - table_.last_committed_ <= kernels::kStepSlots,
                "the steps do not fit the ring")) {
      return;
    }
    for (int slot = 0; slot < kernels::kStepSlots; ++slot) {
      const v1::JournalStep& saved = counters.steps(slot);
      SequenceTable::Step& step = table_.steps_[slot];
      SequenceTable::StepDescriptor& descriptor = step.descriptor;
      saved.header().copy(reinterpret_cast<char*>(&descriptor.header), sizeof(descriptor.header));
      Fill(saved.requests(), descriptor.requests);
      FillEntries(saved.entries(), descriptor.entries);
      Fill(saved.copies(), descriptor.copies);
      descriptor.decode_sequences = saved.decode_sequences();
      for (const v1::JournalMember& member : saved.members()) {
        step.members.push_back({.id = member.id(),
                                .epoch = member.epoch(),
                                .first_held = member.first_held(),
                                .checkpoint = member.checkpoint(),
                                .at_every_block = member.at_every_block(),
                                .earlier_slot = member.earlier_slot(),
                                .earlier_member = member.earlier_member()});
      }
      Expect(step.members.size() == descriptor.requests.size(), "a step lacks members");
      if (!saved.failure().empty()) step.failure = absl::AbortedError(saved.failure());
      step.result = saved.result();
    }
  }

  void Load(const v1::JournalSequence& saved) {
    if (!Expect(saved.row() < table_.sequences_.size(), "a sequence is outside the table")) return;
    table_.serial_ = std::max(table_.serial_, saved.id() >> 16);
    Sequence& sequence = table_.sequences_[saved.row()] = {};
    if (saved.id() == 0) return;
    sequence.id = saved.id();
    sequence.key = saved.key();
    sequence.epoch = saved.epoch();
    sequence.scheduled = saved.scheduled();
    sequence.head_slot = saved.head_slot();
    sequence.head_member = saved.head_member();
    sequence.synced = saved.synced();
    sequence.owns_tail = saved.owns_tail();
    sequence.arriving = saved.arriving();
    sequence.appendable = saved.appendable();
    sequence.offloaded = saved.offloaded();
    sequence.committed = Point(saved.committed());
    sequence.previous = Point(saved.previous());
    for (const v1::JournalPoint& point : saved.checkpoints()) {
      sequence.checkpoints[point.length()] = Point(point);
    }
    sequence.context.assign(saved.context().begin(), saved.context().end());
    for (const int32_t page : sequence.context) CheckPage(kernels::kContextPool, page);
    if (saved.has_salt()) sequence.content.salt = saved.salt();
    sequence.content.token_ids.assign(saved.token_ids().begin(), saved.token_ids().end());
    sequence.content.block_hashes.assign(saved.block_hashes().begin(), saved.block_hashes().end());
    sequence.prompt = saved.prompt();
    if (saved.has_split()) sequence.split = saved.split();
    for (const std::string& bytes : saved.shared()) {
      Fill(bytes, sequence.shared.emplace_back());
      for (const auto& live : sequence.shared.back()) {
        CheckPage(sequence.shared.size() - 1, live.page);
      }
    }
    sequence.origin = saved.origin();
  }

  absl::Status Repeat(v1::JournalCall& call) {
    if (call.has_record_tokens()) return table_.RecordTokens(call.record_tokens());
    if (call.has_append()) {
      v1::JournalAppend& saved = *call.mutable_append();
      v1::AppendRequest& request = *saved.mutable_rest();
      request.set_step(table_.last_step_ + 1);
      request.mutable_sequences()->Swap(saved.mutable_sequences());
      request.mutable_tokens()->Swap(saved.mutable_tokens());
      table_.replayed_pages_ = saved.pages();
      return table_.Append(request).status();
    }
    if (!table_.HasUncommittedSteps()) return absl::DataLossError("a step was never scheduled");
    if (call.cancel()) {
      table_.CancelLast();
      return absl::OkStatus();
    }
    if (!call.has_commit()) return absl::DataLossError("a call is of an unknown kind");
    v1::JournalCommit& saved = *call.mutable_commit();
    v1::CommitRequest request;
    request.set_step(table_.last_committed_ + 1);
    request.mutable_accepted()->Swap(saved.mutable_accepted());
    request.mutable_token_ids()->Swap(saved.mutable_token_ids());
    std::vector<kernels::StepRun> runs;
    Fill(saved.runs(), runs);
    if (!runs.empty() && runs.size() != table_.Slot(request.step()).members.size()) {
      return absl::DataLossError("a commit is that of another step");
    }
    const absl::Status status = table_.Commit(request, response_, saved.objection(), runs);
    return absl::IsAborted(status) ? absl::OkStatus() : status;
  }

  void Count(uint32_t pool, int32_t page) {
    if (table_.pools_.references(pool, page) == 0) held_.emplace_back(pool, page);
    table_.pools_.Ref(pool, page);
  }
  void Count(std::span<const kernels::PageEntry> entries) {
    for (const kernels::PageEntry& entry : entries) Count(entry.pool, entry.page);
  }
  void Count(const Sequence& sequence) {
    for (const int32_t page : sequence.context) Count(kernels::kContextPool, page);
    Count(sequence.committed.entries);
    Count(sequence.previous.entries);
    for (const auto& [length, point] : sequence.checkpoints) Count(point.entries);
    for (uint32_t pool = 0; pool < sequence.shared.size(); ++pool) {
      for (const auto& live : sequence.shared[pool]) Count(pool, live.page);
    }
  }

  void PlantTree() {
    absl::flat_hash_map<uint64_t, PrefixTree::Node*> planted = {{0, nullptr}};
    for (auto& [id, saved] : nodes_) {
      const auto parent = planted.find(saved.parent());
      if (!Expect(parent != planted.end(), "a cached prefix lacks its start")) return;
      PrefixTree::Node node = {.parent = parent->second,
                               .name = std::move(*saved.mutable_name()),
                               .length = saved.length(),
                               .page = saved.page(),
                               .resumable = saved.resumable(),
                               .last_use = saved.last_use(),
                               .hash = std::move(*saved.mutable_hash()),
                               .id = id};
      FillEntries(saved.point(), node.point);
      if (node.page != 0) CheckPage(kernels::kContextPool, node.page);
      if (!problem_.empty()) return;
      if (node.page != 0) held_.emplace_back(kernels::kContextPool, node.page);
      for (const kernels::PageEntry& entry : node.point) {
        held_.emplace_back(uint32_t{entry.pool}, entry.page);
      }
      PrefixTree::Node* added = table_.prefixes_.Restore(std::move(node));
      if (!Expect(added != nullptr, "a prefix is cached twice")) return;
      planted[id] = added;
    }
  }

  const v1::Model& model_;
  SequenceTable& table_;
  v1::JournalRecord record_;
  v1::CommitResponse response_;
  std::map<uint64_t, v1::JournalNode> nodes_;
  std::vector<std::pair<uint32_t, int32_t>> held_;  // Pools and pages.
  Moves& moves_;
  std::string problem_;
};

absl::StatusOr<std::unique_ptr<TableJournal>> TableJournal::Attach(const v1::Model& model,
                                                                   SequenceTable& table,
                                                                   Journal& journal) {
  std::unique_ptr<TableJournal> follower(new TableJournal(table, journal));
  const absl::Status read = [&]() -> absl::Status {
    ABSL_ASSIGN_OR_RETURN(const std::vector<std::string_view> records, journal.Read());
    if (records.empty()) return absl::OkStatus();
    Reader reader(model, table, follower->moves_);
    for (const std::string_view record : records) ABSL_RETURN_IF_ERROR(reader.Apply(record));
    return reader.Finish();
  }();
  if (!read.ok()) {
    return absl::DataLossError(absl::StrCat("its sequences fail a check: ", read.message()));
  }
  // The next service would do these again, so they need no record until something else changes.
  for (SequenceTable::Sequence& sequence : table.sequences_) {
    if (sequence.id == 0) continue;
    if (sequence.arriving) {
      table.Release(sequence.id);
    } else {
      table.Publish(sequence);
    }
  }
  table.journal_ = follower.get();
  table.prefixes_.ReportChangesTo(&follower->nodes_);
  return follower;
}

}  // namespace attnprep::service
