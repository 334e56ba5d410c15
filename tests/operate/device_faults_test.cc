// A service in a test's process, on a CPU device that is made to fail as a GPU can, or on a GPU
// that really faults.
#include <atomic>
#include <future>

#include "absl/synchronization/notification.h"
#include "runtime/handshake.h"
#include "runtime/shared_memory.h"
#include "runtime/words.h"
#include "service/server/server.h"
#include "tests/operate/operate_test.h"

namespace attnprep::test {
namespace {

using runtime::Memory;

struct Faults {
  std::atomic<bool> full = false;  // No large allocation succeeds.
  std::atomic<int> refusals = 0;
  std::atomic<bool> poisoned = false;
  std::optional<v1::DeviceInfo> disguise;
  std::function<void()> on_free;  // On CUDA, freeing waits for every stream.
};

class WatchedMemory final : public Memory {
 public:
  WatchedMemory(std::unique_ptr<Memory> memory, Faults& faults)
      : memory_(std::move(memory)), faults_(faults) {}
  ~WatchedMemory() override {
    if (faults_.on_free) faults_.on_free();
  }
  std::span<std::byte> bytes() const override { return memory_->bytes(); }
  v1::MemoryHandle handle() const override { return memory_->handle(); }

 private:
  const std::unique_ptr<Memory> memory_;
  Faults& faults_;
};

class FaultyDevice final : public runtime::Device {
 public:
  explicit FaultyDevice(Faults& faults) : faults_(faults) {}

  absl::Status Check() override {
    return faults_.poisoned ? absl::InternalError("illegal address") : absl::OkStatus();
  }
  absl::StatusOr<std::unique_ptr<Memory>> Allocate(uint64_t bytes) override {
    if (faults_.poisoned) return Check();
    if (bytes < service::MiB(128) || !faults_.full) {
      return std::make_unique<WatchedMemory>(Must(cpu_->Allocate(bytes)), faults_);
    }
    ++faults_.refusals;
    return absl::ResourceExhaustedError("the GPU is full");
  }

  const v1::DeviceInfo& info() const override {
    return faults_.disguise ? *faults_.disguise : cpu_->info();
  }
  absl::StatusOr<std::unique_ptr<Memory>> Import(const v1::MemoryHandle& handle) override {
    return cpu_->Import(handle);
  }
  absl::StatusOr<std::unique_ptr<Memory>> AllocateDurable(uint64_t bytes) override {
    return cpu_->AllocateDurable(bytes);
  }
  absl::StatusOr<std::unique_ptr<Memory>> MapDurable(int descriptor, uint64_t bytes) override {
    return cpu_->MapDurable(descriptor, bytes);
  }
  absl::StatusOr<Export> ExportAllocation(const void* address) override {
    return cpu_->ExportAllocation(address);
  }
  absl::StatusOr<std::unique_ptr<Memory>> AllocateHost(uint64_t bytes) override {
    return cpu_->AllocateHost(bytes);
  }
  absl::StatusOr<std::unique_ptr<Memory>> Pin(std::span<std::byte> host) override {
    return cpu_->Pin(host);
  }
  absl::StatusOr<std::unique_ptr<runtime::Stream>> NewStream() override {
    return cpu_->NewStream();
  }
  std::unique_ptr<runtime::Stream> BorrowStream(CUstream_st* stream) override {
    return cpu_->BorrowStream(stream);
  }
  absl::StatusOr<std::unique_ptr<runtime::Event>> NewEvent() override { return cpu_->NewEvent(); }
  absl::StatusOr<std::unique_ptr<runtime::Event>> ImportEvent(std::string_view ipc) override {
    return cpu_->ImportEvent(ipc);
  }
  absl::Status LoadKernels() override { return cpu_->LoadKernels(); }

 private:
  Faults& faults_;
  const std::unique_ptr<runtime::Device> cpu_ = runtime::OpenCpuDevice();
};

class DeviceFaultsTest : public testing::Test {
 protected:
  absl::StatusOr<std::unique_ptr<service::Server>> Start() {
    return service::Server::Start(
        options_, {.on_fatal = [this] { fatal_.Notify(); },
                   .stop_wanted =
                       [this](absl::Duration t) { return stop_.WaitForNotificationWithTimeout(t); },
                   .open_device = [this] { return std::make_unique<FaultyDevice>(faults_); }});
  }
  absl::StatusOr<std::shared_ptr<Client>> Connect() {
    return Client::Connect({.address = options_.address});
  }

