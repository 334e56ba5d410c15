// GPU memory that a descriptor keeps alive, from CUDA's virtual memory API. Internal to the
// runtime.
#ifndef ATTNPREP_RUNTIME_CUDA_VIRTUAL_MEMORY_H_
#define ATTNPREP_RUNTIME_CUDA_VIRTUAL_MEMORY_H_

#include <cstdint>
#include <memory>

#include "absl/status/statusor.h"
#include "runtime/device.h"

namespace attnprep::runtime {

// At least `bytes`, with a descriptor, and not zeroed. Network cards can reach it where the GPU
// allows that.
absl::StatusOr<std::unique_ptr<Memory>> CreateVirtualMemory(int ordinal, uint64_t bytes);
// `bytes` is the whole allocation's size.
absl::StatusOr<std::unique_ptr<Memory>> MapVirtualMemory(int ordinal, int descriptor,
                                                         uint64_t bytes);

}  // namespace attnprep::runtime

#endif  // ATTNPREP_RUNTIME_CUDA_VIRTUAL_MEMORY_H_
