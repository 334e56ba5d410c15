// A table that is made from another's journal must be the same table, and must go on as one.
#include "service/sequences/table_journal.h"

#include <random>

#include "google/protobuf/util/message_differencer.h"
#include "service/model/model.h"
#include "tests/model/toy_engine.h"
#include "tests/service/fixture.h"

namespace attnprep::test {
namespace {

using service::SequenceTable;
using service::TableJournal;

// What one service has of a cache.
struct Holder {
  Holder(const v1::Model& model, std::span<uint64_t> memory)
      : table(model, /*first_serial=*/7,
              [this](std::span<const service::Pools::Move> moves) {
                follower->BeginMoves(moves);
                while (!follower->moves().done()) follower->Copied();
                return absl::OkStatus();
              }),
        journal(std::as_writable_bytes(memory)),
        follower(Must(TableJournal::Attach(model, table, journal))) {}

  SequenceTable table;
  service::Journal journal;
  std::unique_ptr<TableJournal> follower;
};

class TableJournalTest : public testing::TestWithParam<std::string> {
 protected:
  TableJournalTest() {
    v1::ModelSpec spec = ToySpec(GetParam());
    spec.set_expected_context(256);  // So that prefixes are evicted.
    model_ = Must(service::LayOutModel(spec)).model;
    holder_ = std::make_unique<Holder>(model_, memory_);
  }

  uint32_t Below(uint32_t limit) { return random_() % limit; }
  SequenceTable& table() { return holder_->table; }
  v1::CacheStatus Status(const SequenceTable& table) const {
    v1::CacheStatus status;
    for (int p = 0; p < model_.pools_size(); ++p) status.add_pools();
    table.Report(status);
    return status;
  }

  // Many of these are refused, which must leave a journal that is as good.
  void Act() {
    const auto all = table().List("", 100).sequences();
    const v1::Sequence one = all.empty() ? v1::Sequence() : all[Below(all.size())];
    const std::string key = absl::StrCat(Below(1000));
    switch (Below(20)) {
      case 0:
      case 1: {
        v1::CreateSequenceRequest request;
        request.set_key(key);
        for (const uint32_t id : Ids(1 + Below(6), Below(2) * Below(600)))
          request.add_token_ids(id);
        return table().Create(request).IgnoreError();
      }
      case 2:
      case 3:
        return static_cast<void>(table().Release(one.id()));
      case 4:
        return table().Fork(one.id(), key, one.previous_length()).IgnoreError();
      case 5:
        return table().Truncate(one.id(), one.previous_length()).IgnoreError();
      case 6:
        table().Unpin(one.id(), one.previous_length()).IgnoreError();
        return table().Pin(one.id(), one.length()).IgnoreError();
      case 7:
        if (Below(4) == 0) return static_cast<void>(table().Recover());
        if (table().HasUncommittedSteps()) table().CancelLast();
        return;
      case 8:
        return Move(one, key);
      case 9: {
        v1::RecordTokensRequest request;
        request.set_sequence(one.id());
        for (const uint32_t id : Ids(1, one.length())) request.add_token_ids(id);
        if (Below(30) == 0) table().ForgetPrefixes(/*for_good=*/Below(2) == 0);
        return table().RecordTokens(request).IgnoreError();
      }
      default:
        return Below(2) == 0 ? Schedule(all) : Commit();
    }
  }

  void Schedule(const google::protobuf::RepeatedPtrField<v1::Sequence>& all) {
    v1::AppendRequest request;
    request.set_step(table().last_step() + 1);
    for (const v1::Sequence& sequence : all) {
      if (Below(2) == 0) continue;
      request.add_sequences(sequence.id());
      request.add_tokens(1 + Below(Below(2) == 0 ? 6 : 300));
    }
    table().Append(request).IgnoreError();
  }

  void Commit() {
    if (!table().HasUncommittedSteps()) return;
    v1::CommitRequest request;
    const v1::CacheStatus status = Status(table());
    request.set_step(status.next_step() - status.uncommitted_steps());
    std::vector<kernels::StepRun> runs;
    for (const kernels::StepRequest& asked : table().Descriptor(request.step()).requests) {
      const uint32_t kept = asked.tokens <= 6 ? 1 + Below(asked.tokens) : asked.tokens;
      runs.push_back({.start = asked.start + (Below(30) == 0 ? 1 : 0), .tokens = kept});
      if (request.step() % 2 == 0) continue;
      request.add_accepted(kept);
      for (const uint32_t id : Ids(1 + asked.start, kept)) request.add_token_ids(id);
    }
    v1::CommitResponse response;
    table().Commit(request, response, Below(20) == 0 ? "failed" : "", runs).IgnoreError();
  }

