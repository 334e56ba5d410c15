#include "runtime/cuda/stream.h"

#include "absl/cleanup/cleanup.h"
#include "absl/status/status_macros.h"
#include "absl/strings/str_format.h"

namespace attnprep::runtime {
namespace {

// The runtime numbers its errors as the driver does.
absl::Status DriverStatus(CUresult result, std::string_view what) {
  return CudaStatus(static_cast<cudaError_t>(result), what);
}

CUdeviceptr Address(const void* pointer) { return reinterpret_cast<CUdeviceptr>(pointer); }

template <typename Function>
absl::Status LookUp(const char* name, Function& function) {
  ABSL_ASSIGN_OR_RETURN(void* address, DriverFunction(name));
  function = reinterpret_cast<Function>(address);
  return absl::OkStatus();
}

struct CudaEvent final : Event {
  CudaEvent(const Gpu& gpu, cudaEvent_t event) : gpu(gpu), event(event) {}
  ~CudaEvent() override { cudaEventDestroy(event); }

  bool Reached() const override {
    gpu.Use();
    return CudaStatus(cudaEventQuery(event), "cudaEventQuery").ok();
  }

  double SecondsSince(const Event& earlier) const override {
    gpu.Use();
    float milliseconds = 0;
    const cudaEvent_t start = static_cast<const CudaEvent&>(earlier).event;
    CudaStatus(cudaEventElapsedTime(&milliseconds, start, event), "cudaEventElapsedTime")
        .IgnoreError();
    return milliseconds / 1000.0;
  }

  const Gpu& gpu;
  const cudaEvent_t event;
};

struct CudaGraph final : Graph {
  ~CudaGraph() override {
    if (exec != nullptr) cudaGraphExecDestroy(exec);
  }
  cudaGraphExec_t exec = nullptr;
};

class CudaStream final : public Stream {
 public:
  CudaStream(const Gpu& gpu, cudaStream_t stream, bool owned)
      : gpu_(gpu), stream_(stream), owned_(owned) {}

  ~CudaStream() override {
    if (owned_) cudaStreamDestroy(stream_);
  }

  absl::Status Launch(const kernels::Program& program, const kernels::Context& context,
                      const kernels::CompletionFlag& signal) override {
    const int error = kernels::LaunchOnCuda(program, context, Use(), signal);
    return CudaStatus(static_cast<cudaError_t>(error), "a kernel launch");
  }

  absl::Status Copy(void* to, const void* from, size_t bytes) override {
    return CudaStatus(cudaMemcpyAsync(to, from, bytes, cudaMemcpyDefault, Use()),
                      "cudaMemcpyAsync");
  }

  absl::Status Copy(const RowCopy& copy) override {
    return CudaStatus(cudaMemcpy2DAsync(copy.to, copy.to_stride, copy.from, copy.from_stride,
                                        copy.bytes, copy.rows, cudaMemcpyDefault, Use()),
                      "cudaMemcpy2DAsync");
  }

  absl::Status Fill(void* to, uint8_t value, size_t bytes) override {
    return CudaStatus(cudaMemsetAsync(to, value, bytes, Use()), "cudaMemsetAsync");
  }

  absl::Status Write(uint64_t* word, uint64_t value) override {
    return DriverStatus(gpu_.write64(Use(), Address(word), value, CU_STREAM_WRITE_VALUE_DEFAULT),
                        "cuStreamWriteValue64");
  }

  absl::Status Write(uint32_t* word, uint32_t value) override {
    return DriverStatus(gpu_.write32(Use(), Address(word), value, CU_STREAM_WRITE_VALUE_DEFAULT),
                        "cuStreamWriteValue32");
  }

  absl::Status WaitAtLeast(const uint64_t* word, uint64_t value) override {
    return DriverStatus(gpu_.wait64(Use(), Address(word), value, CU_STREAM_WAIT_VALUE_GEQ),
                        "cuStreamWaitValue64");
  }

  absl::Status WaitEqual(const uint32_t* word, uint32_t value) override {
    return DriverStatus(gpu_.wait32(Use(), Address(word), value, CU_STREAM_WAIT_VALUE_EQ),
                        "cuStreamWaitValue32");
  }

