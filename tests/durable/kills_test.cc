// Managed sequences through kills of their service.
#include <cuda_runtime_api.h>

#include <atomic>
#include <random>
#include <thread>

#include "absl/strings/numbers.h"
#include "tests/durable/durable_test.h"

namespace attnprep::test {
namespace {

constexpr uint32_t kChatTokens = 300;
constexpr uint32_t kChatStep = 23;

// Writes one sequence after another in a cache of its own, and remembers what was acknowledged.
class Chatter {
 public:
  Chatter(ClientOptions where, std::string cache, absl::Mutex& no_kill,
          const std::atomic<int>& killed, std::atomic<int>& commits)
      : where_(std::move(where)),
        cache_(std::move(cache)),
        no_kill_(no_kill),
        killed_(killed),
        commits_(commits) {}

  // Returns when the service has died, or `stop` is set.
  void Work(const std::atomic<bool>& stop, const ToyEngine::Sight& expected) {
    std::optional<ToyEngine> engine;
    {
      // A failure in these would end the process.
      const absl::ReaderMutexLock lock(no_kill_);
      killed_before_ = killed_;
      engine.emplace(Must(Client::Connect(where_)), cache_, ToySpec());
      Must(engine->sequences().Recover());
      Resume(engine->sequences());
    }
    absl::Status status;
    while (status.ok() && !stop && killed_ == killed_before_) status = Advance(*engine, expected);
    CHECK(status.ok() || killed_ != killed_before_) << status;
  }

  int checked = 0;

 private:
  // Finds what the last reply said, or what the call after it would have.
  void Resume(const Sequences& sequences) {
    const absl::StatusOr<v1::Sequence> found = sequences.Get("chat");
    if (!found.ok()) {
      CHECK(absl::IsNotFound(found.status())) << found.status();
      CHECK(id_ == 0 || length_ == kChatTokens) << "a sequence was lost";
      id_ = 0;
      return;
    }
    if (id_ != 0) {
      CHECK_EQ(found->id(), id_);
      CHECK(found->length() == length_ || found->length() == length_ + NextTokens())
          << found->length() << " tokens are left of " << length_;
    }
    id_ = found->id();
    length_ = found->length();
  }

  uint32_t NextTokens() const { return std::min(kChatStep, kChatTokens - length_); }

  absl::Status Advance(ToyEngine& engine, const ToyEngine::Sight& expected) {
    if (id_ == 0) {  // Every other one starts from the cached prefix of the one before.
      ABSL_ASSIGN_OR_RETURN(
          const v1::Sequence made,
          engine.sequences().Create("chat", Ids(1, kChatTokens), absl::StrCat(checked / 2)));
      id_ = made.id();
      length_ = made.length();
    } else if (length_ < kChatTokens) {
      ABSL_RETURN_IF_ERROR(engine.TryExtend(id_, Ids(1 + length_, NextTokens())));
      length_ += NextTokens();
      ++commits_;
    } else {
      {
        const absl::ReaderMutexLock lock(no_kill_);
        if (killed_ != killed_before_) return absl::UnavailableError("it was killed");
        CHECK(engine.Peek(id_, Ids(1 + kChatTokens, 1)) == expected) << "a row is wrong";
        ++checked;
      }
      ABSL_RETURN_IF_ERROR(engine.sequences().Release({id_}));
      id_ = 0;
    }
    return absl::OkStatus();
  }

