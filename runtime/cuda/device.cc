// The CUDA device: memory, and sharing it through CUDA IPC.
#include "runtime/device.h"

#include <cstring>
#include <string>

#include "absl/status/status_macros.h"
#include "absl/strings/escaping.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "absl/time/clock.h"
#include "base/round.h"
#include "base/text.h"
#include "runtime/cuda/requirements.h"
#include "runtime/cuda/stream.h"
#include "runtime/cuda/virtual_memory.h"
#include "runtime/shared_memory.h"

namespace attnprep::runtime {
namespace {

// A smaller allocation shares a block with others, which its IPC handle would expose.
constexpr uint64_t kExportGranule = 2 << 20;

std::string FormatUuid(const cudaUUID_t& uuid) {
  std::string text = absl::BytesToHexString(std::string_view(uuid.bytes, sizeof(uuid.bytes)));
  for (const int dash : {20, 16, 12, 8}) text.insert(dash, "-");
  return "GPU-" + text;
}

template <typename Handle>
absl::StatusOr<Handle> ParseHandle(std::string_view bytes, std::string_view maker) {
  Handle handle;
  if (bytes.size() != sizeof(handle)) {
    return absl::InvalidArgumentError(absl::StrFormat(
        "cuda_ipc has %d bytes, but must be the %d bytes from %s, with no prefix such as PyTorch's",
        bytes.size(), sizeof(handle), maker));
  }
  bytes.copy(reinterpret_cast<char*>(&handle), sizeof(handle));
  return handle;
}

absl::Status OpenError(const absl::Status& cause) {
  return absl::InvalidArgumentError(absl::StrCat(
      "cuda_ipc cannot be opened: ", cause.message(),
      ". It must still exist, and come from another process in the same PID namespace"));
}

class CudaMemory final : public Memory {
 public:
  using Undo = cudaError_t (*)(void*);

  CudaMemory(const Gpu& gpu, void* data, uint64_t bytes, Undo undo)
      : gpu_(gpu), bytes_(static_cast<std::byte*>(data), bytes), undo_(undo) {}

  ~CudaMemory() override {
    gpu_.Use();
    CudaStatus(undo_(bytes_.data()), "unmapping").IgnoreError();
  }

  std::span<std::byte> bytes() const override { return bytes_; }
  v1::MemoryHandle handle() const override { return handle_; }
  void set_handle(v1::MemoryHandle handle) { handle_ = std::move(handle); }

 private:
  const Gpu& gpu_;
  std::span<std::byte> bytes_;
  Undo undo_;
  v1::MemoryHandle handle_;
};

// Another process's host memory, which this one's streams reach.
struct PinnedSharedMemory final : Memory {
  std::span<std::byte> bytes() const override { return memory->bytes(); }
  v1::MemoryHandle handle() const override { return memory->handle(); }

  std::unique_ptr<Memory> memory;
  std::unique_ptr<Memory> pin;
};

// A handle can be opened many times. But CUDA calls it "already mapped" while another thread of the
// process is opening or closing the same memory.
cudaError_t OpenIpc(const cudaIpcMemHandle_t& handle, void** data) {
  const absl::Time deadline = absl::Now() + absl::Seconds(2);
  while (true) {
    const cudaError_t error = cudaIpcOpenMemHandle(data, handle, cudaIpcMemLazyEnablePeerAccess);
    if (error != cudaErrorAlreadyMapped || absl::Now() > deadline) return error;
    cudaGetLastError();
    absl::SleepFor(absl::Milliseconds(2));
  }
}

class CudaDevice final : public Device {
 public:
  CudaDevice(const Gpu& gpu, const cudaDeviceProp& properties) : gpu_(gpu), card_(properties) {
    info_.set_kind(v1::DEVICE_KIND_CUDA);
    info_.set_name(properties.name);
    info_.set_gpu_uuid(FormatUuid(properties.uuid));
    info_.set_mps(properties.mpsEnabled != 0);
  }

  absl::Status Init() {
    ABSL_ASSIGN_OR_RETURN(own_stream_, NewStream());
    return absl::OkStatus();
  }

  const v1::DeviceInfo& info() const override { return info_; }

  absl::StatusOr<std::unique_ptr<Memory>> Allocate(uint64_t bytes) override {
    return Zeroed(bytes, [&]() -> absl::StatusOr<std::unique_ptr<Memory>> {
      const uint64_t rounded = RoundUp(bytes, kExportGranule);
      void* data = nullptr;
      ABSL_RETURN_IF_ERROR(CudaStatus(cudaMalloc(&data, rounded), "cudaMalloc"));
      auto memory = std::make_unique<CudaMemory>(gpu_, data, rounded, cudaFree);
      ABSL_ASSIGN_OR_RETURN(Export exported, ExportAllocation(data));
      memory->set_handle(std::move(exported.handle));
      return memory;
    });
  }

