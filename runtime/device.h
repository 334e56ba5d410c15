// A CPU or a CUDA GPU, behind one interface: memory, sharing, streams and ordering.
#ifndef ATTNPREP_RUNTIME_DEVICE_H_
#define ATTNPREP_RUNTIME_DEVICE_H_

#include <cstddef>
#include <cstdint>
#include <memory>
#include <span>
#include <string>
#include <string_view>

#include "absl/functional/function_ref.h"
#include "absl/status/statusor.h"
#include "attnprep/v1/sharing.pb.h"
#include "kernels/program.h"

namespace attnprep::runtime {

// A mapping, undone by the destructor. On CUDA that waits for all of this process's streams, so
// never destroy one while a stream waits for another process.
class Memory {
 public:
  virtual ~Memory() = default;
  virtual std::span<std::byte> bytes() const = 0;
  // How another process maps it. Empty for host memory and for durable memory.
  virtual v1::MemoryHandle handle() const = 0;
  // Of memory from AllocateDurable, which closes it.
  virtual int descriptor() const { return -1; }
};

// Marks a point in a stream.
class Event {
 public:
  virtual ~Event() = default;
  // Whether the last record has been reached. True if there was none.
  virtual bool Reached() const = 0;
  // Both events come from NewEvent and have been reached.
  virtual double SecondsSince(const Event& earlier) const = 0;
};

// Work captured from a stream, to be replayed any number of times.
class Graph {
 public:
  virtual ~Graph() = default;
};

// Rows of `bytes` bytes each, `*_stride` bytes apart.
struct RowCopy {
  std::byte* to;
  size_t to_stride;
  const std::byte* from;
  size_t from_stride;
  size_t bytes;
  size_t rows;
};

// Work that runs in order. Methods enqueue and return; what they point to must stay valid until
// the work has run. Pointers are to device memory, or to host memory from Pin or AllocateHost.
// Thread-safe, except for Capture.
class Stream {
 public:
  virtual ~Stream() = default;

  virtual absl::Status Launch(const kernels::Program& program, const kernels::Context& context,
                              const kernels::CompletionFlag& signal = {}) = 0;
  // Either side may also be ordinary host memory, and then the call may block.
  virtual absl::Status Copy(void* to, const void* from, size_t bytes) = 0;
  virtual absl::Status Copy(const RowCopy& copy) = 0;
  virtual absl::Status Fill(void* to, uint8_t value, size_t bytes) = 0;

  // Sets a word once all earlier writes are visible.
  virtual absl::Status Write(uint64_t* word, uint64_t value) = 0;
  virtual absl::Status Write(uint32_t* word, uint32_t value) = 0;
  // These have no timeout: someone must be ready to set the word.
  virtual absl::Status WaitAtLeast(const uint64_t* word, uint64_t value) = 0;
  virtual absl::Status WaitEqual(const uint32_t* word, uint32_t value) = 0;
  virtual absl::Status Record(Event& event) = 0;

  // Returns what `body` enqueues on this stream, without running it.
  virtual absl::StatusOr<std::unique_ptr<Graph>> Capture(
      absl::FunctionRef<absl::Status()> body) = 0;
  virtual absl::Status Replay(const Graph& graph) = 0;

  // Blocks until all of it has run.
  virtual absl::Status Synchronize() = 0;
  // The cudaStream_t, or null on the CPU.
  virtual CUstream_st* native() const = 0;
};

// Thread-safe. It must outlive what it returns.
class Device {
 public:
  // The allocation that holds an address.
  struct Export {
    v1::MemoryHandle handle;
    std::byte* start;
  };

  virtual ~Device() = default;
  virtual const v1::DeviceInfo& info() const = 0;

  // Zeroed memory that another process can import. It may be larger than asked.
  virtual absl::StatusOr<std::unique_ptr<Memory>> Allocate(uint64_t bytes) = 0;
  // Maps all of another process's allocation. Errors start with the handle's field.
  virtual absl::StatusOr<std::unique_ptr<Memory>> Import(const v1::MemoryHandle& handle) = 0;
  // As Allocate, but it lasts for as long as any process has a mapping or a copy of its descriptor.
  virtual absl::StatusOr<std::unique_ptr<Memory>> AllocateDurable(uint64_t bytes) = 0;
  // Maps such memory, which has `bytes`. The result needs neither the descriptor nor this device.
  // Its destructor waits for no stream.
  virtual absl::StatusOr<std::unique_ptr<Memory>> MapDurable(int descriptor, uint64_t bytes) = 0;
  // For memory from the caller's own cudaMalloc.
  virtual absl::StatusOr<Export> ExportAllocation(const void* address) = 0;
  // Zeroed host memory that streams and kernels reach at the same address.
  virtual absl::StatusOr<std::unique_ptr<Memory>> AllocateHost(uint64_t bytes) = 0;
  // Makes whole pages of host memory so reachable, while the result lives.
  virtual absl::StatusOr<std::unique_ptr<Memory>> Pin(std::span<std::byte> host) = 0;

  virtual absl::StatusOr<std::unique_ptr<Stream>> NewStream() = 0;
  // Wraps the caller's cudaStream_t. On the CPU, the result does its work in the calling thread.
  virtual std::unique_ptr<Stream> BorrowStream(CUstream_st* stream) = 0;
  virtual absl::StatusOr<std::unique_ptr<Event>> NewEvent() = 0;
  virtual absl::StatusOr<std::unique_ptr<Event>> ImportEvent(std::string_view cuda_ipc) = 0;

  // Call it before any stream of this process waits, if it will launch programs.
  virtual absl::Status LoadKernels() = 0;
  // Not OK once a fault has made the device unusable to this process.
  virtual absl::Status Check() = 0;
};

std::unique_ptr<Device> OpenCpuDevice();

// `gpu` is an ordinal such as "0", or a UUID as in DeviceInfo. UNAVAILABLE if there is no driver or
// no such GPU, and another code if one is there but cannot be used.
absl::StatusOr<std::unique_ptr<Device>> OpenCudaDevice(std::string_view gpu = "0");

// The device that a service described.
inline absl::StatusOr<std::unique_ptr<Device>> OpenDevice(const v1::DeviceInfo& info) {
  if (info.kind() == v1::DEVICE_KIND_CUDA) return OpenCudaDevice(info.gpu_uuid());
  return OpenCpuDevice();
}

// The device's name, and for a GPU whether MPS is on.
inline std::string Describe(const v1::DeviceInfo& info) {
  if (info.kind() != v1::DEVICE_KIND_CUDA) return info.name();
  return info.name() + (info.mps() ? " with MPS" : " without MPS");
}

}  // namespace attnprep::runtime

#endif  // ATTNPREP_RUNTIME_DEVICE_H_
