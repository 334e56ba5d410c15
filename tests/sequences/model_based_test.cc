// Drives a small cache at random, and keeps beside it only what each sequence has accepted.
#include <deque>
#include <map>
#include <random>
#include <ranges>
#include <set>
#include <sstream>

#include "tests/model/toy_test.h"

namespace attnprep::test {
namespace {

constexpr uint32_t kMaxLength = 700;
constexpr size_t kMostSequences = 6;

// What a sequence should be.
struct Expected {
  void Cut(uint32_t to) {
    for (; length > to; chunks.pop_back()) {
      const uint32_t before = length - chunks.back().size();
      length = std::max(before, to);
      chunks.back().resize(length - before);
      if (!chunks.back().empty()) break;
    }
    checkpoints.erase(checkpoints.upper_bound(to), checkpoints.end());
    previous = 0;
    Void();
  }
  void Void() {
    scheduled = length;
    ++epoch;
  }

  TokenIds Tokens() const {
    TokenIds all;
    for (const TokenIds& chunk : chunks) all.insert(all.end(), chunk.begin(), chunk.end());
    return all;
  }

  std::vector<TokenIds> chunks;
  uint32_t length = 0;
  uint32_t previous = 0;
  std::set<uint32_t> checkpoints;
  uint32_t scheduled = 0;
  int epoch = 0;
};

class Driver {
 public:
  Driver(const std::shared_ptr<Client>& client, const std::string& name, v1::ModelSpec spec,
         int seed)
      : random_(seed),
        alone_(client, name + "-alone", spec),
        // So few pages that they are reused all the time, and sometimes run out.
        engine_(client, name, (spec.set_expected_context(1), spec)),
        sequences_(engine_.sequences()),
        model_(engine_.runner().layers().model()) {}

  void Act() {
    const uint32_t dice = Below(100);
    if (expected_.empty() || dice < 3) return static_cast<void>(Create());
    if (dice < 6) return FindEarlier();
    if (dice < 35) return Append();
    if (dice < 40) return RunNext();
    if (dice < 62) return Commit();
    if (dice < 66) return Cancel();
    if (dice < 71) return RunNext();
    if (dice < 72) return Crash();
    auto& [id, expected] = *std::next(expected_.begin(), Below(expected_.size()));
    Compare(id, expected);
    if (dice < 74) return Offload(id, expected);
    if (dice < 76) return NextTurn(id, expected);
    if (dice < 80) return Fork(id, expected);
    if (dice < 84) return Truncate(id, expected);
    if (dice < 88) return Pin(id, expected);
    if (dice < 92) return Copy(id, expected);
    if (dice < 95) return Verify(id, expected);
    Release(id);
  }

  void Finish() {
    while (!expected_.empty()) {
      Verify(expected_.begin()->first, expected_.begin()->second);
      Release(expected_.begin()->first);
    }
    Drain();
    EXPECT_GE(verified_, 5);
    EXPECT_GT(found_, 0);
    EXPECT_GT(moved_, 0);
    const v1::CacheStatus status = Must(sequences_.Status());
    for (const v1::PoolStatus& pool : status.pools())
      EXPECT_EQ(pool.used_pages(), 0) << pool.name();
  }

 private:
  struct Pending {
    v1::Step step;
    std::vector<Sequences::Tokens> batch;
    std::vector<TokenIds> tokens;
    std::vector<int> epochs;
    std::vector<int32_t> told;   // What the engine has kept, if it says.
    std::set<size_t> misplaced;  // Members that ran behind tokens which were then lost.
    bool ran = false;
  };

  uint32_t Below(size_t n) { return random_() % n; }
  std::string NewKey() { return absl::StrCat("key", ++keys_); }
  bool HasRoom() const { return expected_.size() < kMostSequences; }
  TokenIds NewTokens(uint32_t count) { return Ids((last_id_ += count) - count + 1, count); }

  bool IsShort(uint32_t count) const { return count <= model_.spec().max_draft_tokens(); }
  uint32_t SomeOf(uint32_t count) {
    return Below(3) > 0 ? count : IsShort(count) ? Below(count) : 0;
  }