  absl::StatusOr<std::unique_ptr<Memory>> AllocateDurable(uint64_t bytes) override {
    return Zeroed(bytes, [&] { return CreateVirtualMemory(gpu_.ordinal, bytes); });
  }

  absl::StatusOr<std::unique_ptr<Memory>> MapDurable(int descriptor, uint64_t bytes) override {
    return MapVirtualMemory(gpu_.ordinal, descriptor, bytes);
  }

  absl::StatusOr<std::unique_ptr<Memory>> Import(const v1::MemoryHandle& handle) override {
    if (handle.has_shm_name()) {
      auto host = std::make_unique<PinnedSharedMemory>();
      ABSL_ASSIGN_OR_RETURN(host->memory, SharedMemory::Open(handle.shm_name()));
      ABSL_ASSIGN_OR_RETURN(host->pin, Pin(host->memory->bytes()));
      return host;
    }
    if (!handle.has_cuda_ipc()) return absl::InvalidArgumentError("cuda_ipc is missing");
    ABSL_ASSIGN_OR_RETURN(
        const auto ipc, ParseHandle<cudaIpcMemHandle_t>(handle.cuda_ipc(), "cudaIpcGetMemHandle"));
    if (handle.gpu_uuid() != info_.gpu_uuid()) {
      return absl::InvalidArgumentError(absl::StrFormat(
          "gpu_uuid is %s, but this service runs on %s; use the service of the memory's GPU",
          Quoted(handle.gpu_uuid()), info_.gpu_uuid()));
    }
    gpu_.Use();
    void* data = nullptr;
    const absl::Status opened = CudaStatus(OpenIpc(ipc, &data), "cudaIpcOpenMemHandle");
    if (!opened.ok()) return OpenError(opened);
    const std::span<std::byte> range = AllocationAt(data);
    const uint64_t bytes =
        range.empty() ? 0 : range.data() + range.size() - static_cast<std::byte*>(data);
    auto memory = std::make_unique<CudaMemory>(gpu_, data, bytes, cudaIpcCloseMemHandle);
    memory->set_handle(handle);
    return memory;
  }

  absl::StatusOr<Export> ExportAllocation(const void* address) override {
    gpu_.Use();
    Export result = {.start = AllocationAt(address).data()};
    cudaIpcMemHandle_t ipc;
    if (result.start == nullptr || !CudaStatus(cudaIpcGetMemHandle(&ipc, result.start), "").ok()) {
      return absl::InvalidArgumentError(absl::StrFormat(
          "the memory at %p cannot be exported: only cudaMalloc's can, and not host memory, "
          "cudaMallocAsync's or PyTorch's expandable_segments; have the service allocate a region",
          address));
    }
    cudaPointerAttributes where;
    ABSL_RETURN_IF_ERROR(
        CudaStatus(cudaPointerGetAttributes(&where, address), "cudaPointerGetAttributes"));
    if (where.device != gpu_.ordinal) {
      return absl::InvalidArgumentError(
          absl::StrFormat("the memory at %p is on GPU %d, but the service runs on GPU %d", address,
                          where.device, gpu_.ordinal));
    }
    result.handle.set_cuda_ipc(std::string_view(ipc.reserved, sizeof(ipc.reserved)));
    result.handle.set_gpu_uuid(info_.gpu_uuid());
    return result;
  }

  absl::StatusOr<std::unique_ptr<Memory>> AllocateHost(uint64_t bytes) override {
    gpu_.Use();
    void* data = nullptr;
    ABSL_RETURN_IF_ERROR(
        CudaStatus(cudaHostAlloc(&data, bytes, cudaHostAllocMapped), "cudaHostAlloc"));
    std::memset(data, 0, bytes);
    return std::make_unique<CudaMemory>(gpu_, data, bytes, cudaFreeHost);
  }

  absl::StatusOr<std::unique_ptr<Memory>> Pin(std::span<std::byte> host) override {
    gpu_.Use();
    ABSL_RETURN_IF_ERROR(CudaStatus(
        cudaHostRegister(host.data(), host.size(), cudaHostRegisterMapped), "cudaHostRegister"));
    auto pin = std::make_unique<CudaMemory>(gpu_, host.data(), host.size(), cudaHostUnregister);
    void* address = nullptr;
    ABSL_RETURN_IF_ERROR(
        CudaStatus(cudaHostGetDevicePointer(&address, host.data(), 0), "cudaHostGetDevicePointer"));
    if (address != host.data()) {
      return absl::UnimplementedError("this GPU cannot reach host memory at the host's address");
    }
    return pin;
  }

