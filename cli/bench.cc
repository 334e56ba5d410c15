#include <algorithm>
#include <string_view>

#include "absl/flags/flag.h"
#include "absl/status/status_macros.h"
#include "absl/strings/str_cat.h"
#include "base/text.h"
#include "bench/calls.h"
#include "bench/kernel_suite.h"
#include "bench/plans.h"
#include "bench/report.h"
#include "bench/sequences.h"
#include "cli/commands.h"
#include "cli/target.h"

ABSL_FLAG(std::string, only, "", "Of the kernels, time only the rows whose name contains this.");

namespace attnprep::cli {
namespace {

struct Suite {
  std::string_view name;
  absl::Status (*run)(Client&, bench::Report&);
};

absl::Status BenchKernels(Client& client, bench::Report& report) {
  return bench::BenchKernels(client, report, absl::GetFlag(FLAGS_only));
}

constexpr Suite kSuites[] = {
    {"kernels", BenchKernels},
    {"calls", bench::BenchCalls},
    {"sequences", bench::BenchSequences},
    {"plans", bench::BenchPlans},
    {"step", bench::BenchDecodeStep},
};

}  // namespace

absl::Status Bench(Arguments arguments) {
  for (const std::string& name : arguments) {
    if (std::ranges::count(kSuites, name, &Suite::name) > 0) continue;
    std::string message = absl::StrCat(Quoted(name), " is not a suite; there are:");
    for (const Suite& suite : kSuites) absl::StrAppend(&message, " ", suite.name);
    return absl::InvalidArgumentError(message);
  }
  ABSL_ASSIGN_OR_RETURN(const Target target, OpenTarget("bench"));
  bench::Report report;
  for (const Suite& suite : kSuites) {
    if (!arguments.empty() && std::ranges::count(arguments, suite.name) == 0) continue;
    report.Section(std::string(suite.name), target.DeviceName());
    ABSL_RETURN_IF_ERROR(suite.run(*target.client, report));
  }
  const std::string out = absl::GetFlag(FLAGS_out);
  return out.empty() ? absl::OkStatus() : report.WriteJson(out);
}

}  // namespace attnprep::cli