  uint32_t ResumePoint(const Expected& expected) {
    if (model_.pools_size() == 1) return Below(expected.length + 1);
    std::vector<uint32_t> points = {expected.length, expected.previous};
    points.insert(points.end(), expected.checkpoints.begin(), expected.checkpoints.end());
    return points[Below(points.size())];
  }

  // No token is ever computed twice, so what is found has the rows of `earlier`.
  uint32_t Create(Expected earlier = {}) {
    if (!HasRoom()) return 0;
    TokenIds prompt = earlier.Tokens();
    prompt.push_back(NewTokens(1)[0]);
    const v1::Sequence sequence = Must(sequences_.Create(NewKey(), prompt));
    EXPECT_LE(sequence.length(), earlier.length);
    earlier.Cut(sequence.length());
    earlier.checkpoints.clear();
    expected_[sequence.id()] = earlier;
    found_ += sequence.length() > 0;
    return sequence.length();
  }

  void FindEarlier() {
    if (released_.empty()) return;
    Expected earlier = released_[Below(released_.size())];
    if (Below(2) == 0) earlier.Cut(Below(earlier.length + 1));
    Create(earlier);
  }

  // NOLINTNEXTLINE(performance-unnecessary-value-param): the original is erased meanwhile.
  void NextTurn(uint64_t id, Expected earlier) {
    Release(id);
    EXPECT_EQ(Create(earlier), earlier.length);
  }

  void Release(uint64_t id) {
    ASSERT_OK(sequences_.Release({id}));
    released_.push_back(expected_.extract(id).mapped());
  }

  // Others take its pages meanwhile.
  // NOLINTNEXTLINE(performance-unnecessary-value-param): the original is erased meanwhile.
  void Offload(uint64_t id, Expected expected) {
    std::stringstream file;
    if (expected.scheduled != expected.length) return;
    ASSERT_OK(sequences_.Export(Sequences::Source(id, /*own_pages=*/true), file));
    ASSERT_OK(sequences_.Offload(id));
    expected_.erase(id);
    Append();
    Drain();
    const absl::StatusOr<v1::ImportResponse> back = sequences_.Import({}, file);
    expected_[id] = expected;
    if (absl::IsResourceExhausted(back.status())) return Release(id);
    EXPECT_EQ(Must(back).sequence(), id);
  }

  void Append() {
    if (pending_.size() == 4) return Commit();
    Pending next;
    const uint32_t block = model_.pools(0).page_tokens();
    const bool decodes = Below(2) == 0;
    for (const auto& [id, expected] : expected_) {
      const uint32_t count = 1 + Below(decodes ? 6 : Below(2) == 0 ? 200 : 7);
      const uint32_t end = expected.scheduled + count;
      if (Below(decodes ? 8 : 2) == 0 || end > kMaxLength) continue;
      const uint32_t boundary = end / block * block;
      next.batch.push_back(
          {id, count, boundary > expected.scheduled && Below(2) == 0 ? boundary : 0});
      next.tokens.push_back(NewTokens(count));
      next.epochs.push_back(expected.epoch);
    }
    const absl::StatusOr<v1::Step> step = sequences_.Append(next.batch, Below(20), Below(8));
    if (absl::IsResourceExhausted(step.status())) return;
    next.step = Must(step);
    for (int b = 0; const Sequences::Tokens& tokens : next.batch) {
      EXPECT_EQ(next.step.starts(b++), expected_[tokens.sequence].scheduled);
      expected_[tokens.sequence].scheduled += tokens.count;
    }
    pending_.push_back(std::move(next));
  }

  void Cancel() {
    if (pending_.empty() || pending_.back().ran) return;
    const Pending& last = pending_.back();
    ASSERT_OK(sequences_.Cancel(last.step));
    for (size_t b = 0; b < last.batch.size(); ++b) {
      const auto found = expected_.find(last.batch[b].sequence);
      if (found != expected_.end() && found->second.epoch == last.epochs[b])
        found->second.scheduled -= last.batch[b].count;
    }
    pending_.pop_back();
  }

