// The worst kernels that can come before and after an operation.
#ifndef ATTNPREP_TESTS_OPS_LATE_COPY_H_
#define ATTNPREP_TESTS_OPS_LATE_COPY_H_

#include <cstddef>

namespace attnprep::tests {

struct LateCopy {
  void* to;
  void* from;
  size_t bytes;
};

// Launches a kernel on the default stream that lets the next one start at once, and makes its
// copies only later. All pointers are to device memory, aligned to 16 bytes. Returns a cudaError_t.
int LaunchLateCopies(const LateCopy* copies, int count);

// Launches one that copies back as soon as it is let in, without waiting for the kernel before.
int LaunchEarlyCopiesBack(const LateCopy* copies, int count);

}  // namespace attnprep::tests

#endif  // ATTNPREP_TESTS_OPS_LATE_COPY_H_