  // What `doctor` says, with `environment`, of a service on a GPU that this machine lacks.
  std::string DoctorOfAnotherGpu(const std::string& environment) {
    faults_.disguise.emplace().set_kind(v1::DEVICE_KIND_CUDA);
    faults_.disguise->set_gpu_uuid("GPU-elsewhere");
    const auto server = Must(Start());
    const Ended doctor = RunProgram(
        {"env", environment, ServiceBinary(), "doctor", "--address=" + options_.address});
    EXPECT_EQ(doctor.exit_code, 1);
    return doctor.output;
  }

  const TemporaryFolder folder_;
  service::Options options_ = {.address = "unix:" + folder_ / "socket",
                               .metrics_address = "",
                               .workspace_mib = 1,
                               .staging_mib = 1,
                               .caches = R"({"kv": {"layout": {"views": [
          {"name": "v", "format": "PAGE_FORMAT_BF16", "page_rows": 64, "pages": 4096}]}}})",
                               .snapshot_dir = folder_ / "state"};
  Faults faults_;
  absl::Notification fatal_;
  absl::Notification stop_;
};

TEST_F(DeviceFaultsTest, TheStartWaitsForMemory) {
  for (const uint32_t workspace_mib : {1, 256}) {  // The cache is short of it, or the workspace.
    options_.workspace_mib = workspace_mib;
    faults_.full = true;
    faults_.refusals = 0;
    auto starting = std::async(std::launch::async, [&] { return Start(); });
    EXPECT_TRUE(Eventually([&] { return faults_.refusals >= 3; }));
    EXPECT_FAILS(Connect(), kUnavailable);
    EXPECT_FAILS(Start(), kAlreadyExists, "is starting");
    faults_.full = false;
    const auto server = Must(starting.get());
    EXPECT_OK(Must(Connect())->OpenCache("kv"));
  }
}

TEST_F(DeviceFaultsTest, TheWaitEndsAtItsLimitOrWhenAskedTo) {
  faults_.full = true;
  options_.memory_wait = absl::Milliseconds(1);
  EXPECT_FAILS(Start(), kResourceExhausted, "cache \"kv\"", "the GPU is full");
  options_.memory_wait = absl::InfiniteDuration();
  stop_.Notify();
  EXPECT_FAILS(Start(), kCancelled);
}

TEST_F(DeviceFaultsTest, AStickyErrorEndsTheServiceWithoutASnapshot) {
  const auto server = Must(Start());
  const auto client = Must(Connect());
  faults_.poisoned = true;
  EXPECT_THAT(client->Allocate(1).status().message(), testing::HasSubstr("illegal address"));
  EXPECT_TRUE(fatal_.WaitForNotificationWithTimeout(absl::Seconds(20)));
  EXPECT_FAILS(client->ListCaches(), kUnavailable, "must restart");
  EXPECT_EQ(RunProgram({ServiceBinary(), "ready", "--address=" + options_.address}).exit_code, 1);
  EXPECT_FAILS(server->Stop(absl::Minutes(10)), kUnavailable, "illegal address");
  EXPECT_TRUE(Eventually([&] { return !client->status().ok(); }));
  EXPECT_TRUE(std::filesystem::is_empty(options_.snapshot_dir));
}

TEST_F(DeviceFaultsTest, AnIdleServiceNoticesThatItsDeviceIsLost) {
  const auto server = Must(Start());
  faults_.poisoned = true;
  EXPECT_TRUE(fatal_.WaitForNotificationWithTimeout(absl::Seconds(20)));
  EXPECT_FAILS(Connect(), kUnavailable, "illegal address");
}

