// Starting, stopping and restarting a service, and the tools that watch it.
#include <cuda_runtime_api.h>

#include <csignal>
#include <fstream>
#include <future>

#include "absl/strings/str_format.h"
#include "runtime/words.h"
#include "tests/operate/operate_test.h"

namespace attnprep::test {
namespace {

namespace fs = std::filesystem;
using testing::HasSubstr;

class LifecycleTest : public ToyTest {
 protected:
  // A cache "kv" of the toy model, whose config is in a file.
  std::string DeclareToy(std::string_view type = "deepseek_v4") {
    std::ofstream(folder_ / "config.json")
        << "\xEF\xBB\xBF" << ToySpec(type).config_json() << "\r\n";
    return absl::StrFormat(
        R"(--caches={"kv": {"model": {"config_file": "%s", "managed": true, "padded_heads": 1,
           "max_draft_tokens": 6, "max_sequences": 8, "max_step_tokens": 1024}}})",
        folder_ / "config.json");
  }
  std::string Snapshots() const { return "--snapshot-dir=" + folder_ / "state"; }

  // Returns once it has begun to drain.
  void Terminate() {
    kill(service().process().pid(), SIGTERM);
    ASSERT_TRUE(
        Eventually([&] { return absl::IsUnavailable(Client::Connect(Options()).status()); }));
  }

  // Leaves a snapshot with the sequences "a" and "b".
  void SaveTwo() {
    Start({Snapshots()});
    ToyEngine engine(Connect(), "kv", ToySpec());
    for (const char* key : {"a", "b"}) {
      engine.Extend(Must(engine.sequences().Create(key)).id(), Ids(1, 5));
    }
    ASSERT_EQ(service().process().Stop(SIGTERM), 0);
  }
  std::vector<std::string> Keys() {
    std::vector<std::string> keys;
    for (const v1::Sequence& sequence : Must(Sequences(Connect()->channel(), "kv").List())) {
      keys.push_back(sequence.key());
    }
    return keys;
  }

  const TemporaryFolder folder_;
};
ON_ALL_DEVICES(LifecycleTest);

TEST_P(LifecycleTest, ADeclaredCacheIsThereWhenTheServiceIsReady) {
  Start({DeclareToy()});
  EXPECT_EQ(Metric("attnprep_ready"), 1);
  v1::CreateCacheRequest request;
  request.set_name("kv");
  request.set_open_existing(true);
  *request.mutable_model() = ToySpec();
  const double taken = Metric(R"(attnprep_memory_bytes{use="cache"})");
  EXPECT_GE(taken, Must(client()->CreateCache(request)).info().bytes());
  EXPECT_EQ(Metric(R"(attnprep_memory_bytes{use="cache"})"), taken);
}

TEST(StartTest, BadDeclarationsAreNamed) {
  EXPECT_TRUE(RefusesToStart({"--caches=kv"}, "--caches must be JSON"));
  EXPECT_TRUE(RefusesToStart({R"(--caches={"kv": {}})"}, R"(cache "kv": it needs a "model")"));
  EXPECT_TRUE(RefusesToStart({R"(--caches={"kv": {"model": {"budget": 1}}})"}, "budget"));
  EXPECT_TRUE(RefusesToStart({R"(--caches={"kv": {"model": {"preset": "gpt"}}})"}, "glm-5"));
  EXPECT_TRUE(RefusesToStart(
      {R"(--caches={"kv": {"model": {"preset": "glm-5", "budget_bytes": 9}}})"}, "budget_bytes"));
  EXPECT_TRUE(
      RefusesToStart({R"(--caches={"kv": {"model": {"config_file": "/no/file"}}})"}, "/no/file"));
  EXPECT_TRUE(RefusesToStart({"--snapshot_dir=/dev/null/state"}, "--snapshot_dir"));
}