  absl::Status Record(Event& event) override {
    return CudaStatus(cudaEventRecord(static_cast<CudaEvent&>(event).event, Use()),
                      "cudaEventRecord");
  }

  absl::StatusOr<std::unique_ptr<Graph>> Capture(absl::FunctionRef<absl::Status()> body) override {
    // Relaxed, so that other threads may go on allocating.
    ABSL_RETURN_IF_ERROR(CudaStatus(cudaStreamBeginCapture(Use(), cudaStreamCaptureModeRelaxed),
                                    "cudaStreamBeginCapture"));
    absl::Status status = body();
    cudaGraph_t captured = nullptr;
    status.Update(CudaStatus(cudaStreamEndCapture(stream_, &captured), "cudaStreamEndCapture"));
    const absl::Cleanup destroy = [captured] {
      if (captured != nullptr) cudaGraphDestroy(captured);
    };
    ABSL_RETURN_IF_ERROR(status);
    auto graph = std::make_unique<CudaGraph>();
    ABSL_RETURN_IF_ERROR(
        CudaStatus(cudaGraphInstantiate(&graph->exec, captured, 0), "cudaGraphInstantiate"));
    ABSL_RETURN_IF_ERROR(CudaStatus(cudaGraphUpload(graph->exec, stream_), "cudaGraphUpload"));
    return graph;
  }

  absl::Status Replay(const Graph& graph) override {
    return CudaStatus(cudaGraphLaunch(static_cast<const CudaGraph&>(graph).exec, Use()),
                      "cudaGraphLaunch");
  }

  absl::Status Synchronize() override {
    return CudaStatus(cudaStreamSynchronize(Use()), "cudaStreamSynchronize");
  }

  CUstream_st* native() const override { return Use(); }

 private:
  cudaStream_t Use() const {
    gpu_.Use();
    return stream_;
  }

  const Gpu& gpu_;
  const cudaStream_t stream_;
  const bool owned_;
};

}  // namespace

absl::Status CudaStatus(cudaError_t error, std::string_view what) {
  if (error == cudaSuccess) return absl::OkStatus();
  cudaGetLastError();
  return {error == cudaErrorMemoryAllocation ? absl::StatusCode::kResourceExhausted
                                             : absl::StatusCode::kInternal,
          absl::StrFormat("%s failed: %s (%d)", what, cudaGetErrorString(error), error)};
}

absl::StatusOr<void*> DriverFunction(const char* name) {
  constexpr unsigned kVersion = 12000;
  void* address = nullptr;
  ABSL_RETURN_IF_ERROR(CudaStatus(
      cudaGetDriverEntryPointByVersion(name, &address, kVersion, cudaEnableLegacyStream, nullptr),
      name));
  if (address != nullptr) return address;
  return absl::UnavailableError(absl::StrFormat("the CUDA driver has no %s", name));
}

absl::StatusOr<Gpu> Gpu::Open(int ordinal) {
  ABSL_RETURN_IF_ERROR(CudaStatus(cudaSetDevice(ordinal), "cudaSetDevice"));
  Gpu gpu = {.ordinal = ordinal};
  ABSL_RETURN_IF_ERROR(LookUp("cuStreamWriteValue32", gpu.write32));
  ABSL_RETURN_IF_ERROR(LookUp("cuStreamWriteValue64", gpu.write64));
  ABSL_RETURN_IF_ERROR(LookUp("cuStreamWaitValue32", gpu.wait32));
  ABSL_RETURN_IF_ERROR(LookUp("cuStreamWaitValue64", gpu.wait64));
  ABSL_RETURN_IF_ERROR(LookUp("cuMemGetAddressRange", gpu.address_range));
  return gpu;
}

std::unique_ptr<Stream> WrapCudaStream(const Gpu& gpu, cudaStream_t stream, bool owned) {
  return std::make_unique<CudaStream>(gpu, stream, owned);
}

std::unique_ptr<Event> WrapCudaEvent(const Gpu& gpu, cudaEvent_t event) {
  return std::make_unique<CudaEvent>(gpu, event);
}

}  // namespace attnprep::runtime
