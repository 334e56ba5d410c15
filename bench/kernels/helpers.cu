#include <cuda_bf16.h>

#include <algorithm>

#include "bench/kernels/helpers.h"

namespace attnprep::bench {
namespace {

constexpr int kThreads = 256;

uint32_t Blocks(size_t items) { return (items + kThreads - 1) / kThreads; }

__device__ size_t Item() { return size_t{blockIdx.x} * kThreads + threadIdx.x; }

// SplitMix64's finalizer.
__device__ uint64_t Hash(const void* address) {
  uint64_t x = reinterpret_cast<uintptr_t>(address) * 0x9E3779B97F4A7C15;
  x = (x ^ x >> 30) * 0xBF58476D1CE4E5B9;
  x = (x ^ x >> 27) * 0x94D049BB133111EB;
  return x ^ x >> 31;
}

// Two standard normal values, by Box and Muller.
__device__ float2 Normals(uint64_t bits) {
  const float radius = sqrtf(-2 * logf(((bits >> 40) + 1) * 0x1p-24f));
  const float turn = (bits & 0xFFFFFF) * 0x1p-23f;
  return {radius * cospif(turn), radius * sinpif(turn)};
}

__global__ void NormalFp32(float* to, size_t n) {
  if (Item() < n) to[Item()] = Normals(Hash(to + Item())).x;
}

__global__ void NormalBf16(__nv_bfloat162* to, size_t n) {
  if (Item() < n) to[Item()] = __float22bfloat162_rn(Normals(Hash(to + Item())));
}

__global__ void Below(uint32_t* to, size_t n, uint32_t bound, uint32_t plus) {
  if (Item() < n) to[Item()] = Hash(to + Item()) % bound + plus;
}

template <int kEach, bool kEvictFirst>
__global__ void CopyKernel(uint4* to, const uint4* from, size_t n) {
  const size_t first = size_t{blockIdx.x} * kThreads * kEach + threadIdx.x;
  uint4 values[kEach];
  for (int i = 0; i < kEach; ++i) {
    const size_t at = first + i * kThreads;
    if (at < n) values[i] = kEvictFirst ? __ldcs(from + at) : from[at];
  }
  for (int i = 0; i < kEach; ++i) {
    if (first + i * kThreads < n) to[first + i * kThreads] = values[i];
  }
}

__device__ uint4 Read(const uint4* from) {
  uint4 v;
  asm volatile("ld.volatile.global.v4.u32 {%0, %1, %2, %3}, [%4];"
               : "=r"(v.x), "=r"(v.y), "=r"(v.z), "=r"(v.w)
               : "l"(from));
  return v;
}

__global__ void SweepKernel(const uint4* from, size_t n) {
  if (Item() < n) Read(from + Item());
}

// The weights, then the activations.
struct Ranges {
  uint4* data[1 + kMaxActivations];
  size_t sizes[1 + kMaxActivations];
};

__global__ void ProduceKernel(const __grid_constant__ Ranges ranges) {
  size_t i = Item(), range = 0;
  while (range <= kMaxActivations && i >= ranges.sizes[range]) i -= ranges.sizes[range++];
  if (range > kMaxActivations) return;
  const uint4 value = Read(ranges.data[range] + i);
  if (range > 0) ranges.data[range][i] = value;
}

}  // namespace

void FillNormalFp32(void* to, size_t bytes, cudaStream_t stream) {
  NormalFp32<<<Blocks(bytes / 4), kThreads, 0, stream>>>(static_cast<float*>(to), bytes / 4);
}

void FillNormalBf16(void* to, size_t bytes, cudaStream_t stream) {
  NormalBf16<<<Blocks(bytes / 4), kThreads, 0, stream>>>(static_cast<__nv_bfloat162*>(to),
                                                         bytes / 4);
}

void FillBelow(void* to, size_t bytes, uint32_t bound, cudaStream_t stream, uint32_t plus) {
  Below<<<Blocks(bytes / 4), kThreads, 0, stream>>>(static_cast<uint32_t*>(to), bytes / 4, bound,
                                                    plus);
}

void Copy(int variant, void* to, const void* from, size_t bytes, cudaStream_t stream) {
  using Kernel = void (*)(uint4*, const uint4*, size_t);
  const Kernel kernels[kCopyVariants] = {CopyKernel<1, true>,  CopyKernel<2, true>,
                                         CopyKernel<4, true>,  CopyKernel<1, false>,
                                         CopyKernel<2, false>, CopyKernel<4, false>};
  const size_t n = (bytes + 15) / 16, each = size_t{1} << variant % 3;
  kernels[variant]<<<Blocks((n + each - 1) / each), kThreads, 0, stream>>>(
      static_cast<uint4*>(to), static_cast<const uint4*>(from), n);
}

void Produce(std::span<const std::byte> weights, std::span<const std::span<std::byte>> activations,
             cudaStream_t stream) {
  Ranges ranges = {{reinterpret_cast<uint4*>(const_cast<std::byte*>(weights.data()))},
                   {weights.size() / 16}};
  size_t items = ranges.sizes[0];
  for (size_t i = 0; i < std::min(activations.size(), kMaxActivations); ++i) {
    ranges.data[1 + i] = reinterpret_cast<uint4*>(activations[i].data());
    items += ranges.sizes[1 + i] = (activations[i].size() + 15) / 16;
  }
  ProduceKernel<<<Blocks(items), kThreads, 0, stream>>>(ranges);
}

void Sweep(const void* from, size_t bytes, cudaStream_t stream) {
  SweepKernel<<<Blocks(bytes / 16), kThreads, 0, stream>>>(static_cast<const uint4*>(from),
                                                           bytes / 16);
}

}  // namespace attnprep::bench
