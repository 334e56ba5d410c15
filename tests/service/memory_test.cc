// Whose leases and regions are, and when they are reused or unmapped.
#include <csignal>
#include <thread>

#include "runtime/shared_memory.h"
#include "runtime/words.h"
#include "tests/service/blocking_device.h"
#include "tests/service/fixture.h"
#include "tests/service/stuck.h"

namespace attnprep::test {
namespace {

using bench::MainJob;
using Stub = v1::AttnPrepService::Stub;

constexpr char kImported[] = "attnprep_memory_bytes{use=\"imported\"}";
constexpr char kAllocated[] = "attnprep_memory_bytes{use=\"region\"}";

absl::Status Release(Client& client, uint64_t id, bool after_stuck = false) {
  v1::ReleaseRequest request;
  request.mutable_release()->add_ids(id);
  if (after_stuck) *request.mutable_release()->add_after() = Stuck();
  return client.Call(client.stub(), &Stub::Release, request).status();
}

v1::Region Register(Client& client, const runtime::Memory& memory) {
  v1::RegisterRegionRequest request;
  *request.mutable_handle() = memory.handle();
  return Must(client.Call(client.stub(), &Stub::RegisterRegion, request)).region();
}

absl::StatusOr<bool> Unregister(Client& client, uint64_t region) {
  v1::UnregisterRegionsRequest request;
  request.add_regions(region);
  ABSL_ASSIGN_OR_RETURN(const auto response,
                        client.Call(client.stub(), &Stub::UnregisterRegions, request));
  return response.unmapped();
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

class MemoryTest : public ServiceTest {};
ON_ALL_DEVICES(MemoryTest);

// An unmap that began before the event was relayed would hold up the relay, and wait for it.
TEST_P(MemoryTest, FreeingBesideCallsThatWaitForASharedEventDoesNotDeadlock) {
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

TEST_P(MemoryTest, ALeaseIsNotReusedBeforeItsReaderIsDone) {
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

TEST_P(MemoryTest, ARegionReleasedWhileInUseClosesAfterTheWork) {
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

TEST_P(MemoryTest, AStallPutsOffFreeingOnlyUntilItsTimeout) {
  Engine stalled(Options(absl::Milliseconds(600)));
  const auto other = Connect();
  std::optional<Region> region = Must(other->Allocate(1));
  const Results results = SendStuck(*stalled.client, {});
  region.reset();
  EXPECT_TRUE(MetricBecomes(kAllocated, 0));
  EXPECT_TRUE(MetricBecomes("attnprep_stalls_total", 1));
}

TEST_P(MemoryTest, AClientThatIsAlwaysBehindDoesNotPutOffFreeingForEver) {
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

TEST_P(MemoryTest, TheClientsOwnMemoryIsShared) {
  const auto client = Connect();
  const auto memory = Must(client->device().Allocate(2 << 20));
  std::byte* const inside = memory->bytes().data() + 4096;
  const auto stream = client->device().BorrowStream(nullptr);
  ASSERT_OK(stream->Copy(inside, "abcd", 4));
  ASSERT_OK(stream->Synchronize());
  const v1::Region region = Register(*client, *memory);
  EXPECT_EQ(region.bytes(), 2 << 20);
  if (on_gpu()) {
    const Region again = Must(client->Register(inside));
    EXPECT_EQ(Must(client->Read(again.TensorAt(inside, v1::DATA_TYPE_UINT8, {4}))), "abcd");
  }
  EXPECT_EQ(Metric(kImported), 2 << 20);
  EXPECT_EQ(Must(client->Read(runtime::DenseTensor(region.id(), 4097, v1::DATA_TYPE_UINT8, {2}))),
            "bc");
}

TEST_P(MemoryTest, UnregisteringEndsAfterTheCallsAndTheUnmapping) {
  const auto client = Connect();
  const auto memory = Must(client->device().Allocate(2 << 20));
  const uint64_t region = Register(*client, *memory).id();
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

TEST_P(MemoryTest, UnregisteringDoesNotSitOutAnotherClientsStall) {
  const auto stalled = Connect();
  const auto client = Connect();
  const auto memory = Must(client->device().Allocate(2 << 20));
  const uint64_t region = Register(*client, *memory).id();
  const Results results = SendStuck(*stalled, {});
  EXPECT_FALSE(Must(Unregister(*client, region)));
  EXPECT_OK(stalled->status());
  Open(*stalled);
  EXPECT_TRUE(MetricBecomes(kImported, 0));
}

TEST_P(MemoryTest, IdsArePrivateAndOneClientLeavingDoesNotDisturbAnother) {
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

TEST_P(MemoryTest, ADeadClientsMemoryAndStuckWorkAreLetGo) {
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

}  // namespace
}  // namespace attnprep::test