  // Offloads a sequence, or imports a copy of it.
  void Move(const v1::Sequence& sequence, const std::string& key) {
    v1::ExportedSequence description;
    const bool offload = Below(2) == 0;
    const auto held = offload ? table().HoldOwn(sequence.id(), description)
                              : table().Hold(sequence.id(), description);
    if (!held.ok()) return;
    table().Drop(*held);
    if (offload) return table().Offload(sequence.id()).IgnoreError();
    SequenceTable::PageSet pages = Must(table().PagesNeeded(description, sequence.offloaded()));
    if (sequence.offloaded()) {
      if (!table().Take(pages).ok()) return;
      EXPECT_OK(table().Return(description, pages));
    } else {
      description.set_key(key);
      const auto id = table().Adopt(description, /*appendable=*/false, pages);
      if (!id.ok()) return;
      holder_->follower->Flush();
      table().Arrived(*id, 4);
    }
    table().Drop(pages);
  }

  std::mt19937 random_{1};
  v1::Model model_;
  std::vector<uint64_t> memory_ = std::vector<uint64_t>(1 << 15);  // It fills up now and then.
  std::unique_ptr<Holder> holder_;
};
INSTANTIATE_TEST_SUITE_P(Of, TableJournalTest, testing::Values("deepseek_v4", "glm_moe_dsa"));

TEST_P(TableJournalTest, TheNextServiceHasTheSameSequencesStepsAndPrefixes) {
  uint64_t cached = 0, evicted = 0;
  for (int round = 0; round < 300; ++round) {
    SCOPED_TRACE(round);
    for (uint32_t acts = 1 + Below(40); acts > 0; --acts) {
      Act();
      holder_->follower->Flush();
    }
    auto next = std::make_unique<Holder>(model_, memory_);
    v1::JournalRecord was = holder_->follower->Checkpoint(), is = next->follower->Checkpoint();
    // Sequences add their blocks to the tree sooner than they would have, with their own pages.
    std::set<std::pair<uint64_t, std::string>> nodes;
    for (const v1::JournalNode& node : is.nodes()) {
      nodes.emplace(node.id(), node.name() + node.point());
    }
    for (const v1::JournalNode& node : was.nodes()) {
      ASSERT_TRUE(nodes.contains({node.id(), node.name() + node.point()}));
    }
    was.clear_nodes();
    is.clear_nodes();
    std::string differences;
    {
      google::protobuf::util::MessageDifferencer differencer;
      differencer.ReportDifferencesToString(&differences);
      differencer.Compare(was, is);
    }
    ASSERT_EQ(differences, "");
    for (int p = 0; p < model_.pools_size(); ++p) {
      ASSERT_EQ(Status(next->table).pools(p).used_pages(), Status(table()).pools(p).used_pages());
    }
    cached += Status(next->table).pools(0).cached_pages();
    evicted += table().prefixes().TakeCounts().evicted_blocks;
    if (Below(3) == 0) holder_ = std::move(next);
  }
  EXPECT_GT(cached, 0);
  EXPECT_GT(evicted, 0);

  // All pages can be had again.
  table().Recover();
  const v1::ListSequencesResponse left = table().List("", 100);
  for (const v1::Sequence& sequence : left.sequences()) table().Release(sequence.id());
  SequenceTable::PageSet all(model_.pools_size());
  all[0].resize(Status(SequenceTable(model_, 1)).pools(0).pages());
  // The last one may be lost to alignment.
  if (SequenceTable::PageSet same = all; !SequenceTable(model_, 1).Take(same).ok())
    all[0].pop_back();
  EXPECT_OK(table().Take(all));
}

TEST_P(TableJournalTest, AnUnfinishedImportGoesAndNoImportGetsThePagesOfAnUncommittedStep) {
  v1::ExportedSequence description;
  description.set_key("arriving");
  description.set_length(300);
  SequenceTable::PageSet pages = Must(table().PagesNeeded(description));
  ASSERT_OK(table().Adopt(description, /*appendable=*/false, pages));
  v1::CreateSequenceRequest create;
  create.set_key("running");
  const uint64_t id = Must(table().Create(create));
  holder_->follower->Flush();
  v1::AppendRequest request;
  request.set_step(1);
  request.add_sequences(id);
  request.add_tokens(1);
  const int32_t page = Must(table().Append(request))->entries[0].page;
  holder_->follower->Flush();

  holder_ = std::make_unique<Holder>(model_, memory_);
  EXPECT_FAILS(table().Find("arriving"), kNotFound);
  EXPECT_EQ(Status(table()).pools(0).used_pages(), 1);
  EXPECT_EQ(Must(table().Append(request))->entries[0].page, page);
  pages = Must(table().PagesNeeded(description));
  EXPECT_FAILS(table().Take(pages), kResourceExhausted);
  EXPECT_EQ(table().Recover(), 1);
  EXPECT_OK(table().Take(pages));
}

TEST_P(TableJournalTest, ARecordThatNamesAPageOutsideItsPoolIsRefused) {
  v1::JournalRecord record = holder_->follower->Checkpoint();
  v1::JournalSequence& sequence = *record.add_sequences();
  sequence.set_id(1 << 16);
  sequence.add_context(model_.pools(0).pages());
  ASSERT_TRUE(holder_->journal.Reset(record.SerializeAsString()));
  SequenceTable next(model_, 1);
  EXPECT_FAILS(TableJournal::Attach(model_, next, holder_->journal), kDataLoss, "outside its pool");
}

}  // namespace
}  // namespace attnprep::test