TEST_P(LifecycleTest, AStepInFlightFinishesAndItsSequenceIsBackAfterTheRestart) {
  Start({Snapshots(), "--drain_timeout=10m"});
  ToyEngine::Sight expected;
  {
    ToyEngine engine(Connect(), "kv", ToySpec());
    Sequences& sequences = engine.sequences();
    const uint64_t twin = Must(sequences.Create("twin")).id();
    const uint64_t id = Must(sequences.Create("chat")).id();
    engine.Extend(twin, Ids(1, 100));
    engine.Extend(twin, Ids(101, 31));
    expected = engine.Peek(twin, Ids(132, 125));
    ASSERT_OK(sequences.Release({twin}));
    engine.Extend(id, Ids(1, 100));
    const v1::Step step = Must(sequences.Append({{id, 31}}));

    Terminate();
    EXPECT_EQ(Metric("attnprep_ready"), 0);
    EXPECT_FAILS(sequences.Append({{id, 1}}), kUnavailable, "stopping");
    engine.Run(step, {Ids(101, 31)}, {});
    EXPECT_OK(sequences.Commit(step.step()));
    ASSERT_EQ(service().process().Stop(), 0);
  }
  Start({Snapshots()});
  ASSERT_THAT(Keys(), testing::ElementsAre("chat"));
  // It finds the cache, and so sets no weights.
  ToyEngine engine(Connect(), "kv", ToySpec());
  const v1::Sequence sequence = Must(engine.sequences().Get("chat"));
  EXPECT_EQ(sequence.length(), 131);
  EXPECT_EQ(engine.Peek(sequence.id(), Ids(132, 125)), expected);
  ExpectNoFaults();
}

TEST_P(LifecycleTest, ACallInFlightFinishes) {
  Start({"--drain_timeout=10m"});
  Engine engine(Options());
  bench::MainJob job = engine.NewJob({.tokens = 2, .heads = 1, .padded_heads = 1, .leased = false});
  v1::Fence& fence = *job.call().add_after();
  fence.set_timeline(runtime::kTimelines - 1);
  fence.set_value(1);
  auto call =
      std::async(std::launch::async, [&] { return engine.client->Send(job.call()).status(); });
  ASSERT_TRUE(MetricBecomes("attnprep_queued_work", 1));
  Terminate();
  EXPECT_TRUE(
      Eventually([&] { return absl::IsUnavailable(engine.client->ListCaches().status()); }));
  runtime::Store(engine.client->timelines() + fence.timeline(), 1);
  EXPECT_OK(call.get());
}

TEST_P(LifecycleTest, AStepThatNeverEndsIsDroppedAfterTheTimeout) {
  Start({Snapshots(), "--drain_timeout=100ms"});
  ToyEngine engine(Connect(), "kv", ToySpec());
  const uint64_t id = Must(engine.sequences().Create("chat")).id();
  engine.Extend(id, Ids(1, 5));
  engine.Run(Must(engine.sequences().Append({{id, 3}})), {Ids(6, 3)}, {.layers = 1});
  ASSERT_OK(engine.Synchronize());
  ASSERT_EQ(service().process().Stop(SIGTERM), 0);
  Start({Snapshots(), DeclareToy()});
  EXPECT_EQ(Must(Sequences(Connect()->channel(), "kv").Get("chat")).scheduled_length(), 5);
}

TEST_P(LifecycleTest, AfterACrashTheSnapshotIsBackWithoutWhatWasReleased) {
  SaveTwo();
  Start({Snapshots()});
  EXPECT_TRUE(RefusesToStart({Snapshots()}, "another service uses"));
  {
    const Sequences sequences(Connect()->channel(), "kv");
    ASSERT_OK(sequences.Release({Must(sequences.Get("a")).id()}));
  }
  KillService();
  Start({Snapshots(), DeclareToy()});
  EXPECT_THAT(Keys(), testing::ElementsAre("b"));
}

TEST_P(LifecycleTest, WhatIsDamagedOrOfAnotherModelIsSkippedAndKept) {
  SaveTwo();
  const std::string first = folder_ / "state/snapshot/0/000000.export";
  fs::resize_file(first, fs::file_size(first) - 1);
  Start({Snapshots(), DeclareToy("deepseek_v32")});
  EXPECT_THAT(Keys(), testing::IsEmpty());
  ASSERT_EQ(service().process().Stop(SIGTERM), 0);
  Start({Snapshots(), DeclareToy()});
  EXPECT_THAT(Keys(), testing::ElementsAre("b"));
  EXPECT_EQ(Metric("attnprep_snapshot_skipped_sequences"), 1);
  ASSERT_EQ(service().process().Stop(SIGTERM), 0);
  EXPECT_TRUE(fs::exists(first));
}

TEST_P(LifecycleTest, ASnapshotThatCannotBeWrittenFailsTheExit) {
  Start({Snapshots()});
  std::ofstream(folder_ / "state/snapshot") << "in the way";
  const int status = service().process().Stop(SIGTERM);
  EXPECT_TRUE(WIFEXITED(status) && WEXITSTATUS(status) == 1) << status;
  KillService();
}

