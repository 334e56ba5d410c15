// A checked list of operations, ready to run on either device.
#ifndef ATTNPREP_KERNELS_PROGRAM_H_
#define ATTNPREP_KERNELS_PROGRAM_H_

#include <memory>

#include "kernels/common/context.h"

namespace attnprep::kernels {

struct OpList;  // See kernels/ops/all.h. Hidden here so that the transport does not depend on it.

// Immutable, and cheap to copy. It points into memory that it does not own.
using Program = std::shared_ptr<const OpList>;

// Runs `program` on this thread. All pointers are to host memory.
void RunOnCpu(const Program& program, const Context& context, const CompletionFlag& flag = {});

// Enqueues `program` on `stream` of the current device, and returns a cudaError_t. It neither
// allocates nor synchronizes, so it can be captured in a graph.
[[nodiscard]] int LaunchOnCuda(const Program& program, const Context& context, CUstream_st* stream,
                               const CompletionFlag& flag = {});

// Loads every kernel on the current device, and returns a cudaError_t. Call it before any launch,
// and before any stream waits: CUDA loads kernels lazily, and a load can block behind that.
[[nodiscard]] int LoadCudaKernels();

}  // namespace attnprep::kernels

#endif  // ATTNPREP_KERNELS_PROGRAM_H_