  const ClientOptions where_;
  const std::string cache_;
  absl::Mutex& no_kill_;
  const std::atomic<int>& killed_;
  std::atomic<int>& commits_;
  int killed_before_ = 0;  // When it connected.
  uint64_t id_ = 0;
  uint32_t length_ = 0;
};

class KillsTest : public DurableTest {
 protected:
  ToyEngine::Sight Undisturbed() {
    ToyEngine engine(Join(), "undisturbed", ToySpec());
    const uint64_t id = Must(engine.sequences().Create("chat")).id();
    engine.Extend(id, Ids(1, kChatTokens));
    return engine.Peek(id, Ids(1 + kChatTokens, 1));
  }
};
ON_BOTH_DEVICES(KillsTest);

TEST_P(KillsTest, AStepThatWasScheduledBeforeAKillRunsAndCommitsAfterIt) {
  const ToyEngine::Sight expected = Undisturbed();
  uint64_t id = 0;
  v1::Step step;
  {
    ToyEngine engine(Join(), "kv", ToySpec());
    ASSERT_OK(engine.sequences().DeclareWeights("first"));
    id = Must(engine.sequences().Create("chat", Ids(1, kChatTokens))).id();
    engine.Extend(id, Ids(1, 200));
    step = Must(engine.sequences().Append({{id, kChatTokens - 200}}));
  }
  Replace(SIGKILL);
  v1::CommitResponse reply;
  {
    ToyEngine engine(Join(), "kv", ToySpec());
    engine.Run(step, {Ids(201, kChatTokens - 200)}, {});
    reply = Must(engine.sequences().Commit(step.step()));
  }
  Replace(SIGKILL);
  {
    ToyEngine engine(Join(), "kv", ToySpec());
    EXPECT_EQ(Must(engine.sequences().Commit(step.step())).lengths(0), reply.lengths(0));
    EXPECT_EQ(engine.Peek(id, Ids(1 + kChatTokens, 1)), expected);
    EXPECT_FAILS(engine.sequences().DeclareWeights("second"), kFailedPrecondition, "\"first\"");
    ASSERT_OK(engine.sequences().Release({id}));
  }
  Replace(SIGTERM);
  ToyEngine engine(Join(), "kv", ToySpec());
  const v1::Sequence again = Must(engine.sequences().Create("again", Ids(1, kChatTokens + 1)));
  EXPECT_EQ(again.length(), kChatTokens);
  EXPECT_EQ(engine.Peek(again.id(), Ids(1 + kChatTokens, 1)), expected);
}

TEST_P(KillsTest, AnEngineThatWasCutOffInAStepRepeatsItWithTheSameClient) {
  const ToyEngine::Sight expected = Undisturbed();
  ToyEngine engine(Join(), "kv", ToySpec());
  const uint64_t id = Must(engine.sequences().Create("chat")).id();
  engine.Extend(id, Ids(1, 200));
  const TokenIds rest = Ids(201, kChatTokens - 200);
  engine.Run(Must(engine.sequences().Append({{id, kChatTokens - 200}})), {rest}, {.layers = 1});
  Replace(SIGKILL);
  ASSERT_TRUE(Eventually([&] { return absl::IsUnavailable(engine.Synchronize()); }));
  ASSERT_TRUE(Eventually([&] { return engine.sequences().Recover().ok(); }));
  engine.Extend(id, rest);
  EXPECT_EQ(engine.Peek(id, Ids(1 + kChatTokens, 1)), expected);
}

TEST_P(KillsTest, ASnapshotBesideAKeeperBringsBackNothingStaleAndLeavesNothingBehind) {
  const std::string snapshots = "--snapshot_dir=" + kept().folder() + "/state";
  Replace(SIGTERM, {snapshots});
  {
    ToyEngine engine(Join(), "kv", ToySpec());
    engine.Extend(Must(engine.sequences().Create("chat")).id(), Ids(1, 5));
  }
  Replace(SIGTERM, {snapshots});
  {
    ToyEngine engine(Join(), "kv", ToySpec());
    engine.Extend(Must(engine.sequences().Get("chat")).id(), Ids(6, 5));
  }
  for (const int signal : {SIGKILL, SIGTERM}) {
    Replace(signal, {snapshots});
    EXPECT_EQ(Must(Sequences(Join()->channel(), "kv").Get("chat")).length(), 10);
    EXPECT_EQ(Gauge("attnprep_snapshot_skipped_sequences"), 0);
  }
  EXPECT_THAT(RunProgram({ServiceBinary(), "snapshots", snapshots}).output,
              testing::HasSubstr("Snapshots: 1."));
}

// $ATTNPREP_KILLS gives their number.
TEST_P(KillsTest, SoakAtRandomMoments) {
  int kills = 8;
  if (const char* given = std::getenv("ATTNPREP_KILLS")) CHECK(absl::SimpleAtoi(given, &kills));
  const ToyEngine::Sight expected = Undisturbed();
  absl::Mutex no_kill;
  std::atomic<int> killed = 0, commits = 0;
  std::vector<Chatter> chatters;
  for (const char* cache : {"a", "b", "c"}) {
    const ToyEngine maker(Join(), cache, ToySpec());
    chatters.emplace_back(Where(), cache, no_kill, killed, commits);
  }
  const auto held = [&] {
    const std::filesystem::directory_iterator files(
        absl::StrCat("/proc/", kept().keeper().pid(), "/fd"));
    size_t free = 0, total = 0;
    if (on_gpu()) CHECK_EQ(cudaMemGetInfo(&free, &total), cudaSuccess);
    return std::pair(std::distance(begin(files), end(files)), total - free);
  };
  const auto before = held();

  std::atomic<bool> stop = false;
  std::vector<std::jthread> threads;
  threads.reserve(chatters.size());
  for (Chatter& chatter : chatters) {
    threads.emplace_back([&] {
      while (!stop) chatter.Work(stop, expected);
    });
  }
  std::mt19937 random(1);
  for (int i = 0; i < kills; ++i) {
    // Each service does some work, however slow the build is.
    const int earlier = commits;
    EXPECT_TRUE(Eventually([&] { return commits > earlier; }));
    absl::SleepFor(absl::Milliseconds(random() % 200));
    const absl::MutexLock lock(no_kill);
    absl::SleepFor(absl::Microseconds(random() % 5000));  // Into the calls that follow a check.
    ++killed;
    Replace(SIGKILL);
    if (killed % 20 == 0) std::cout << killed << " kills so far\n" << std::flush;
  }
  stop = true;
  threads.clear();

  int checked = 0;
  for (const Chatter& chatter : chatters) checked += chatter.checked;
  std::cout << kills << " kills, " << commits << " commits, " << checked << " sequences checked\n"
            << std::flush;
  for (const char* cache : {"a", "b", "c"}) {
    ToyEngine engine(Join(), cache, ToySpec());
    Must(engine.sequences().Recover());
    for (const v1::Sequence& left : Must(engine.sequences().List())) {
      if (left.length() < kChatTokens) {
        engine.Extend(left.id(), Ids(1 + left.length(), kChatTokens - left.length()));
      }
      EXPECT_EQ(engine.Peek(left.id(), Ids(1 + kChatTokens, 1)), expected);
      ASSERT_OK(engine.sequences().Release({left.id()}));
    }
    const v1::CacheStatus status = Must(engine.sequences().Status());
    for (const v1::PoolStatus& pool : status.pools()) EXPECT_EQ(pool.used_pages(), 0);
  }
  // The GPU's free memory is everybody's, so other work that began meanwhile gets time to end.
  const auto no_leak = [&] {
    const auto after = held();
    return after.first <= before.first && after.second <= before.second + (32 << 20);
  };
  EXPECT_TRUE(Eventually(no_leak, absl::Seconds(3) * kills));
}

}  // namespace
}  // namespace attnprep::test