TEST_P(LifecycleTest, TheDoctorFindsAHealthyServiceAndAMissingOne) {
  const Ended well = RunProgram({ServiceBinary(), "doctor", "--address=" + service().address()});
  EXPECT_EQ(well.exit_code, 0) << well.output;
  EXPECT_THAT(well.output, testing::ContainsRegex("ok +hand-off +[0-9]+ us"));
  EXPECT_THAT(Must(client()->ListCaches()), testing::IsEmpty());

  const Ended missing = RunProgram({ServiceBinary(), "doctor", "--address=" + folder_ / "socket"});
  EXPECT_EQ(missing.exit_code, 1);
  EXPECT_THAT(missing.output, HasSubstr("Start `attnprep serve`"));
}

TEST_P(LifecycleTest, AShortSoak) {
  if (on_blocking_device()) GTEST_SKIP() << "the soak starts a service of its own";
  if (on_gpu() && client()->server().device().mps()) GTEST_SKIP() << "it kills clients";
  // The first tenth must be enough for the CUDA driver to fill its pools.
  const std::string operations = on_gpu() ? "--operations=200000" : "--operations=2000";
  const Ended soak = RunProgram({"tests/soak/soak", "--binary=" + ServiceBinary(),
                                 "--device=" + GetParam(), "--clients=3", operations, "--kills=8",
                                 "--lifetime=300ms", "--reclaim_limit=20s"});
  EXPECT_EQ(soak.exit_code, 0) << soak.output;
}

using GpuLifecycleTest = LifecycleTest;
ON_THE_GPU(GpuLifecycleTest);

TEST_P(GpuLifecycleTest, TheDoctorNamesAClashOfPids) {
  const auto as_process_one = [](std::vector<std::string> command) {
    command.insert(command.begin(), {"/usr/bin/env", "unshare", "--pid", "--fork", "--mount-proc"});
    return command;
  };
  if (RunProgram(as_process_one({"true"})).exit_code != 0) GTEST_SKIP() << "it needs root";
  const std::string address = "--address=" + folder_ / "socket";
  const auto contained = Must(ChildProcess::Start(
      as_process_one({ServiceBinary(), "serve", address, "--device=cuda",
                      "--metrics_address=", "--workspace_mib=16", "--until_stdin_closes"})));
  ASSERT_OK(contained->ReadLine());
  const Ended doctor = RunProgram(as_process_one({ServiceBinary(), "doctor", address}));
  EXPECT_EQ(doctor.exit_code, 1);
  EXPECT_THAT(doctor.output, testing::ContainsRegex("FAIL +PIDs.*\n +Set shareProcessNamespace"));
}

TEST_P(GpuLifecycleTest, ANewServiceWaitsUntilTheClientLetsGoOfOverHalfTheCard) {
  size_t free = 0;
  size_t total = 0;
  ASSERT_EQ(cudaMemGetInfo(&free, &total), cudaSuccess);
  const std::string declared = absl::StrFormat(
      R"(--caches={"kv": {"model": {"preset": "deepseek-v4-flash", "managed": true,
         "budget_bytes": %d}}})",
      total / 100 * 55);
  Start({declared});
  auto old_client = Connect();
  Cache old_cache = Must(old_client->OpenCache("kv"));
  EXPECT_GT(old_cache.info().bytes(), total / 2);
  KillService();
  EXPECT_TRUE(Eventually([&] { return !old_client->status().ok(); }));

  auto started = std::async(std::launch::async, [&] { Start({declared, "--memory_wait=30s"}); });
  EXPECT_EQ(started.wait_for(std::chrono::seconds(3)), std::future_status::timeout);
  v1::OpenCacheRequest request;
  request.set_connection(old_client->connection());
  request.set_name("kv");
  const absl::Time let_go = absl::Now();
  old_cache = {};
  old_client.reset();
  started.get();
  absl::PrintF("Ready %v after the client let go.\n", absl::Now() - let_go);

  grpc::ClientContext context;
  v1::OpenCacheResponse response;
  EXPECT_FAILS(FromGrpc(client()->stub().OpenCache(&context, request, &response)),
               kFailedPrecondition, "connect again");
  EXPECT_GT(Must(client()->OpenCache("kv")).info().bytes(), total / 2);
}

}  // namespace
}  // namespace attnprep::test
