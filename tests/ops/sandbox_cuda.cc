// The part of a sandbox that talks to CUDA.
#include <cuda_runtime_api.h>

#include <algorithm>

#include "absl/log/check.h"
#include "kernels/ops/all.h"
#include "runtime/ops/dtype.h"
#include "tests/ops/late_copy.h"
#include "tests/ops/sandbox.h"

namespace attnprep::tests {
namespace {

constexpr uint64_t kMaxLate = 32 << 20;  // Larger buffers are there from the start.

void Cuda(int code) { CHECK_EQ(code, 0) << cudaGetErrorString(static_cast<cudaError_t>(code)); }

void Send(void* to, const void* from, uint64_t bytes) {
  Cuda(cudaMemcpy(to, from, bytes, cudaMemcpyHostToDevice));
}

// Apart from a sandbox's own, so that two runs of a scenario see different old values.
std::minstd_rand& Chance() {
  static std::minstd_rand chance;
  return chance;
}

}  // namespace

bool DeviceTest::HasGpu() {
  int devices = 0;
  return cudaGetDeviceCount(&devices) == cudaSuccess && devices > 0;
}

Sandbox::CudaMemory Sandbox::AllocateOnCuda(uint64_t bytes) {
  void* memory = nullptr;
  Cuda(cudaMalloc(&memory, bytes));
  return {memory, [](void* allocated) { Cuda(cudaFree(allocated)); }};
}

Bytes Sandbox::OutOfDate(uint64_t id, int one_in) {
  const v1::DataType dtype = id == abort_ ? kInt32 : buffers_[id].dtype;
  if (dtype != kInt32 && dtype != kInt64 && dtype != kBool)
    return Bytes(Memory(id).size(), kPoison);
  Bytes bytes(Memory(id).begin(), Memory(id).end());
  const size_t size = runtime::Describe(dtype).bytes;
  for (size_t at = 0; at < bytes.size(); at += size) {
    if (Chance()() % one_in != 0) continue;
    if (Chance()() % 2) {
      bytes[at] ^= 1 << Chance()() % 3;
    } else {
      std::fill_n(&bytes[at], size, bytes[at + size - 1] ? 0 : 0xFF);
    }
  }
  return bytes;
}

void Sandbox::RunOnCuda(const kernels::Program& program, const kernels::Context& context) {
  // A kernel that loads for the first time waits for those before it.
  [[maybe_unused]] static const bool loaded = (Cuda(kernels::LoadCudaKernels()), true);
  const auto is_late = [&](uint64_t id) {
    return id != counters_ && Memory(id).size() <= kMaxLate;
  };
  const auto room = [&](uint64_t id) {
    return is_late(id) ? (Memory(id).size() + 15) / 16 * 16 : 0;
  };
  uint64_t bytes = in_use_.size() * sizeof(LateCopy);
  for (const uint64_t id : in_use_) bytes += room(id);
  const CudaMemory staging = AllocateOnCuda(bytes);

  // With few wrong words, a kernel that fails to check one of them has no other reason to look
  // again.
  const int one_in = 4 << Chance()() % 4 * 2;
  std::vector<LateCopy> copies;
  auto* next = static_cast<std::byte*>(staging.get());
  for (const uint64_t id : in_use_) {
    void* device = buffers_[id].device.get();
    const std::span<uint8_t> truth = Memory(id);
    Send(is_late(id) ? next : device, truth.data(), truth.size());
    if (!is_late(id)) continue;
    Send(device, OutOfDate(id, one_in).data(), truth.size());
    copies.push_back({device, next, truth.size()});
    next += room(id);
  }
  Send(next, copies.data(), copies.size() * sizeof(LateCopy));
  Cuda(LaunchLateCopies(reinterpret_cast<const LateCopy*>(next), copies.size()));
  Cuda(kernels::LaunchOnCuda(program, context, nullptr));
  // An empty program would let the copies back race with the copies in. And a kernel that does not
  // wait can overtake any kernel's stores if they queue behind thousands of counted faults.
  if (program->groups.empty() || options_.wild) Cuda(cudaDeviceSynchronize());
  Cuda(LaunchEarlyCopiesBack(reinterpret_cast<const LateCopy*>(next), copies.size()));
  auto copy = copies.begin();
  for (const uint64_t id : in_use_) {
    const void* result = is_late(id) ? copy++->from : buffers_[id].device.get();
    Cuda(cudaMemcpy(Memory(id).data(), result, Memory(id).size(), cudaMemcpyDeviceToHost));
  }
}

}  // namespace attnprep::tests