  absl::StatusOr<std::unique_ptr<Stream>> NewStream() override {
    gpu_.Use();
    cudaStream_t stream = nullptr;
    ABSL_RETURN_IF_ERROR(
        CudaStatus(cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking), "cudaStreamCreate"));
    return WrapCudaStream(gpu_, stream, /*owned=*/true);
  }

  std::unique_ptr<Stream> BorrowStream(CUstream_st* stream) override {
    return WrapCudaStream(gpu_, stream, /*owned=*/false);
  }

  absl::StatusOr<std::unique_ptr<Event>> NewEvent() override {
    gpu_.Use();
    cudaEvent_t event = nullptr;
    ABSL_RETURN_IF_ERROR(CudaStatus(cudaEventCreate(&event), "cudaEventCreate"));
    return WrapCudaEvent(gpu_, event);
  }

  absl::StatusOr<std::unique_ptr<Event>> ImportEvent(std::string_view cuda_ipc) override {
    ABSL_ASSIGN_OR_RETURN(const auto ipc,
                          ParseHandle<cudaIpcEventHandle_t>(cuda_ipc, "cudaIpcGetEventHandle"));
    gpu_.Use();
    cudaEvent_t event = nullptr;
    const absl::Status opened =
        CudaStatus(cudaIpcOpenEventHandle(&event, ipc), "cudaIpcOpenEventHandle");
    if (!opened.ok()) return OpenError(opened);
    return WrapCudaEvent(gpu_, event);
  }

  absl::Status LoadKernels() override {
    gpu_.Use();
    const auto loaded = static_cast<cudaError_t>(kernels::LoadCudaKernels());
    ABSL_RETURN_IF_ERROR(CheckCard(card_, loaded));
    return CudaStatus(loaded, "loading the kernels");
  }

  absl::Status Check() override {
    const cudaError_t error = cudaStreamQuery(own_stream_->native());
    return CudaStatus(error == cudaErrorNotReady ? cudaSuccess : error, "the GPU");
  }

 private:
  absl::StatusOr<std::unique_ptr<Memory>> Zeroed(
      uint64_t bytes, absl::FunctionRef<absl::StatusOr<std::unique_ptr<Memory>>()> allocate) {
    gpu_.Use();
    size_t available = 0;
    size_t total = 0;
    ABSL_RETURN_IF_ERROR(CudaStatus(cudaMemGetInfo(&available, &total), "cudaMemGetInfo"));
    absl::StatusOr<std::unique_ptr<Memory>> memory = absl::ResourceExhaustedError("");
    if (bytes <= total) memory = allocate();
    if (absl::IsResourceExhausted(memory.status())) {
      return absl::ResourceExhaustedError(absl::StrFormat(
          "cannot allocate %d bytes: the GPU has %d of %d free", bytes, available, total));
    }
    ABSL_RETURN_IF_ERROR(memory.status());
    const std::span<std::byte> all = (*memory)->bytes();
    ABSL_RETURN_IF_ERROR(own_stream_->Fill(all.data(), 0, all.size()));
    ABSL_RETURN_IF_ERROR(own_stream_->Synchronize());
    return memory;
  }

  // Empty if there is none.
  std::span<std::byte> AllocationAt(const void* address) const {
    CUdeviceptr start = 0;
    size_t bytes = 0;
    if (gpu_.address_range(&start, &bytes, reinterpret_cast<CUdeviceptr>(address)) != 0) return {};
    return {reinterpret_cast<std::byte*>(start), bytes};
  }

  const Gpu gpu_;
  const cudaDeviceProp card_;
  v1::DeviceInfo info_;
  std::unique_ptr<Stream> own_stream_;
};

}  // namespace

absl::StatusOr<std::unique_ptr<Device>> OpenCudaDevice(std::string_view gpu) {
  int count = 0, driver = 0;
  cudaDriverGetVersion(&driver);
  ABSL_RETURN_IF_ERROR(CheckDriver(cudaGetDeviceCount(&count), driver));
  for (int ordinal = 0; ordinal < count; ++ordinal) {
    cudaDeviceProp properties;
    ABSL_RETURN_IF_ERROR(
        CudaStatus(cudaGetDeviceProperties(&properties, ordinal), "cudaGetDeviceProperties"));
    if (gpu != absl::StrCat(ordinal) && gpu != FormatUuid(properties.uuid)) continue;
    ABSL_RETURN_IF_ERROR(CheckCard(properties, cudaSuccess));
    ABSL_ASSIGN_OR_RETURN(const Gpu opened, Gpu::Open(ordinal));
    auto device = std::make_unique<CudaDevice>(opened, properties);
    ABSL_RETURN_IF_ERROR(device->Init());
    return device;
  }
  return absl::UnavailableError(absl::StrFormat(
      "GPU %s is not among the %d that this process sees; check CUDA_VISIBLE_DEVICES", gpu, count));
}

}  // namespace attnprep::runtime
