#ifndef ATTNPREP_SERVICE_METRICS_H_
#define ATTNPREP_SERVICE_METRICS_H_

#include <functional>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "absl/container/flat_hash_map.h"
#include "absl/status/status.h"
#include "absl/synchronization/mutex.h"
#include "absl/time/time.h"
#include "prometheus/collectable.h"
#include "prometheus/counter.h"
#include "prometheus/gauge.h"
#include "prometheus/histogram.h"
#include "prometheus/registry.h"

namespace attnprep::service {

// What /metrics shows. Clients cannot make it grow without bound. Thread-safe.
class Metrics final : public prometheus::Collectable {
 public:
  Metrics();

  // These add "attnprep_" to the name. The same name and labels give the same object.
  prometheus::Counter& Counter(std::string_view name, const std::string& help,
                               const prometheus::Labels& labels = {});
  prometheus::Gauge& Gauge(std::string_view name, const std::string& help,
                           const prometheus::Labels& labels = {});
  prometheus::Histogram& Seconds(std::string_view name, const std::string& help,
                                 const prometheus::Labels& labels = {});

  // `refresh` sets gauges before each scrape, one scrape at a time.
  void OnScrape(std::function<void()> refresh);

  // For gauges whose labels come and go, such as a cache's name: `series` replace all earlier ones.
  // Call it only from a `refresh`.
  void SetGauges(std::string_view name, const std::string& help,
                 const std::vector<std::pair<prometheus::Labels, double>>& series);

  // An engine's step that has ended, in whichever way it ran.
  void CountStep(uint64_t step_tokens, absl::Duration time);

  // `method` is a string literal.
  void CountRpc(std::string_view method, absl::StatusCode code, absl::Duration time);

  std::vector<prometheus::MetricFamily> Collect() const override;

 private:
  struct Rpc {
    prometheus::Counter* count = nullptr;
    prometheus::Histogram* seconds = nullptr;
  };

  prometheus::Registry registry_;
  mutable absl::Mutex scrape_mutex_;
  std::vector<std::function<void()>> refreshers_ ABSL_GUARDED_BY(scrape_mutex_);
  absl::flat_hash_map<std::string, std::vector<prometheus::Gauge*>> replaceable_;
  absl::flat_hash_map<absl::StatusCode, prometheus::Counter*> rpc_failures_;  // Constant.
  absl::Mutex rpc_mutex_;
  absl::flat_hash_map<std::pair<std::string_view, absl::StatusCode>, Rpc> rpcs_
      ABSL_GUARDED_BY(rpc_mutex_);

 public:
  prometheus::Counter& operations;
  prometheus::Counter& tokens;
  prometheus::Counter& stalls;
  prometheus::Counter& plan_steps;
  prometheus::Counter& failed_plans;
  prometheus::Histogram& queue_seconds;
  prometheus::Histogram& device_seconds;
  prometheus::Histogram& plan_step_seconds;
  prometheus::Histogram& step_seconds;
};

}  // namespace attnprep::service

#endif  // ATTNPREP_SERVICE_METRICS_H_
