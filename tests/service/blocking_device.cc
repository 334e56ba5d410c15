#include "tests/service/blocking_device.h"

#include <atomic>
#include <memory>
#include <set>
#include <utility>

#include "absl/status/status_macros.h"
#include "absl/synchronization/mutex.h"
#include "base/backoff.h"
#include "runtime/device.h"
#include "runtime/shared_memory.h"
#include "runtime/words.h"

namespace attnprep::test {
namespace {

using runtime::Event;
using runtime::Graph;
using runtime::Load;
using runtime::Memory;
using MadeMemory = absl::StatusOr<std::unique_ptr<Memory>>;

constexpr uint64_t kMaxCommands = 1000;

struct Commands {
  void AwaitAtMost(uint64_t waiting) const {
    for (Backoff backoff; Load(&done) + waiting < given;) backoff.Pause();
  }

  std::atomic<uint64_t> given = 0;
  uint64_t done = 0;
};

// Every call shares the lock, and freeing takes it for itself.
struct Driver {
  void Enter() { const absl::ReaderMutexLock lock(mutex); }

  absl::Mutex mutex;
  std::set<std::shared_ptr<Commands>> streams ABSL_GUARDED_BY(mutex);
};

class BlockingMemory final : public Memory {
 public:
  BlockingMemory(Driver& driver, std::unique_ptr<Memory> memory)
      : driver_(driver), memory_(std::move(memory)) {}
  ~BlockingMemory() override {
    const absl::MutexLock lock(driver_.mutex);
    for (const auto& stream : driver_.streams) stream->AwaitAtMost(0);
  }

  std::span<std::byte> bytes() const override { return memory_->bytes(); }
  v1::MemoryHandle handle() const override { return memory_->handle(); }
  int descriptor() const override { return memory_->descriptor(); }

 private:
  Driver& driver_;
  const std::unique_ptr<Memory> memory_;
};

struct ImportedEvent final : Event {
  ImportedEvent(Driver& driver, std::unique_ptr<Memory> memory)
      : driver(driver), memory(std::move(memory)) {}
  SharedEventWords& words() const {
    return *reinterpret_cast<SharedEventWords*>(memory->bytes().data());
  }
  bool Reached() const override {
    driver.Enter();
    return Load(&words().reached) >= Load(&words().recorded);
  }
  double SecondsSince(const Event&) const override { return 0; }

  Driver& driver;
  const std::unique_ptr<Memory> memory;
};

class BlockingStream final : public runtime::Stream {
 public:
  BlockingStream(Driver& driver, std::unique_ptr<Stream> stream)
      : driver_(driver), stream_(std::move(stream)) {
    const absl::MutexLock lock(driver_.mutex);
    driver_.streams.insert(commands_);
  }

  absl::Status Launch(const kernels::Program& program, const kernels::Context& context,
                      const kernels::CompletionFlag& signal) override {
    return Give([&] { return stream_->Launch(program, context, signal); });
  }
  absl::Status Copy(void* to, const void* from, size_t bytes) override {
    return Give([&] { return stream_->Copy(to, from, bytes); });
  }
  absl::Status Copy(const runtime::RowCopy& copy) override {
    return Give([&] { return stream_->Copy(copy); });
  }
  absl::Status Fill(void* to, uint8_t value, size_t bytes) override {
    return Give([&] { return stream_->Fill(to, value, bytes); });
  }
  absl::Status Write(uint64_t* word, uint64_t value) override {
    return Give([&] { return stream_->Write(word, value); });
  }
  absl::Status Write(uint32_t* word, uint32_t value) override {
    return Give([&] { return stream_->Write(word, value); });
  }
  absl::Status WaitAtLeast(const uint64_t* word, uint64_t value) override {
    return Give([&] { return stream_->WaitAtLeast(word, value); });
  }
  absl::Status WaitEqual(const uint32_t* word, uint32_t value) override {
    return Give([&] { return stream_->WaitEqual(word, value); });
  }
  absl::Status Record(Event& event) override {
    const auto* shared = dynamic_cast<ImportedEvent*>(&event);
    if (shared == nullptr) return Give([&] { return stream_->Record(event); });
    return Write(&shared->words().reached, ++std::atomic_ref(shared->words().recorded));
  }
  absl::StatusOr<std::unique_ptr<Graph>> Capture(absl::FunctionRef<absl::Status()> body) override {
    capturing_ = true;
    auto graph = stream_->Capture(body);
    capturing_ = false;
    return graph;
  }
  absl::Status Replay(const Graph& graph) override {
    return Give([&] { return stream_->Replay(graph); });
  }
  absl::Status Synchronize() override {
    driver_.Enter();
    return stream_->Synchronize();
  }
  CUstream_st* native() const override { return nullptr; }

