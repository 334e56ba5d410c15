#include "bench/kernel_suite.h"

#include "absl/status/status_macros.h"
#include "absl/strings/str_format.h"
#include "bench/kernels/measure.h"

namespace attnprep::bench {

absl::Status BenchKernels(Client& client, Report& report, std::string_view only) {
  if (client.server().device().kind() != v1::DEVICE_KIND_CUDA) {
    absl::PrintF("  skipped: the CPU device's kernels are not tuned\n");
    return absl::OkStatus();
  }
  // This makes the service's GPU the thread's current one.
  ABSL_RETURN_IF_ERROR(client.device().NewStream().status());
  return MeasureKernels(
      only, [&](const KernelTiming& timing) { report.Add(timing.name, timing.figures); });
}

}  // namespace attnprep::bench
