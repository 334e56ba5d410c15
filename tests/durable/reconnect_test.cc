// A C++ client that follows its service to the next one.
#include <array>
#include <atomic>
#include <future>
#include <thread>

#include "absl/strings/str_format.h"
#include "absl/synchronization/notification.h"
#include "client/cpp/plan.h"
#include "runtime/shared_memory.h"
#include "tests/durable/durable_test.h"

namespace attnprep::test {
namespace {

class ReconnectTest : public DurableTest {
 protected:
  // Returns once this thread has heard of it.
  void Kill(const Client& client) {
    kept().Stop(SIGKILL);
    CHECK(Eventually([&] { return absl::IsUnavailable(client.status()); }));
  }
  void Restart(const Client& client) {
    Kill(client);
    kept().Start();
  }
};
ON_BOTH_DEVICES(ReconnectTest);

TEST_P(ReconnectTest, ACallWaitsForTheNextServiceAndACacheKeepsItsPointersAndIds) {
  const auto client = Join();
  const Cache cache = Must(client->CreateCache("kv", bench::MainJob::Layout()));
  const v1::Tensor tensor = Start(cache, 6);
  Kill(*client);
  Poke(client->device(), cache.slab().data(), "during");
  auto starting = std::async(std::launch::async, [&] {
    // The next service may need the last one's workspace.
    EXPECT_TRUE(Eventually([&] { return client->workspace().empty(); }));
    kept().Start();
  });
  EXPECT_EQ(Must(client->Read(tensor)), "during");
  starting.get();
  Restart(*client);
  ASSERT_OK(client->Write(tensor, "after!"));
  EXPECT_EQ(Peek(client->device(), cache.slab().data(), 6), "after!");
}

TEST_P(ReconnectTest, RegisteredMemoryKeepsItsIdAndTheServicesOwnIsRefused) {
  const auto client = Join();
  const Region host = Must(client->RegisterHost(Must(runtime::SharedMemory::Create(4096))));
  const Region lost = Must(client->Allocate(4096));
  Restart(*client);
  ASSERT_OK(client->Write(host.Tensor(v1::DATA_TYPE_UINT8, {4}), "host"));
  EXPECT_EQ(std::string_view(reinterpret_cast<const char*>(host.data()), 4), "host");
  EXPECT_FAILS(client->Read(lost.Tensor(v1::DATA_TYPE_UINT8, {4})), kFailedPrecondition, "restart");
}

TEST_P(ReconnectTest, TheEnginesOwnGpuMemoryKeepsItsId) {
  if (!on_gpu()) GTEST_SKIP() << "only a GPU has memory for Register";
  const auto client = Join();
  const auto own = Must(client->device().Allocate(4096));
  const Region shared = Must(client->Register(own->bytes().data()));
  Restart(*client);
  ASSERT_OK(client->Write(shared.Tensor(v1::DATA_TYPE_UINT8, {3}), "gpu"));
  EXPECT_EQ(Peek(client->device(), shared.data(), 3), "gpu");
}

TEST_P(ReconnectTest, CallsGoOnButResultsAndPlansFromBeforeFail) {
  Engine engine(Where());
  engine.cache = Must(engine.client->CreateCache("kv", bench::MainJob::Layout()));
  bench::MainJob before = engine.NewJob(kJob);
  Results results = Must(engine.client->Submit(before.call(), engine.stream->native()));
  v1::CreatePlanRequest request;
  *request.add_stages()->mutable_ops() = before.call().ops();
  const auto plan = Must(Plan::Create(*engine.client, request));
  Restart(*engine.client);

  bench::MainJob after = engine.NewJob(kJob);
  EXPECT_OK(engine.RunAndCheck(after, 1));
  EXPECT_FAILS(results.WaitOn(engine.stream->native()), kUnavailable);
  EXPECT_FAILS(plan->Start(), kUnavailable, "has ended");
  EXPECT_OK(engine.client->Synchronize(engine.stream->native()));
}

TEST_P(ReconnectTest, AThreadHearsOfTheLossAlthoughAnotherHasReconnected) {
  const auto client = Join();
  absl::Notification used, reconnected;
  auto other = std::async(std::launch::async, [&] {
    EXPECT_OK(client->status());
    used.Notify();
    reconnected.WaitForNotification();
    EXPECT_FAILS(client->status(), kUnavailable, "has ended");
    EXPECT_OK(client->ListCaches());
  });
  used.WaitForNotification();
  Restart(*client);
  EXPECT_OK(client->ListCaches());
  reconnected.Notify();
  other.get();
  EXPECT_OK(client->status());
}

TEST_P(ReconnectTest, ACacheThatWasDroppedOrReplacedIsNotOpenedAgain) {
  const auto client = Join();
  Cache dropped = Must(client->CreateCache("dropped", bench::MainJob::Layout()));
  const Cache replaced = Must(client->CreateCache("kv", bench::MainJob::Layout()));
  ASSERT_OK(client->DeleteCache("kv"));
  Must(Join()->CreateCache("kv", bench::MainJob::Layout()));
  Restart(*client);
  dropped = {};
  EXPECT_FAILS(client->Read(Start(replaced, 1)), kFailedPrecondition, "restart");
  EXPECT_THAT(Must(client->ListCaches()),
              testing::AllOf(testing::SizeIs(2),
                             testing::Each(testing::Property(&v1::CacheInfo::open_count, 0))));
}

TEST_P(ReconnectTest, ThreadsThatOpenAndDropHandlesThroughKillsSeeOnlyOutages) {
  const auto client = Join();
  Must(client->CreateCache("kv", bench::MainJob::Layout()));
  const auto round_trip = [&](int place, const std::string& text) -> absl::Status {
    ABSL_ASSIGN_OR_RETURN(const Cache cache, client->OpenCache("kv"));
    const v1::Tensor tensor = cache.slab().Tensor(v1::DATA_TYPE_UINT8, {8}, 8 * uint64_t(place));
    while (true) {  // The handle must outlast any number of services.
      const absl::Status written = client->Write(tensor, text);
      const absl::StatusOr<std::string> read = written.ok() ? client->Read(tensor) : written;
      if (absl::IsUnavailable(read.status())) continue;
      ABSL_RETURN_IF_ERROR(read.status());
      return *read == text ? absl::OkStatus() : absl::DataLossError(*read);
    }
  };
  std::atomic<int> trips = 0;
  std::array<std::jthread, 3> threads;
  for (int i = 0; i < std::ssize(threads); ++i) {
    threads[i] = std::jthread([&, i](const std::stop_token& stop) {
      while (!stop.stop_requested()) {
        const absl::Status status = round_trip(i, absl::StrFormat("%08d", trips.load()));
        EXPECT_TRUE(status.ok() || absl::IsUnavailable(status)) << status;
        trips += static_cast<int>(status.ok());
      }
    });
  }
  for (const int signal : {SIGKILL, SIGKILL, SIGTERM, SIGKILL}) {
    Replace(signal);
    EXPECT_TRUE(Eventually([&, earlier = trips.load()] { return trips > earlier + 30; }));
  }
  threads = {};
  EXPECT_TRUE(Eventually([&] { return Must(Join()->ListCaches()).at(0).open_count() == 0; }));
}

TEST_P(ReconnectTest, TheWaitEndsAndALaterCallTriesAgain) {
  ClientOptions options = Where();
  options.reconnect_timeout = absl::Milliseconds(50);
  const auto client = Must(Client::Connect(options));
  Kill(*client);
  EXPECT_FAILS(client->ListCaches(), kUnavailable, "cannot connect");
  EXPECT_FAILS(client->status(), kUnavailable, "has ended");
  kept().Start();
  EXPECT_TRUE(Eventually([&] { return client->ListCaches().ok(); }));
}

}  // namespace
}  // namespace attnprep::test
