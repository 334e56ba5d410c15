#ifndef ATTNPREP_BENCH_KERNEL_SUITE_H_
#define ATTNPREP_BENCH_KERNEL_SUITE_H_

#include "absl/status/status.h"
#include "bench/report.h"
#include "client/cpp/client.h"

namespace attnprep::bench {

// Every operation and fused layer beside a copy, in this process, on the service's GPU.
// Only the rows whose name contains `only` are timed.
absl::Status BenchKernels(Client& client, Report& report, std::string_view only);

}  // namespace attnprep::bench

#endif  // ATTNPREP_BENCH_KERNEL_SUITE_H_
