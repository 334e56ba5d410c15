#include "service/metrics.h"

#include "absl/strings/str_cat.h"

namespace attnprep::service {
namespace {

template <typename Builder>
auto& Family(Builder builder, prometheus::Registry& registry, std::string_view name,
             const std::string& help) {
  return builder.Name(absl::StrCat("attnprep_", name)).Help(help).Register(registry);
}

}  // namespace

Metrics::Metrics()
    : operations(Counter("operations_total", "Operations accepted.")),
      tokens(Counter("tokens_total", "Tokens that were stored, each counted once.")),
      stalls(Counter("stalls_total", "Connections and plans aborted for keeping work waiting.")),
      plan_steps(Counter("plan_steps_total", "Plan steps started.")),
      failed_plans(Counter("plan_failures_total", "Times that either side aborted a plan.")),
      queue_seconds(Seconds("queue_seconds", "From submitting work to its start. Sampled.")),
      device_seconds(Seconds("device_seconds", "From the start of work to its end. Sampled.")),
      plan_step_seconds(
          Seconds("plan_step_seconds", "From a plan step's start to its end. Sampled.")),
      step_seconds(Seconds("step_seconds", "From an engine's step being scheduled to its end.")) {
  // A series that appears only with its first failures would show them as a rate of 0.
  for (int number = 1; number <= static_cast<int>(absl::StatusCode::kUnauthenticated); ++number) {
    const auto code = static_cast<absl::StatusCode>(number);
    rpc_failures_[code] = &Counter("rpc_failures_total", "RPCs that failed.",
                                   {{"code", absl::StatusCodeToString(code)}});
  }
}

prometheus::Counter& Metrics::Counter(std::string_view name, const std::string& help,
                                      const prometheus::Labels& labels) {
  return Family(prometheus::BuildCounter(), registry_, name, help).Add(labels);
}

prometheus::Gauge& Metrics::Gauge(std::string_view name, const std::string& help,
                                  const prometheus::Labels& labels) {
  return Family(prometheus::BuildGauge(), registry_, name, help).Add(labels);
}

prometheus::Histogram& Metrics::Seconds(std::string_view name, const std::string& help,
                                        const prometheus::Labels& labels) {
  const prometheus::Histogram::BucketBoundaries bounds = {5e-6, 1e-5, 2e-5, 5e-5, 1e-4, 2e-4, 5e-4,
                                                          1e-3, 2e-3, 5e-3, 0.01, 0.02, 0.05, 0.1,
                                                          0.2,  0.5,  1,    2,    5,    10};
  return Family(prometheus::BuildHistogram(), registry_, name, help).Add(labels, bounds);
}

void Metrics::OnScrape(std::function<void()> refresh) {
  const absl::MutexLock lock(scrape_mutex_);
  refreshers_.push_back(std::move(refresh));
}

void Metrics::SetGauges(std::string_view name, const std::string& help,
                        const std::vector<std::pair<prometheus::Labels, double>>& series) {
  auto& family = Family(prometheus::BuildGauge(), registry_, name, help);
  std::vector<prometheus::Gauge*>& gauges = replaceable_[name];
  for (prometheus::Gauge* gauge : std::exchange(gauges, {})) family.Remove(gauge);
  for (const auto& [labels, value] : series) gauges.emplace_back(&family.Add(labels))->Set(value);
}

void Metrics::CountStep(uint64_t step_tokens, absl::Duration time) {
  tokens.Increment(static_cast<double>(step_tokens));
  step_seconds.Observe(absl::ToDoubleSeconds(time));
}

void Metrics::CountRpc(std::string_view method, absl::StatusCode code, absl::Duration time) {
  if (const auto it = rpc_failures_.find(code); it != rpc_failures_.end()) it->second->Increment();
  const absl::MutexLock lock(rpc_mutex_);
  Rpc& rpc = rpcs_[{method, code}];
  if (rpc.count == nullptr) {
    rpc.count =
        &Counter("rpcs_total", "RPCs answered.",
                 {{"method", std::string(method)}, {"code", absl::StatusCodeToString(code)}});
    rpc.seconds =
        &Seconds("rpc_seconds", "Time in an RPC's handler.", {{"method", std::string(method)}});
  }
  rpc.count->Increment();
  rpc.seconds->Observe(absl::ToDoubleSeconds(time));
}

std::vector<prometheus::MetricFamily> Metrics::Collect() const {
  const absl::MutexLock lock(scrape_mutex_);
  for (const auto& refresh : refreshers_) refresh();
  return registry_.Collect();
}

}  // namespace attnprep::service
