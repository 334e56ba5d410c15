// The CPU device: a stream is a thread, and shared memory stands in for CUDA IPC.
#include "runtime/device.h"

#include <chrono>
#include <cstdlib>
#include <cstring>
#include <deque>
#include <functional>
#include <thread>
#include <vector>

#include "absl/status/status_macros.h"
#include "absl/synchronization/mutex.h"
#include "absl/synchronization/notification.h"
#include "base/backoff.h"
#include "runtime/shared_memory.h"
#include "runtime/unnamed_memory.h"
#include "runtime/words.h"

namespace attnprep::runtime {
namespace {

using Task = std::function<void()>;

class HostMemory final : public Memory {
 public:
  HostMemory(std::span<std::byte> bytes, bool owned) : bytes_(bytes), owned_(owned) {}
  ~HostMemory() override {
    if (owned_) std::free(bytes_.data());
  }
  std::span<std::byte> bytes() const override { return bytes_; }
  v1::MemoryHandle handle() const override { return {}; }

 private:
  std::span<std::byte> bytes_;
  bool owned_;
};

struct CpuEvent final : Event {
  bool Reached() const override { return pending == 0; }
  double SecondsSince(const Event& earlier) const override {
    return std::chrono::duration<double>(time - static_cast<const CpuEvent&>(earlier).time).count();
  }

  std::atomic<int> pending = 0;
  std::chrono::steady_clock::time_point time;
};

struct CpuGraph final : Graph {
  std::vector<Task> tasks;
};

class CpuStream final : public Stream {
 public:
  explicit CpuStream(bool threaded) {
    if (threaded) worker_ = std::thread([this] { Work(); });
  }

  ~CpuStream() override {
    if (!worker_.joinable()) return;
    Enqueue(nullptr).IgnoreError();
    worker_.join();
  }

  absl::Status Launch(const kernels::Program& program, const kernels::Context& context,
                      const kernels::CompletionFlag& signal) override {
    return Enqueue([=] { kernels::RunOnCpu(program, context, signal); });
  }

  absl::Status Copy(void* to, const void* from, size_t bytes) override {
    return Enqueue([=] { std::memcpy(to, from, bytes); });
  }

  absl::Status Copy(const RowCopy& copy) override {
    return Enqueue([copy] {
      for (size_t row = 0; row < copy.rows; ++row) {
        std::memcpy(copy.to + row * copy.to_stride, copy.from + row * copy.from_stride, copy.bytes);
      }
    });
  }

  absl::Status Fill(void* to, uint8_t value, size_t bytes) override {
    return Enqueue([=] { std::memset(to, value, bytes); });
  }

  absl::Status Write(uint64_t* word, uint64_t value) override {
    return Enqueue([=] { Store(word, value); });
  }

  absl::Status Write(uint32_t* word, uint32_t value) override {
    return Enqueue([=] { Store(word, value); });
  }

  absl::Status WaitAtLeast(const uint64_t* word, uint64_t value) override {
    return Enqueue([=] {
      for (Backoff backoff; Load(word) < value;) backoff.Pause();
    });
  }

  absl::Status WaitEqual(const uint32_t* word, uint32_t value) override {
    return Enqueue([=] {
      for (Backoff backoff; Load(word) != value;) backoff.Pause();
    });
  }

  absl::Status Record(Event& event) override {
    auto* mark = static_cast<CpuEvent*>(&event);
    ++mark->pending;
    return Enqueue([mark] {
      mark->time = std::chrono::steady_clock::now();
      --mark->pending;
    });
  }

  absl::StatusOr<std::unique_ptr<Graph>> Capture(absl::FunctionRef<absl::Status()> body) override {
    capture_ = std::make_unique<CpuGraph>();
    const absl::Status status = body();
    std::unique_ptr<Graph> graph = std::move(capture_);
    ABSL_RETURN_IF_ERROR(status);
    return graph;
  }

  absl::Status Replay(const Graph& graph) override {
    return Enqueue([&tasks = static_cast<const CpuGraph&>(graph).tasks] {
      for (const Task& task : tasks) task();
    });
  }

