// Accesses to global memory. Pointers must be aligned for the type.
#ifndef ATTNPREP_KERNELS_CUDA_MEMORY_CUH_
#define ATTNPREP_KERNELS_CUDA_MEMORY_CUH_

#include <cuda_runtime.h>

#include <cstdint>

#define ATTNPREP_DEVICE __device__ __forceinline__

namespace attnprep::kernels::cuda {

// Also for data that is read once: with the evict-first hint, a long stream is 3 to 6% slower.
template <typename T>
ATTNPREP_DEVICE T Read(const void* from) {
  __builtin_assume(__isGlobal(from));
  return *static_cast<const T*>(from);
}

template <typename T>
ATTNPREP_DEVICE void Write(void* to, T value) {
  __builtin_assume(__isGlobal(to));
  *static_cast<T*>(to) = value;
}

// Spelled out, or the compiler splits them to share a part with another branch's narrower store.
ATTNPREP_DEVICE void Write(void* to, uint2 v) {
  asm volatile("st.global.v2.u32 [%0], {%1, %2};" : : "l"(to), "r"(v.x), "r"(v.y));
}
ATTNPREP_DEVICE void Write(void* to, uint4 v) {
  asm volatile("st.global.v4.u32 [%0], {%1, %2, %3, %4};"
               :
               : "l"(to), "r"(v.x), "r"(v.y), "r"(v.z), "r"(v.w));
}

// One predicated instruction each, where the compiler would branch around the address too.
ATTNPREP_DEVICE int32_t ReadOr(bool condition, const int32_t* from, int32_t value) {
  asm volatile("{ .reg .pred p; setp.ne.s32 p, %2, 0; @p ld.global.s32 %0, [%1]; }"
               : "+r"(value)
               : "l"(from), "r"(int{condition}));
  return value;
}
ATTNPREP_DEVICE void WriteIf(bool condition, int32_t* to, int32_t value) {
  asm volatile("{ .reg .pred p; setp.ne.s32 p, %2, 0; @p st.global.s32 [%0], %1; }"
               :
               : "l"(to), "r"(value), "r"(int{condition}));
}

// Keeps a value in registers, worked out here and not again for each access.
template <typename T>
  requires(sizeof(T) == 8)
ATTNPREP_DEVICE T PinInRegister(T value) {
  asm volatile("" : "+l"(value));
  return value;
}
template <typename T>
  requires(sizeof(T) == 4)
ATTNPREP_DEVICE T PinInRegister(T value) {
  asm volatile("" : "+r"(value));
  return value;
}

// Issues all loads above it before anything below. ptxas otherwise moves a load down to its first
// use, past the wait for another load, and so makes two trips to memory of one. It moves nothing
// across this signal to profilers, which costs one instruction.
//
// Pass the scalars that load only on a condition. Otherwise their first use moves up into that
// condition, and waits there.
template <typename... T>
ATTNPREP_DEVICE void IssueLoads(T&... loaded) {
  asm volatile("pmevent 0;" : : : "memory");
  ((loaded = PinInRegister(loaded)), ...);
}

// Brings a line into L2.
ATTNPREP_DEVICE void Prefetch(const void* address) {
  asm volatile("prefetch.global.L2 [%0];" : : "l"(address));
}

// The same for `bytes` bytes, with one instruction. Both are multiples of 16.
ATTNPREP_DEVICE void PrefetchBulk(const void* from, uint32_t bytes) {
  asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" : : "l"(from), "r"(bytes));
}

}  // namespace attnprep::kernels::cuda

#endif  // ATTNPREP_KERNELS_CUDA_MEMORY_CUH_