TEST_F(DeviceFaultsTest, AStopFreesNothingWhileALaneWaitsForAClient) {
  auto server = Must(Start());
  // Not a Client, which marks all of its work done once its connection ends.
  const auto stub = v1::AttnPrepService::NewStub(OpenChannel({.address = options_.address}));
  grpc::ClientContext connecting;
  const auto stream = stub->Connect(&connecting, {});
  v1::ConnectResponse hello;
  ASSERT_TRUE(stream->Read(&hello));
  const auto timelines = Must(runtime::SharedMemory::Open(
      hello.timelines().shm_name(), hello.timelines().offset(), runtime::kTimelineBytes));
  const auto* words = reinterpret_cast<const uint64_t*>(timelines->bytes().data());
  v1::RunRequest call;
  call.set_connection(hello.connection());
  call.set_reply(v1::REPLY_QUEUED);
  call.add_after()->set_timeline(runtime::kFirstClientTimeline);
  call.mutable_after(0)->set_value(1);
  grpc::ClientContext running;
  v1::RunResponse response;
  ASSERT_OK(FromGrpc(stub->Run(&running, call, &response)));

  std::atomic<int> frees = 0;
  faults_.on_free = [&] {
    ++frees;
    EXPECT_EQ(runtime::Load(words + runtime::kDoneTimeline), 1);
  };
  server.reset();
  EXPECT_GT(frees, 0);
}

TEST_F(DeviceFaultsTest, TheDoctorNamesAMissingDriver) {
  EXPECT_THAT(DoctorOfAnotherGpu("CUDA_VISIBLE_DEVICES="),
              testing::ContainsRegex("FAIL +driver.*\n +Install NVIDIA's driver"));
}

TEST_F(DeviceFaultsTest, TheDoctorNamesADifferentGpu) {
  if (!runtime::OpenCudaDevice().ok()) GTEST_SKIP() << "there is no GPU";
  EXPECT_THAT(DoctorOfAnotherGpu("LC_ALL=C"),
              testing::ContainsRegex("FAIL +GPU.*GPU-elsewhere.*\n +Give both containers one"));
}

// Serves on the GPU until its input closes. Then a kernel of its own reads an illegal address.
const ChildClient* const faulting = ChildClient::Define("FAULTING", [](const ClientOptions& where) {
  absl::Notification fatal;
  const auto server = Must(service::Server::Start(
      {.address = where.address,
       .metrics_address = "",
       .device = "cuda",
       .workspace_mib = 16,
       .staging_mib = 1,
       .snapshot_dir = where.address.substr(std::size("unix:") - 1) + ".state"},
      {.on_fatal = [&] { fatal.Notify(); }, .stop_wanted = [](absl::Duration) { return false; }}));
  const auto gpu = Must(runtime::OpenCudaDevice());
  const auto stream = Must(gpu->NewStream());
  CHECK_EQ(runtime::LoadHandshakeKernel(), 0);
  ChildClient::Announce();
  while (ChildClient::Wanted()) {
  }
  CHECK_EQ(runtime::RunHandshakeOnCuda({}, stream->native()), 0);  // All of its pointers are null.
  CHECK(fatal.WaitForNotificationWithTimeout(absl::Seconds(20)));
  CHECK_EQ(RunProgram({ServiceBinary(), "ready", "--address=" + where.address}).exit_code, 1);
  CHECK(Fails(server->Stop(absl::Minutes(10)), absl::StatusCode::kUnavailable, {"illegal"}));
  return 0;
});

class GpuFaultsTest : public ServiceTest {};
ON_THE_GPU(GpuFaultsTest);

TEST_P(GpuFaultsTest, AnIllegalAddressEndsTheServiceAndReleasesItsClient) {
  if (Must(runtime::OpenCudaDevice())->info().mps()) GTEST_SKIP() << "the fault would spread";
  for (const bool idle : {true, false}) {
    const TemporaryFolder folder;
    const std::string address = "unix:" + folder / "socket";
    const auto child = faulting->Start(address);
    ASSERT_TRUE(ChildClient::Await(*child));
    const auto client = Must(Client::Connect({.address = address}));
    const auto stream = Must(client->device().NewStream());
    if (!idle) {  // The service waits for the client, and the client's stream for the service.
      v1::RunRequest call;
      v1::Fence& never = *call.add_after();
      never.set_timeline(runtime::kTimelines - 1);
      never.set_value(1);
      call.set_reply(v1::REPLY_QUEUED);
      ASSERT_OK(client->Wait(Must(client->Send(call)).response().done(), stream->native()));
    }
    EXPECT_EQ(child->Stop(), 0);
    EXPECT_OK(stream->Synchronize());
    EXPECT_TRUE(Eventually([&] { return !client->status().ok(); }));
    EXPECT_TRUE(std::filesystem::is_empty(folder / "socket.state"));
  }
}

}  // namespace
}  // namespace attnprep::test
