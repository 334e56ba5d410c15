// Fences, stalls, and what happens when the service goes away.
#include <cuda_runtime_api.h>

#include <thread>

#include "runtime/words.h"
#include "tests/service/fixture.h"
#include "tests/service/stuck.h"

namespace attnprep::test {
namespace {

using bench::JobShape;
using bench::MainJob;
using Stub = v1::AttnPrepService::Stub;

constexpr JobShape kOwnOutputs = {
    .tokens = 4, .heads = 2, .padded_heads = 8, .top_k = 64, .leased = false};
bool WindowIsZero(Engine& engine) {
  const std::span<std::byte> pages = Must(engine.cache.Pages("window"));
  std::string copy(pages.size(), 'x');
  CHECK_OK(engine.stream->Copy(copy.data(), pages.data(), pages.size()));
  CHECK_OK(engine.stream->Synchronize());
  return copy.find_first_not_of('\0') == std::string::npos;
}

class OrderingTest : public ServiceTest {};
ON_ALL_DEVICES(OrderingTest);

TEST_P(OrderingTest, ACallWaitsForItsFence) {
  Engine engine(Options());
  MainJob job = engine.NewJob(kSmallJob, 1);
  Results results = SendStuck(*engine.client, job.call());
  absl::SleepFor(absl::Milliseconds(50));
  EXPECT_EQ(runtime::Load(engine.client->timelines()), 0);
  ASSERT_OK(job.Randomize(2, *engine.stream));
  ASSERT_OK(engine.stream->Write(engine.client->timelines() + kStuck, 1));
  ASSERT_OK(results.WaitOn(engine.stream->native()));
  EXPECT_OK(job.Check(&results, *engine.stream));
}

TEST_P(OrderingTest, ABadIpcEventIsRefused) {
  Engine engine(Options());
  Client& client = *engine.client;
  v1::RegisterEventRequest request;
  request.set_cuda_ipc("short");
  EXPECT_FAILS(client.Call(client.stub(), &Stub::RegisterEvent, request), kInvalidArgument,
               on_gpu() ? "5 bytes" : "timeline");
}

TEST_P(OrderingTest, IpcEventsOrderACall) {
  if (!on_gpu()) GTEST_SKIP() << "only CUDA has IPC events";
  Engine engine(Options());
  Client& client = *engine.client;
  v1::RegisterEventRequest request;
  cudaEvent_t events[2];
  uint64_t ids[2];
  for (int i = 0; i < 2; ++i) {
    cudaIpcEventHandle_t handle;
    ASSERT_EQ(cudaEventCreateWithFlags(&events[i], cudaEventInterprocess | cudaEventDisableTiming),
              0);
    ASSERT_EQ(cudaIpcGetEventHandle(&handle, events[i]), 0);
    request.set_cuda_ipc(std::string_view(handle.reserved, sizeof(handle.reserved)));
    ids[i] = Must(client.Call(client.stub(), &Stub::RegisterEvent, request)).event();
  }
  MainJob job = engine.NewJob(kOwnOutputs);
  v1::RunRequest call = job.call();
  call.add_after()->set_event(ids[0]);
  call.set_record_event(ids[1]);
  call.set_reply(v1::REPLY_QUEUED);
  for (uint64_t step = 1; step <= 5; ++step) {
    // The stream stops between the inputs and a last poisoning of the outputs.
    ASSERT_OK(job.Randomize(step, *engine.stream));
    ASSERT_OK(engine.stream->WaitAtLeast(client.timelines() + kStuck, step));
    ASSERT_OK(engine.stream->Fill(
        job.region().data() + call.ops(0).qnorm_rope_kv_insert().q_out().offset(), 0x7f, 1024));
    ASSERT_EQ(cudaEventRecord(events[0], engine.stream->native()), 0);
    EXPECT_OK(client.Send(call));
    absl::SleepFor(absl::Milliseconds(10));
    EXPECT_EQ(runtime::Load(client.timelines()), step - 1);
    runtime::Store(client.timelines() + kStuck, step);
    ASSERT_EQ(cudaStreamWaitEvent(engine.stream->native(), events[1], 0), 0);
    EXPECT_OK(job.Check(nullptr, *engine.stream));
  }
}

TEST_P(OrderingTest, MoreCallsBehindAStallThanAStreamTakesHoldUpNobodyElse) {
  Engine live(Options());
  MainJob job = live.NewJob(kSmallJob);
  const auto stalled = Connect();
  constexpr uint64_t kCalls = 600;  // Each is three commands.
  for (uint64_t i = 0; i < kCalls; ++i) SendStuck(*stalled, {});
  EXPECT_OK(live.RunAndCheck(job, 1));
  Open(*stalled);
  EXPECT_TRUE(Eventually([&] { return runtime::Load(stalled->timelines()) == kCalls; }));
  EXPECT_OK(stalled->status());
}

TEST_P(OrderingTest, StalledClientsStallOnlyThemselvesEvenWithAllLanes) {
  Start({"--lanes=2"});
  std::deque<Engine> stalled;
  std::deque<MainJob> jobs;
  std::deque<Results> results;
  for (int i = 0; i < 3; ++i) jobs.push_back(stalled.emplace_back(Options()).NewJob(kSmallJob, i));
  for (int i = 0; i < 3; ++i) results.push_back(SendStuck(*stalled[i].client, jobs[i].call()));
  Engine live(Options());
  MainJob job = live.NewJob(kSmallJob);
  for (int seed = 0; seed < 10; ++seed) ASSERT_OK(live.RunAndCheck(job, seed));
  for (int i = 2; i >= 0; --i) {
    EXPECT_EQ(runtime::Load(stalled[i].client->timelines()), 0);
    Open(*stalled[i].client);
    ASSERT_OK(results[i].WaitOn(stalled[i].stream->native()));
    EXPECT_OK(jobs[i].Check(&results[i], *stalled[i].stream));
  }
}

TEST_P(OrderingTest, AStallAbortsTheConnectionAndLeavesTheCacheAlone) {
  Engine engine(Options(absl::Milliseconds(300)));
  MainJob job = engine.NewJob(kOwnOutputs);
  const Results results = SendStuck(*engine.client, job.call());
  engine.client->Wait(results.response().done(), engine.stream->native()).IgnoreError();
  EXPECT_FAILS(engine.client->Synchronize(engine.stream->native()), kAborted);
  EXPECT_TRUE(WindowIsZero(engine));
  EXPECT_THAT(Must(job.Fetch(nullptr, *engine.stream)).slots, testing::Each(-1));
  EXPECT_TRUE(MetricBecomes("attnprep_connections", 0));
  EXPECT_TRUE(Eventually(
      [&] { return Fails(engine.client->status(), absl::StatusCode::kAborted, {"300ms"}); }));
  EXPECT_FAILS(engine.client->Send(job.call()), kAborted, "300ms");
  EXPECT_EQ(Metric("attnprep_stalls_total"), 1);
}

TEST_P(OrderingTest, AnAbortedClientsTimelinesNeverBecomeAnothers) {
  Start({"--max_connections=4"});
  const auto stalled = Must(Client::Connect(Options(absl::Milliseconds(50))));
  const Results results = SendStuck(*stalled, {});
  ASSERT_TRUE(MetricBecomes("attnprep_connections", 0));
  for (int i = 0; i < 70; ++i) {
    std::shared_ptr<Client> other;
    ASSERT_TRUE(Eventually([&] {
      other = Client::Connect(Options()).value_or(nullptr);
      return other != nullptr;
    }));
    Open(*stalled);
    ASSERT_EQ(runtime::Load(other->timelines() + kStuck), 0) << "connection " << i;
  }
  EXPECT_EQ(runtime::Load(stalled->timelines() + runtime::kFailedTimeline), 1);
}

TEST_P(OrderingTest, ADeadlineEndsTheWaitAndTheQueueIsBounded) {
  Start({"--max_queued=2"});
  Engine engine(Options());
  MainJob job = engine.NewJob(kSmallJob);
  const Results first = SendStuck(*engine.client, {});
  v1::RunRequest call = job.call();
  call.set_connection(engine.client->connection());
  grpc::ClientContext context;
  context.set_deadline(absl::ToChronoTime(absl::Now() + absl::Seconds(1)));
  v1::RunResponse response;
  EXPECT_FAILS(FromGrpc(engine.client->stub().Run(&context, call, &response)), kDeadlineExceeded);
  EXPECT_TRUE(MetricBecomes("attnprep_leases", 0));
  EXPECT_FAILS(engine.client->Send(call), kResourceExhausted, "--max_queued");
  Open(*engine.client);
  ASSERT_TRUE(MetricBecomes("attnprep_queued_work", 0));
  EXPECT_OK(engine.RunAndCheck(job, 1));
}

TEST_P(OrderingTest, AnIdleClientStaysConnected) {
  Engine engine(Options(absl::Milliseconds(50)));
  MainJob job = engine.NewJob(kSmallJob);
  absl::SleepFor(absl::Milliseconds(400));
  const Results results = Must(engine.client->Send(job.call()));
  EXPECT_OK(job.Check(&results, *engine.stream));
}

TEST_P(OrderingTest, ADeadServiceReleasesItsClientsAndOldIdsAreRefused) {
  Engine engine(Options());
  if (engine.client->server().device().mps()) GTEST_SKIP() << "no process is killed under MPS";
  const Results results = SendStuck(*engine.client, {});
  std::thread waiter([&] {
    engine.client->Wait(results.response().done(), engine.stream->native()).IgnoreError();
    EXPECT_FAILS(engine.client->Synchronize(engine.stream->native()), kUnavailable, "has ended");
  });
  absl::SleepFor(absl::Milliseconds(50));
  KillService();
  waiter.join();

  const auto client = Connect();
  const absl::Status old = client->Read(Must(engine.cache.Tensor("rope"))).status();
  if (client->server().epoch() == engine.client->server().epoch()) {
    EXPECT_FAILS(old, kNotFound);
  } else {
    EXPECT_FAILS(old, kFailedPrecondition, "restarted");
  }
}

}  // namespace
}  // namespace attnprep::test
