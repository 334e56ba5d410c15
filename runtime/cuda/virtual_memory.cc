#include "runtime/cuda/virtual_memory.h"

#include <fcntl.h>

#include <utility>

#include "absl/cleanup/cleanup.h"
#include "absl/status/status_macros.h"
#include "base/descriptor.h"
#include "base/round.h"
#include "runtime/cuda/stream.h"

// Calls one of the driver's functions, which is looked up and not linked.
#define ATTNPREP_DRIVER(function, ...) CallDriver<decltype(&function)>(#function, __VA_ARGS__)

namespace attnprep::runtime {
namespace {

constexpr CUmemAllocationHandleType kPosixHandle = CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR;

template <typename Function, typename... Arguments>
absl::Status CallDriver(const char* name, Arguments... arguments) {
  ABSL_ASSIGN_OR_RETURN(void* address, DriverFunction(name));
  // The runtime numbers its errors as the driver does.
  return CudaStatus(static_cast<cudaError_t>(reinterpret_cast<Function>(address)(arguments...)),
                    name);
}

CUmemLocation LocationOf(int ordinal) {
  CUmemLocation location = {};
  location.type = CU_MEM_LOCATION_TYPE_DEVICE;
  location.id = ordinal;
  return location;
}

class VirtualMemory final : public Memory {
 public:
  // The mapping holds the allocation by itself, so the caller releases `allocation`.
  static absl::StatusOr<std::unique_ptr<Memory>> Map(int ordinal,
                                                     CUmemGenericAllocationHandle allocation,
                                                     size_t bytes, Descriptor owned) {
    auto memory = std::make_unique<VirtualMemory>(ordinal, bytes, std::move(owned));
    ABSL_RETURN_IF_ERROR(ATTNPREP_DRIVER(cuMemAddressReserve, &memory->start_, bytes, 0, 0, 0));
    ABSL_RETURN_IF_ERROR(ATTNPREP_DRIVER(cuMemMap, memory->start_, bytes, 0, allocation, 0));
    memory->mapped_ = true;
    const CUmemAccessDesc access = {LocationOf(ordinal), CU_MEM_ACCESS_FLAGS_PROT_READWRITE};
    ABSL_RETURN_IF_ERROR(ATTNPREP_DRIVER(cuMemSetAccess, memory->start_, bytes, &access, 1));
    return memory;
  }

  VirtualMemory(int ordinal, size_t bytes, Descriptor owned)
      : ordinal_(ordinal), bytes_(bytes), owned_(std::move(owned)) {}

  ~VirtualMemory() override {
    cudaSetDevice(ordinal_);
    if (mapped_) ATTNPREP_DRIVER(cuMemUnmap, start_, bytes_).IgnoreError();
    if (start_ != 0) ATTNPREP_DRIVER(cuMemAddressFree, start_, bytes_).IgnoreError();
  }

  std::span<std::byte> bytes() const override {
    return {reinterpret_cast<std::byte*>(start_), bytes_};
  }
  v1::MemoryHandle handle() const override { return {}; }
  int descriptor() const override { return owned_.get(); }

 private:
  const int ordinal_;
  const size_t bytes_;
  const Descriptor owned_;
  CUdeviceptr start_ = 0;
  bool mapped_ = false;
};

}  // namespace

absl::StatusOr<std::unique_ptr<Memory>> CreateVirtualMemory(int ordinal, uint64_t bytes) {
  ABSL_RETURN_IF_ERROR(CudaStatus(cudaSetDevice(ordinal), "cudaSetDevice"));
  CUdevice device = 0;
  int rdma = 0;
  ABSL_RETURN_IF_ERROR(ATTNPREP_DRIVER(cuDeviceGet, &device, ordinal));
  ABSL_RETURN_IF_ERROR(ATTNPREP_DRIVER(cuDeviceGetAttribute, &rdma,
                                       CU_DEVICE_ATTRIBUTE_GPU_DIRECT_RDMA_WITH_CUDA_VMM_SUPPORTED,
                                       device));
  CUmemAllocationProp kind = {};
  kind.type = CU_MEM_ALLOCATION_TYPE_PINNED;
  kind.requestedHandleTypes = kPosixHandle;
  kind.location = LocationOf(ordinal);
  kind.allocFlags.gpuDirectRDMACapable = rdma != 0 ? 1 : 0;
  size_t granule = 0;
  ABSL_RETURN_IF_ERROR(ATTNPREP_DRIVER(cuMemGetAllocationGranularity, &granule, &kind,
                                       CU_MEM_ALLOC_GRANULARITY_RECOMMENDED));
  const size_t rounded = RoundUp(bytes, granule);

  CUmemGenericAllocationHandle allocation = 0;
  ABSL_RETURN_IF_ERROR(ATTNPREP_DRIVER(cuMemCreate, &allocation, rounded, &kind, 0));
  const absl::Cleanup release = [&] { ATTNPREP_DRIVER(cuMemRelease, allocation).IgnoreError(); };
  int fd = -1;
  ABSL_RETURN_IF_ERROR(
      ATTNPREP_DRIVER(cuMemExportToShareableHandle, &fd, allocation, kPosixHandle, 0));
  fcntl(fd, F_SETFD, FD_CLOEXEC);
  return VirtualMemory::Map(ordinal, allocation, rounded, Descriptor(fd));
}

absl::StatusOr<std::unique_ptr<Memory>> MapVirtualMemory(int ordinal, int descriptor,
                                                         uint64_t bytes) {
  ABSL_RETURN_IF_ERROR(CudaStatus(cudaSetDevice(ordinal), "cudaSetDevice"));
  CUmemGenericAllocationHandle allocation = 0;
  // The pointer is the descriptor's number, and not its address.
  ABSL_RETURN_IF_ERROR(ATTNPREP_DRIVER(cuMemImportFromShareableHandle, &allocation,
                                       reinterpret_cast<void*>(intptr_t{descriptor}),
                                       kPosixHandle));
  const absl::Cleanup release = [&] { ATTNPREP_DRIVER(cuMemRelease, allocation).IgnoreError(); };
  return VirtualMemory::Map(ordinal, allocation, bytes, Descriptor());
}

}  // namespace attnprep::runtime

#undef ATTNPREP_DRIVER
