// One budget serves any mix of chats.
#include <numeric>
#include <random>
#include <sstream>

#include "tests/model/toy_test.h"
#include "tests/sequences/table_fixture.h"

namespace attnprep::service {
namespace {

constexpr uint64_t kBudget = 3'000'000'000;

// The parameter says whether chats give their prompts, so that their pages stay cached.
class BudgetTest : public TableTest, public testing::WithParamInterface<bool> {
 protected:
  BudgetTest() {
    v1::ModelSpec spec;
    spec.set_preset("deepseek-v4-flash");
    spec.set_managed(true);
    spec.set_budget_bytes(kBudget);
    spec.set_max_context(65'536);
    model_ = Must(LayOutModel(spec)).model;
    table_.emplace(model_, 0);
  }

  // Prefills a new chat, with shorter steps once pages run short. False if not all of it fits.
  bool AddChat(uint32_t tokens) {
    std::vector<uint32_t> prompt(GetParam() ? tokens : 0);
    std::iota(prompt.begin(), prompt.end(), ++keys_);
    chats_.push_back(Must(Create(absl::StrCat(keys_), prompt)));
    for (uint32_t most = 8192; tokens > 0;) {
      const uint32_t count = std::min(tokens, most);
      const absl::Status status = table_->Append(Request({{chats_.back(), count}})).status();
      if (status.ok()) {
        Must(Commit(table_->last_step()));
        tokens -= count;
        continue;
      }
      EXPECT_TRUE(absl::IsResourceExhausted(status)) << status;
      most /= 4;
      if (most < 512) return false;
    }
    return true;
  }

  // Adds chats until one does not fit, and returns the share of the budget that is in use.
  double Fill(uint32_t tokens) {
    while (AddChat(tokens)) {
    }
    const std::vector<uint32_t> used = Used();
    double bytes = 0;
    for (int p = 0; p < model_.pools_size(); ++p) bytes += used[p] * model_.pools(p).page_bytes();
    RecordProperty(absl::StrCat("fill", ++fills_),
                   absl::StrCat(bytes / kBudget, " by ", chats_.size()));
    return bytes / kBudget;
  }

  void ReleaseAtRandom(size_t count) {
    std::ranges::shuffle(chats_, random_);
    for (; count > 0; --count, chats_.pop_back()) table_->Release(chats_.back());
  }

  v1::Model model_;
  std::vector<uint64_t> chats_;
  std::mt19937 random_{1};
  uint32_t keys_ = 0;
  int fills_ = 0;
};
INSTANTIATE_TEST_SUITE_P(Prompts, BudgetTest, testing::Bool());

TEST_P(BudgetTest, ShortChatsAndLongOnesFillItInTurn) {
  for (const uint32_t tokens : {500, 60'000, 500, 60'000, 4'000}) {
    EXPECT_GE(Fill(tokens), 0.9) << tokens;
    ReleaseAtRandom(chats_.size());
  }
}

TEST_P(BudgetTest, LongChatsTakeThePlaceOfShortOnesLittleByLittle) {
  EXPECT_GE(Fill(500), 0.9);
  std::vector<uint64_t> short_chats = std::exchange(chats_, {});
  std::ranges::shuffle(short_chats, random_);
  while (!short_chats.empty()) {
    for (int i = 0; i < 50 && !short_chats.empty(); ++i, short_chats.pop_back()) {
      table_->Release(short_chats.back());
    }
    EXPECT_GE(Fill(60'000), 0.9) << short_chats.size() << " short chats are left";
  }
  for (size_t long_chats = chats_.size(); long_chats > 0; --long_chats) {
    table_->Release(chats_.front());
    chats_.erase(chats_.begin());
    EXPECT_GE(Fill(500), 0.9);
  }
}

TEST_P(BudgetTest, ItStaysFullWhileChatsComeAndGo) {
  for (int round = 0; round < 30; ++round) {
    EXPECT_GE(Fill(100 + random_() % 3000), 0.9) << round;
    ReleaseAtRandom(chats_.size() / 3);
  }
}

class CompactionTest : public test::ToyTest {};
ON_BOTH_DEVICES(CompactionTest);

TEST_P(CompactionTest, SequencesKeepTheirRowsWhenTheirPagesMove) {
  v1::ModelSpec spec = test::ToySpec();
  spec.set_max_sequences(64);
  spec.set_max_step_sequences(1);
  spec.set_budget_bytes(12 << 20);
  test::ToyEngine engine(client(), "cache", spec);
  Sequences& sequences = engine.sequences();
  const auto exported = [&](uint64_t id) {
    std::stringstream file;
    CHECK_OK(sequences.Export(Sequences::Source(id), file));
    return file.str();
  };
  std::map<uint64_t, std::string> kept;
  std::mt19937 random(1);
  for (uint32_t chat = 1; chat <= 150; ++chat) {
    const test::TokenIds tokens = test::Ids(1000 * chat, 1 + random() % (chat % 8 == 0 ? 400 : 20));
    const uint64_t id = Must(sequences.Create(absl::StrCat(chat), tokens)).id();
    absl::StatusOr<v1::Step> step;
    while (!(step = sequences.Append({{id, static_cast<uint32_t>(tokens.size())}})).ok()) {
      EXPECT_GT(Sequences::Missing(step.status()).pages_size(), 0) << step.status();
      const auto victim = std::next(kept.begin(), random() % kept.size());
      ASSERT_EQ(exported(victim->first), victim->second);
      ASSERT_OK(sequences.Release({victim->first}));
      kept.erase(victim);
    }
    engine.Run(*step, {tokens}, {});
    Must(sequences.Commit(step->step()));
    kept[id] = exported(id);
  }
  for (const auto& [id, bytes] : kept) ASSERT_EQ(exported(id), bytes);
  EXPECT_GT(Metric("attnprep_pool_moved_pages_total"), 0);
  ExpectNoFaults();
}

}  // namespace
}  // namespace attnprep::service
