// Atomic accesses that are written once for both devices.
#ifndef ATTNPREP_KERNELS_COMMON_ATOMIC_H_
#define ATTNPREP_KERNELS_COMMON_ATOMIC_H_

#ifdef __CUDACC__
#include <cuda/atomic>
#else
#include <atomic>
#endif

namespace attnprep::kernels {

#ifdef __CUDACC__
template <typename T>
using AtomicRef = ::cuda::atomic_ref<T, ::cuda::thread_scope_device>;
inline constexpr auto kRelaxed = ::cuda::memory_order_relaxed;
#else
template <typename T>
using AtomicRef = std::atomic_ref<T>;
inline constexpr auto kRelaxed = std::memory_order_relaxed;
#endif

}  // namespace attnprep::kernels

#endif  // ATTNPREP_KERNELS_COMMON_ATOMIC_H_