  void RunNext() {
    const auto next = std::ranges::find(pending_, false, &Pending::ran);
    if (next == pending_.end()) return;
    for (size_t b = 0, told = Below(2) * next->batch.size(); b < told; ++b) {
      next->told.push_back(SomeOf(next->batch[b].count));
    }
    engine_.Run(next->step, next->tokens, {.accepted = next->told});
    next->ran = true;
  }

  // The sequence's later steps go on from what is left, if they decode.
  void Lose(uint64_t id, Expected& expected, uint32_t lost, bool engine_knew) {
    for (Pending& later : pending_ | std::views::drop(1)) {
      const size_t b =
          std::ranges::find(later.batch, id, &Sequences::Tokens::sequence) - later.batch.begin();
      if (b == later.batch.size() || later.epochs[b] != expected.epoch) continue;
      if (b >= later.step.decode_sequences()) return expected.Void();
      if (later.ran && !engine_knew) later.misplaced.insert(b);
      ++moved_;
    }
    expected.scheduled -= lost;
  }

  void Commit() {
    if (pending_.empty()) return Append();
    const Pending& oldest = pending_.front();
    if (!oldest.ran) RunNext();
    std::vector<uint32_t> accepted, dropped;
    TokenIds ids;
    for (size_t b = 0; b < oldest.batch.size(); ++b) {
      const auto [id, count, checkpoint] = oldest.batch[b];
      const uint32_t kept = oldest.told.empty() ? count : oldest.told[b];
      accepted.push_back(std::min(kept, SomeOf(count)));
      ids.insert(ids.end(), oldest.tokens[b].begin(), oldest.tokens[b].begin() + accepted[b]);
      const auto found = expected_.find(id);
      const bool live = found != expected_.end() && found->second.epoch == oldest.epochs[b];
      if (!live || oldest.misplaced.contains(b)) dropped.push_back(b);
      if (!live) continue;
      Expected& expected = found->second;
      if (accepted[b] == 0 || oldest.misplaced.contains(b)) {
        expected.Void();
        continue;
      }
      expected.chunks.emplace_back(ids.end() - accepted[b], ids.end());
      expected.previous = std::exchange(expected.length, expected.length + accepted[b]);
      if (checkpoint > expected.previous && checkpoint <= expected.length) {
        expected.checkpoints.insert(checkpoint);
      }
      if (accepted[b] < count) Lose(id, expected, count - accepted[b], accepted[b] == kept);
    }
    EXPECT_THAT(Must(sequences_.Commit(oldest.step.step(), accepted, 0, ids)).dropped(),
                testing::ElementsAreArray(dropped));
    pending_.pop_front();
  }

  void Drain() {
    while (!pending_.empty()) Commit();
  }

  void Crash() {
    const auto next = std::ranges::find(pending_, false, &Pending::ran);
    if (next != pending_.end())
      engine_.Run(next->step, next->tokens, {.layers = static_cast<int>(Below(2))});
    ASSERT_OK(engine_.Synchronize());
    EXPECT_EQ(Must(sequences_.Recover()).dropped_steps(), pending_.size());
    pending_.clear();
    for (auto& [id, expected] : expected_) expected.Void();
  }

  void Fork(uint64_t id, Expected child) {
    if (!HasRoom()) return;
    child.Cut(ResumePoint(child));
    child.checkpoints.clear();
    expected_[Must(sequences_.Fork(id, NewKey(), child.length)).id()] = child;
  }

  void Truncate(uint64_t id, Expected& expected) {
    const uint32_t length = ResumePoint(expected);
    Must(sequences_.Truncate(id, length));
    length == expected.length ? expected.Void() : expected.Cut(length);
  }

  void Pin(uint64_t id, Expected& expected) {
    const uint32_t length = ResumePoint(expected);
    const bool unpin = expected.checkpoints.erase(length) > 0;
    Must(sequences_.Pin(id, length, unpin));
    if (!unpin && length > 0) expected.checkpoints.insert(length);
  }

