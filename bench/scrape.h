// Reads a private service's metrics, for the demo and the tests.
#ifndef ATTNPREP_BENCH_SCRAPE_H_
#define ATTNPREP_BENCH_SCRAPE_H_

#include <string>
#include <string_view>

#include "absl/status/statusor.h"
#include "client/cpp/local_service.h"

namespace attnprep::bench {

// The text of /metrics.
absl::StatusOr<std::string> ScrapeMetrics(const LocalService& service);
// One series, written as there: `attnprep_faults_total{kind="index"}`.
absl::StatusOr<double> ScrapeMetric(const LocalService& service, std::string_view series);

}  // namespace attnprep::bench

#endif  // ATTNPREP_BENCH_SCRAPE_H_