 private:
  absl::Status Give(absl::FunctionRef<absl::Status()> command) {
    const absl::MutexLock in_order(mutex_);
    commands_->AwaitAtMost(kMaxCommands - 1);
    const absl::ReaderMutexLock lock(driver_.mutex);
    ABSL_RETURN_IF_ERROR(command());
    return capturing_ ? absl::OkStatus() : stream_->Write(&commands_->done, ++commands_->given);
  }

  Driver& driver_;
  const std::shared_ptr<Commands> commands_ = std::make_shared<Commands>();
  const std::unique_ptr<Stream> stream_;
  absl::Mutex mutex_;
  bool capturing_ = false;
};

class BlockingDevice final : public runtime::Device {
 public:
  explicit BlockingDevice(std::unique_ptr<Device> cpu) : cpu_(std::move(cpu)) {}

  const v1::DeviceInfo& info() const override { return cpu_->info(); }
  MadeMemory Allocate(uint64_t bytes) override { return Wrap(cpu_->Allocate(bytes)); }
  MadeMemory Import(const v1::MemoryHandle& handle) override { return Wrap(cpu_->Import(handle)); }
  MadeMemory AllocateDurable(uint64_t bytes) override { return Wrap(cpu_->AllocateDurable(bytes)); }
  MadeMemory MapDurable(int descriptor, uint64_t bytes) override {
    return Wrap(cpu_->MapDurable(descriptor, bytes));
  }
  absl::StatusOr<Export> ExportAllocation(const void* address) override {
    return cpu_->ExportAllocation(address);
  }
  MadeMemory AllocateHost(uint64_t bytes) override { return Wrap(cpu_->AllocateHost(bytes)); }
  MadeMemory Pin(std::span<std::byte> host) override { return Wrap(cpu_->Pin(host)); }

  absl::StatusOr<std::unique_ptr<runtime::Stream>> NewStream() override {
    ABSL_ASSIGN_OR_RETURN(auto stream, cpu_->NewStream());
    return std::make_unique<BlockingStream>(driver_, std::move(stream));
  }
  std::unique_ptr<runtime::Stream> BorrowStream(CUstream_st* stream) override {
    return cpu_->BorrowStream(stream);
  }
  absl::StatusOr<std::unique_ptr<Event>> NewEvent() override {
    driver_.Enter();
    return cpu_->NewEvent();
  }
  absl::StatusOr<std::unique_ptr<Event>> ImportEvent(std::string_view name) override {
    auto words = runtime::SharedMemory::Open(std::string(name), 0, sizeof(SharedEventWords));
    if (!words.ok()) return cpu_->ImportEvent(name);
    driver_.Enter();
    return std::make_unique<ImportedEvent>(driver_, *std::move(words));
  }
  absl::Status LoadKernels() override { return cpu_->LoadKernels(); }
  absl::Status Check() override {
    driver_.Enter();
    return cpu_->Check();
  }

 private:
  MadeMemory Wrap(MadeMemory memory) {
    driver_.Enter();
    ABSL_RETURN_IF_ERROR(memory.status());
    return std::make_unique<BlockingMemory>(driver_, *std::move(memory));
  }

  Driver driver_;
  const std::unique_ptr<Device> cpu_;
};

}  // namespace

// The linker's --wrap puts the second in place of runtime::OpenCpuDevice, which is the first.
std::unique_ptr<runtime::Device> OpenPlainDevice() __asm__(
    "__real__ZN8attnprep7runtime13OpenCpuDeviceEv");
std::unique_ptr<runtime::Device> OpenBlockingDevice() __asm__(
    "__wrap__ZN8attnprep7runtime13OpenCpuDeviceEv");

std::unique_ptr<runtime::Device> OpenBlockingDevice() {
  return std::make_unique<BlockingDevice>(OpenPlainDevice());
}

}  // namespace attnprep::test