  void Copy(uint64_t id, Expected copy) {
    if (!HasRoom()) return;
    std::stringstream file;
    ASSERT_OK(sequences_.Export(Sequences::Source(id), file));
    v1::ImportTarget target;
    target.set_key(NewKey());
    const absl::StatusOr<v1::ImportResponse> imported = sequences_.Import(target, file);
    if (absl::IsResourceExhausted(imported.status())) return;
    copy.Void();
    expected_[Must(imported).sequence()] = copy;
  }

  void Compare(uint64_t id, const Expected& expected) {
    const std::vector<v1::Sequence> all = Must(sequences_.List());
    ASSERT_EQ(all.size(), expected_.size());
    const v1::Sequence& actual = *std::ranges::find(all, id, &v1::Sequence::id);
    EXPECT_EQ(actual.length(), expected.length);
    EXPECT_EQ(Must(sequences_.TokenIds(actual.key())), expected.Tokens());
    EXPECT_EQ(actual.scheduled_length(), expected.scheduled);
    EXPECT_EQ(actual.previous_length(), expected.previous);
    EXPECT_THAT(actual.checkpoints(), testing::ElementsAreArray(expected.checkpoints));
  }

  // The probe ends the open groups, and so shows the compressors' state too. A short one shows more
  // of the window.
  void Verify(uint64_t id, const Expected& expected) {
    Drain();
    const TokenIds probe = NewTokens(Below(2) == 0 ? 4 : 128 - expected.length % 128);
    const auto step = sequences_.Append({{id, static_cast<uint32_t>(probe.size())}});
    if (absl::IsResourceExhausted(step.status())) return;
    const ToyEngine::Sight sight = engine_.Run(Must(step), {probe}, {.look = true})[0];
    Must(sequences_.Commit(step->step(), {0}));

    const uint64_t alone = Must(alone_.sequences().Create("alone")).id();
    for (const TokenIds& chunk : expected.chunks) alone_.Extend(alone, chunk);
    EXPECT_EQ(sight, alone_.Peek(alone, probe)) << "at length " << expected.length;
    ASSERT_OK(alone_.sequences().Release({alone}));
    ++verified_;
  }

  std::mt19937 random_;
  ToyEngine alone_;
  ToyEngine engine_;
  Sequences& sequences_;
  const v1::Model& model_;
  std::map<uint64_t, Expected> expected_;
  std::vector<Expected> released_;
  std::deque<Pending> pending_;
  uint32_t last_id_ = 0;
  int keys_ = 0;
  int verified_ = 0;
  int found_ = 0;
  int moved_ = 0;
};

class ModelBasedTest : public ToyTest {
 protected:
  void Drive(const v1::ModelSpec& spec, int actions) {
    // Other seeds come with --gtest_shuffle.
    const int seed = GTEST_FLAG_GET(shuffle) ? testing::UnitTest::GetInstance()->random_seed() : 1;
    Driver driver(client(), "cache", spec, seed);
    for (int i = 0; i < (on_gpu() ? 3 : 1) * actions; ++i) {
      driver.Act();
      ASSERT_FALSE(HasFailure()) << "action " << i << " of seed " << seed;
    }
    driver.Finish();
    ExpectNoFaults();
  }
};
ON_BOTH_DEVICES(ModelBasedTest);

TEST_P(ModelBasedTest, V4) { Drive(ToySpec(), 800); }

TEST_P(ModelBasedTest, V4WithRowState) {
  v1::ModelSpec spec = ToySpec();
  spec.set_row_state(true);
  spec.set_first_layer(2);
  Drive(spec, 400);
}

TEST_P(ModelBasedTest, V32) {
  v1::ModelSpec spec = ToySpec("deepseek_v32");
  spec.set_layer_count(1);
  Drive(spec, 400);
}

TEST_P(ModelBasedTest, Glm53Flash) {
  v1::ModelSpec spec = ToySpec("glm5_next");
  spec.set_layer_count(1);
  Drive(spec, 400);
}

}  // namespace
}  // namespace attnprep::test
