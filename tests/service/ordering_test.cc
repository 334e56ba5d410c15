// Fences, stalls, and what happens when either side goes away.
#include <cuda_runtime_api.h>

#include <csignal>
#include <thread>

#include "runtime/shared_memory.h"
#include "runtime/words.h"
#include "tests/service/blocking_device.h"
#include "tests/service/fixture.h"

namespace attnprep::test {
namespace {

using bench::JobShape;
using bench::MainJob;
using Stub = v1::AttnPrepService::Stub;

constexpr JobShape kSmallJob = {.tokens = 4, .heads = 2, .padded_heads = 8, .top_k = 64};
constexpr JobShape kOwnOutputs = {
    .tokens = 4, .heads = 2, .padded_heads = 8, .top_k = 64, .leased = false};
constexpr char kImported[] = "attnprep_memory_bytes{use=\"imported\"}";
constexpr char kAllocated[] = "attnprep_memory_bytes{use=\"region\"}";
// A timeline that only Open moves, which stands for a stream that is stuck.
constexpr uint32_t kStuck = 500;

v1::Fence Stuck() {
  v1::Fence fence;
  fence.set_timeline(kStuck);
  fence.set_value(1);
  return fence;
}

void Open(Client& client) { runtime::Store(client.timelines() + kStuck, 1); }

Results SendStuck(Client& client, v1::RunRequest call) {
  *call.add_after() = Stuck();
  call.set_reply(v1::REPLY_QUEUED);
  return Must(client.Send(call));
}

absl::Status Release(Client& client, uint64_t id, bool after_stuck = false) {
  v1::ReleaseRequest request;
  request.mutable_release()->add_ids(id);
  if (after_stuck) *request.mutable_release()->add_after() = Stuck();
  return client.Call(client.stub(), &Stub::Release, request).status();
}

uint64_t Register(Client& client, const runtime::Memory& memory) {
  v1::RegisterRegionRequest request;
  *request.mutable_handle() = memory.handle();
  return Must(client.Call(client.stub(), &Stub::RegisterRegion, request)).region().id();
}

absl::StatusOr<bool> Unregister(Client& client, uint64_t region) {
  v1::UnregisterRegionsRequest request;
  request.add_regions(region);
  ABSL_ASSIGN_OR_RETURN(const auto response,
                        client.Call(client.stub(), &Stub::UnregisterRegions, request));
  return response.unmapped();
}

bool WindowIsZero(Engine& engine) {
  const std::span<std::byte> pages = Must(engine.cache.Pages("window"));
  std::string copy(pages.size(), 'x');
  CHECK_OK(engine.stream->Copy(copy.data(), pages.data(), pages.size()));
  CHECK_OK(engine.stream->Synchronize());
  return copy.find_first_not_of('\0') == std::string::npos;
}

const ChildClient* const doomed = ChildClient::Define("DOOMED", [](const ClientOptions& options) {
  Engine engine(options);
  const auto memory = Must(engine.client->device().Allocate(1 << 30));
  Register(*engine.client, *memory);
  MainJob job = engine.NewJob(kSmallJob);
  const Results results = SendStuck(*engine.client, job.call());
  ChildClient::Announce();
  while (ChildClient::Wanted()) {
  }
  return 1;
});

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

// An unmap that began before the event was relayed would hold up the relay, and wait for it.
TEST_P(OrderingTest, FreeingBesideCallsThatWaitForASharedEventDoesNotDeadlock) {
  if (!on_blocking_device()) GTEST_SKIP() << "it uses the blocking device's events";
  const auto client = Connect();
  const auto memory = Must(runtime::SharedMemory::Create(sizeof(SharedEventWords)));
  auto& event = *reinterpret_cast<SharedEventWords*>(memory->bytes().data());
  v1::RegisterEventRequest request;
  request.set_cuda_ipc(memory->name());
  v1::RunRequest call;
  call.add_after()->set_event(
      Must(client->Call(client->stub(), &Stub::RegisterEvent, request)).event());
  call.set_reply(v1::REPLY_QUEUED);
  for (uint64_t round = 1; round <= 40; ++round) {
    std::optional<Region> region = Must(client->Allocate(1));
    runtime::Store(&event.recorded, round);
    ASSERT_OK(client->Send(call));
    region.reset();
    absl::SleepFor(absl::Microseconds(100 * round));
    EXPECT_EQ(runtime::Load(client->timelines()), round - 1);
    runtime::Store(&event.reached, round);
    ASSERT_TRUE(Eventually([&] { return runtime::Load(client->timelines()) == round; }));
  }
  EXPECT_TRUE(MetricBecomes(kAllocated, 0));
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

TEST_P(OrderingTest, ALeaseIsNotReusedBeforeItsReaderIsDone) {
  Engine engine(Options());
  MainJob a = engine.NewJob(kSmallJob, 1);
  const Results first = Must(engine.client->Send(a.call()));
  for (const v1::Output& output : first.response().outputs()) {
    ASSERT_OK(Release(*engine.client, output.lease(), /*after_stuck=*/true));
  }
  const bench::JobResults before = Must(a.Fetch(&first, *engine.stream));
  MainJob b = engine.NewJob(kSmallJob);
  for (int seed = 2; seed < 6; ++seed) {
    ASSERT_OK(engine.RunAndCheck(b, seed));
    absl::SleepFor(absl::Milliseconds(10));
  }
  EXPECT_EQ(Must(a.Fetch(&first, *engine.stream)).q, before.q);
  ASSERT_OK(engine.client->Flush());
  EXPECT_GE(Metric("attnprep_workspace_used_bytes"), before.q.size() * 2);
  Open(*engine.client);
  EXPECT_TRUE(MetricBecomes("attnprep_workspace_used_bytes", 0));
}

TEST_P(OrderingTest, ARegionReleasedWhileInUseClosesAfterTheWork) {
  Engine engine(Options());
  MainJob job = engine.NewJob(kSmallJob);
  Results results = SendStuck(*engine.client, job.call());
  ASSERT_OK(Release(*engine.client, job.region().id()));
  EXPECT_FAILS(engine.client->Send(job.call()), kNotFound, "released");
  EXPECT_GT(Metric(kAllocated), 0);
  Open(*engine.client);
  ASSERT_OK(results.WaitOn(engine.stream->native()));
  EXPECT_OK(job.Check(&results, *engine.stream));
  EXPECT_TRUE(MetricBecomes(kAllocated, 0));
}

TEST_P(OrderingTest, AStallPutsOffFreeingOnlyUntilItsTimeout) {
  Engine stalled(Options(absl::Milliseconds(600)));
  const auto other = Connect();
  std::optional<Region> region = Must(other->Allocate(1));
  const Results results = SendStuck(*stalled.client, {});
  region.reset();
  EXPECT_TRUE(MetricBecomes(kAllocated, 0));
  EXPECT_TRUE(MetricBecomes("attnprep_stalls_total", 1));
}

TEST_P(OrderingTest, AClientThatIsAlwaysBehindDoesNotPutOffFreeingForEver) {
  const auto slow = Connect();
  const auto send = [&](uint64_t number) {
    v1::RunRequest call;
    v1::Fence& fence = *call.add_after() = Stuck();
    fence.set_value(number);
    call.set_reply(v1::REPLY_QUEUED);
    Must(slow->Send(call));
  };
  const auto other = Connect();
  std::optional<Region> region = Must(other->Allocate(1));
  send(1);
  region.reset();
  // Each call waits longer than the service holds others up for, and has the next behind it.
  uint64_t number = 1;
  EXPECT_TRUE(Eventually([&] {
    absl::SleepFor(absl::Milliseconds(300));
    send(number + 1);
    runtime::Store(slow->timelines() + kStuck, number++);
    return Metric(kAllocated) == 0;
  }));
  runtime::Store(slow->timelines() + kStuck, number);
  EXPECT_TRUE(Eventually([&] { return runtime::Load(slow->timelines()) == number; }));
  EXPECT_OK(slow->status());
}

TEST_P(OrderingTest, TheClientsOwnMemoryIsShared) {
  const auto client = Connect();
  const auto memory = Must(client->device().Allocate(2 << 20));
  std::byte* const inside = memory->bytes().data() + 4096;
  const auto stream = client->device().BorrowStream(nullptr);
  ASSERT_OK(stream->Copy(inside, "abcd", 4));
  ASSERT_OK(stream->Synchronize());
  v1::RegisterRegionRequest request;
  *request.mutable_handle() = memory->handle();
  const v1::Region region =
      Must(client->Call(client->stub(), &Stub::RegisterRegion, request)).region();
  EXPECT_EQ(region.bytes(), 2 << 20);
  if (on_gpu()) {
    const Region again = Must(client->Register(inside));
    EXPECT_EQ(Must(client->Read(again.TensorAt(inside, v1::DATA_TYPE_UINT8, {4}))), "abcd");
  }
  EXPECT_EQ(Metric(kImported), 2 << 20);
  EXPECT_EQ(Must(client->Read(runtime::DenseTensor(region.id(), 4097, v1::DATA_TYPE_UINT8, {2}))),
            "bc");
}

TEST_P(OrderingTest, UnregisteringEndsAfterTheCallsAndTheUnmapping) {
  const auto client = Connect();
  const auto memory = Must(client->device().Allocate(2 << 20));
  const uint64_t region = Register(*client, *memory);
  const Results results = SendStuck(*client, {});
  std::thread opener([&] {
    EXPECT_TRUE(MetricBecomes("attnprep_regions", 0));
    absl::SleepFor(absl::Milliseconds(400));  // Longer than a sweep waits for a blocked lane.
    Open(*client);
  });
  EXPECT_TRUE(Must(Unregister(*client, region)));
  EXPECT_EQ(runtime::Load(client->timelines()), 1);
  EXPECT_EQ(Metric(kImported), 0);
  opener.join();
  EXPECT_FAILS(Unregister(*client, region), kNotFound, "released");
  const Region allocated = Must(client->Allocate(1));
  EXPECT_FAILS(Unregister(*client, allocated.id()), kInvalidArgument, "registered region");
}

TEST_P(OrderingTest, UnregisteringDoesNotSitOutAnotherClientsStall) {
  const auto stalled = Connect();
  const auto client = Connect();
  const auto memory = Must(client->device().Allocate(2 << 20));
  const uint64_t region = Register(*client, *memory);
  const Results results = SendStuck(*stalled, {});
  EXPECT_FALSE(Must(Unregister(*client, region)));
  EXPECT_OK(stalled->status());
  Open(*stalled);
  EXPECT_TRUE(MetricBecomes(kImported, 0));
}

TEST_P(OrderingTest, IdsArePrivateAndOneClientLeavingDoesNotDisturbAnother) {
  Engine engine(Options());
  std::optional<Cache> theirs = Must(Connect()->CreateCache("shared", MainJob::Layout()));
  engine.cache = Must(engine.client->OpenCache("shared"));
  EXPECT_FAILS(engine.client->Read(Must(theirs->Tensor("rope"))), kNotFound, "another connection");
  EXPECT_FAILS(Release(*engine.client, theirs->slab().id()), kNotFound);
  EXPECT_EQ(Must(engine.client->ListCaches()).at(0).open_count(), 2);
  theirs.reset();
  ASSERT_TRUE(MetricBecomes("attnprep_connections", 1));
  MainJob job = engine.NewJob(kSmallJob);
  EXPECT_OK(engine.RunAndCheck(job, 1));
}

TEST_P(OrderingTest, AnIdleClientStaysConnected) {
  Engine engine(Options(absl::Milliseconds(50)));
  MainJob job = engine.NewJob(kSmallJob);
  absl::SleepFor(absl::Milliseconds(400));
  const Results results = Must(engine.client->Send(job.call()));
  EXPECT_OK(job.Check(&results, *engine.stream));
}

TEST_P(OrderingTest, ADeadClientsMemoryAndStuckWorkAreLetGo) {
  Engine engine(Options());
  if (engine.client->server().device().mps()) GTEST_SKIP() << "no process is killed under MPS";
  const auto child = doomed->Start(service().address());
  ASSERT_TRUE(ChildClient::Await(*child));
  EXPECT_EQ(Metric(kImported), 1 << 30);
  child->Stop(SIGKILL);
  const absl::Time death = absl::Now();
  EXPECT_TRUE(MetricBecomes(kImported, 0));
  std::cout << "Its memory was free after " << absl::Now() - death << '\n' << std::flush;
  EXPECT_TRUE(MetricBecomes(kAllocated, 0));
  EXPECT_TRUE(MetricBecomes("attnprep_workspace_used_bytes", 0));
  MainJob job = engine.NewJob(kSmallJob);
  EXPECT_OK(engine.RunAndCheck(job, 1));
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
