// The benchmark's own kernels. Each is enqueued on `stream`; cudaGetLastError tells of failure.
#ifndef ATTNPREP_BENCH_KERNELS_HELPERS_H_
#define ATTNPREP_BENCH_KERNELS_HELPERS_H_

#include <cuda_runtime_api.h>

#include <cstddef>
#include <cstdint>
#include <span>

namespace attnprep::bench {

// Fill `bytes`, a multiple of 4, with values that depend on their address.
void FillNormalFp32(void* to, size_t bytes, cudaStream_t stream);
void FillNormalBf16(void* to, size_t bytes, cudaStream_t stream);
void FillBelow(void* to, size_t bytes, uint32_t bound, cudaStream_t stream, uint32_t plus = 0);

// The yardstick: a plain copy, launched as the operations are. The fastest variant counts.
inline constexpr int kCopyVariants = 6;
void Copy(int variant, void* to, const void* from, size_t bytes, cudaStream_t stream);

// What an engine runs before an operation: an ordinary launch that reads `weights`, and then writes
// the first kMaxActivations `activations` again with the values that they have.
inline constexpr size_t kMaxActivations = 12;
void Produce(std::span<const std::byte> weights, std::span<const std::span<std::byte>> activations,
             cudaStream_t stream);

// Reads `bytes`, which leaves L2 full of clean lines of no use to anyone.
void Sweep(const void* from, size_t bytes, cudaStream_t stream);

}  // namespace attnprep::bench

#endif  // ATTNPREP_BENCH_KERNELS_HELPERS_H_
