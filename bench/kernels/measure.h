// Times each operation in this process: a decode batch behind other kernels, as an engine runs it,
// and a prefill beside a copy that moves as many bytes.
#ifndef ATTNPREP_BENCH_KERNELS_MEASURE_H_
#define ATTNPREP_BENCH_KERNELS_MEASURE_H_

#include <cstdint>
#include <functional>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "absl/status/status.h"

namespace attnprep::bench {

struct KernelTiming {
  std::string name;
  std::vector<std::pair<std::string, double>> figures;  // Each name says its unit.
};

// Runs the cases whose name, such as "compress/4, 32 tokens", contains `only`. They run on the
// current CUDA device, which needs 12 GiB free.
absl::Status MeasureKernels(std::string_view only,
                            const std::function<void(const KernelTiming&)>& report);

}  // namespace attnprep::bench

#endif  // ATTNPREP_BENCH_KERNELS_MEASURE_H_
