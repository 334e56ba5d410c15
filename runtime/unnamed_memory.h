// Host memory that only descriptors name, and that is freed with the last descriptor or mapping.
#ifndef ATTNPREP_RUNTIME_UNNAMED_MEMORY_H_
#define ATTNPREP_RUNTIME_UNNAMED_MEMORY_H_

#include <cstdint>
#include <memory>

#include "absl/status/statusor.h"
#include "runtime/device.h"

namespace attnprep::runtime {

// Zeroed, with a descriptor. Pages are taken when first touched. Nobody can change its size.
absl::StatusOr<std::unique_ptr<Memory>> CreateUnnamedMemory(uint64_t bytes);
absl::StatusOr<std::unique_ptr<Memory>> MapUnnamedMemory(int descriptor, uint64_t bytes);

}  // namespace attnprep::runtime

#endif  // ATTNPREP_RUNTIME_UNNAMED_MEMORY_H_
