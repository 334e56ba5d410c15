#include <string_view>
#include <vector>

#include "absl/status/status_macros.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_split.h"
#include "bench/main_job.h"
#include "bench/report.h"
#include "bench/scrape.h"
#include "cli/commands.h"
#include "cli/target.h"
#include "client/cpp/scratch_cache.h"

namespace attnprep::cli {
namespace {

// Runs and checks `steps` batches of new inputs.
absl::Status RunSteps(Client& client, const Cache& cache, std::string_view phase, int tokens,
                      int steps) {
  ABSL_ASSIGN_OR_RETURN(const auto stream, client.device().NewStream());
  ABSL_ASSIGN_OR_RETURN(auto job, bench::MainJob::Create(client, cache, {.tokens = tokens}));
  std::vector<double> times;
  for (int step = 0; step < steps; ++step) {
    ABSL_RETURN_IF_ERROR(job.Randomize(tokens + step, *stream));
    ABSL_RETURN_IF_ERROR(stream->Synchronize());
    const bench::Stopwatch stopwatch;
    ABSL_ASSIGN_OR_RETURN(const Results results, client.Run(job.call(), stream->native()));
    ABSL_RETURN_IF_ERROR(client.Synchronize(stream->native()));
    times.push_back(stopwatch.Microseconds());
    ABSL_RETURN_IF_ERROR(job.Check(&results, *stream));
  }
  absl::PrintF("%-8s %2d steps of %4d tokens: correct, median %.0f us a call\n", phase, steps,
               tokens, bench::Quantile(times, 0.5));
  return absl::OkStatus();
}

absl::Status PrintMetrics(const LocalService& service) {
  ABSL_ASSIGN_OR_RETURN(const std::string text, bench::ScrapeMetrics(service));
  absl::PrintF("\nFrom /metrics:\n");
  for (const std::string_view line : absl::StrSplit(text, '\n')) {
    for (const std::string_view shown :
         {"attnprep_tokens_total", "attnprep_rpcs_total{code=\"OK\",method=\"Run\"}",
          "attnprep_memory_bytes{use=\"cache\"}", "attnprep_faults_total{kind=\"index\"}",
          "attnprep_faults_total{kind=\"non_finite\"}"}) {
      if (line.starts_with(shown)) absl::PrintF("  %s\n", line);
    }
  }
  return absl::OkStatus();
}

}  // namespace

absl::Status Demo(Arguments) {
  ABSL_ASSIGN_OR_RETURN(const Target target, OpenTarget("demo"));
  Client& client = *target.client;
  absl::PrintF("Device: %s. The service is process %d.\n", target.DeviceName(),
               client.server().pid());
  absl::PrintF(
      "A call is one DeepSeek-V4-Flash layer's query norm, RoPE, FP8 KV insert and top-k remap\n"
      "(64 heads of 512, top 512), checked against the formulas in float64.\n\n");
  ABSL_ASSIGN_OR_RETURN(const Cache cache, CreateScratchCache(client, bench::MainJob::Layout()));
  const bool on_gpu = client.server().device().kind() == v1::DEVICE_KIND_CUDA;
  ABSL_RETURN_IF_ERROR(RunSteps(client, cache, "Prefill", on_gpu ? 1024 : 128, 3));
  ABSL_RETURN_IF_ERROR(RunSteps(client, cache, "Decode", 32, 16));
  return target.own_service == nullptr ? absl::OkStatus() : PrintMetrics(*target.own_service);
}

}  // namespace attnprep::cli