  absl::Status Synchronize() override {
    absl::Notification done;
    ABSL_RETURN_IF_ERROR(Enqueue([&done] { done.Notify(); }));
    done.WaitForNotification();
    return absl::OkStatus();
  }

  CUstream_st* native() const override { return nullptr; }

 private:
  // A null task ends the worker.
  absl::Status Enqueue(Task task) {
    if (capture_ != nullptr) {
      capture_->tasks.push_back(std::move(task));
    } else if (worker_.joinable()) {
      const absl::MutexLock lock(mutex_);
      tasks_.push_back(std::move(task));
    } else {
      task();
    }
    return absl::OkStatus();
  }

  Task Next() {
    const absl::MutexLock lock(
        mutex_, absl::Condition(+[](std::deque<Task>* tasks) { return !tasks->empty(); }, &tasks_));
    Task task = std::move(tasks_.front());
    tasks_.pop_front();
    return task;
  }

  void Work() {
    while (const Task task = Next()) task();
  }

  std::unique_ptr<CpuGraph> capture_;
  absl::Mutex mutex_;
  std::deque<Task> tasks_ ABSL_GUARDED_BY(mutex_);
  std::thread worker_;
};

class CpuDevice final : public Device {
 public:
  CpuDevice() {
    info_.set_kind(v1::DEVICE_KIND_CPU);
    info_.set_name("CPU");
  }

  const v1::DeviceInfo& info() const override { return info_; }

  absl::StatusOr<std::unique_ptr<Memory>> Allocate(uint64_t bytes) override {
    return SharedMemory::Create(bytes);
  }

  absl::StatusOr<std::unique_ptr<Memory>> Import(const v1::MemoryHandle& handle) override {
    if (!handle.has_shm_name()) {
      return absl::InvalidArgumentError(
          "shm_name is missing: this service runs on the CPU and cannot open a cuda_ipc handle; "
          "start it with --device=cuda, or pass shared memory");
    }
    return SharedMemory::Open(handle.shm_name());
  }

  absl::StatusOr<std::unique_ptr<Memory>> AllocateDurable(uint64_t bytes) override {
    return CreateUnnamedMemory(bytes);
  }

  absl::StatusOr<std::unique_ptr<Memory>> MapDurable(int descriptor, uint64_t bytes) override {
    return MapUnnamedMemory(descriptor, bytes);
  }

  absl::StatusOr<Export> ExportAllocation(const void*) override {
    return absl::InvalidArgumentError(
        "the CPU device cannot share ordinary memory; have the service allocate a region");
  }

  absl::StatusOr<std::unique_ptr<Memory>> AllocateHost(uint64_t bytes) override {
    auto* data = static_cast<std::byte*>(std::calloc(bytes, 1));
    if (data == nullptr) return absl::ResourceExhaustedError("out of host memory");
    return std::make_unique<HostMemory>(std::span(data, bytes), /*owned=*/true);
  }

  absl::StatusOr<std::unique_ptr<Memory>> Pin(std::span<std::byte> host) override {
    return std::make_unique<HostMemory>(host, /*owned=*/false);
  }

  absl::StatusOr<std::unique_ptr<Stream>> NewStream() override {
    return std::make_unique<CpuStream>(/*threaded=*/true);
  }

  std::unique_ptr<Stream> BorrowStream(CUstream_st*) override {
    return std::make_unique<CpuStream>(/*threaded=*/false);
  }

  absl::StatusOr<std::unique_ptr<Event>> NewEvent() override {
    return std::make_unique<CpuEvent>();
  }

  absl::StatusOr<std::unique_ptr<Event>> ImportEvent(std::string_view) override {
    return absl::InvalidArgumentError(
        "cuda_ipc cannot be opened: this service runs on the CPU; use a timeline as the fence");
  }

  absl::Status LoadKernels() override { return absl::OkStatus(); }
  absl::Status Check() override { return absl::OkStatus(); }

 private:
  v1::DeviceInfo info_;
};

}  // namespace

std::unique_ptr<Device> OpenCpuDevice() { return std::make_unique<CpuDevice>(); }

}  // namespace attnprep::runtime
