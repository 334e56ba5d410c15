#include "service/sequences/status.h"

#include <functional>
#include <utility>
#include <vector>

#include "absl/status/status_macros.h"

namespace attnprep::service {
namespace {

void SetGauges(Core& core, SequenceStore& store) {
  const absl::StatusOr<v1::GetStatusResponse> status = ReportStatus(core, store);
  if (!status.ok()) return;
  const auto set = [&](std::string_view name, const std::string& help, const auto& figure) {
    double sum = 0;
    for (const v1::CacheStatus& cache : status->caches()) {
      if (cache.managed()) sum += std::invoke(figure, cache);
    }
    core.metrics().Gauge(name, help).Set(sum);
  };
  set("sequences", "Sequences of managed caches.", &v1::CacheStatus::sequences);
  set("sequence_tokens", "Their committed tokens.", &v1::CacheStatus::tokens);
  set("sequence_checkpoints", "Their pinned checkpoints.", &v1::CacheStatus::checkpoints);
  set("uncommitted_steps", "Steps that are scheduled and not committed.",
      &v1::CacheStatus::uncommitted_steps);
  std::vector<std::pair<prometheus::Labels, double>> pages, used, cached;
  for (const v1::CacheStatus& cache : status->caches()) {
    if (!cache.managed()) continue;
    for (const v1::PoolStatus& pool : cache.pools()) {
      const prometheus::Labels labels = {{"cache", cache.name()}, {"pool", pool.name()}};
      pages.emplace_back(labels, pool.pages());
      used.emplace_back(labels, pool.used_pages());
      cached.emplace_back(labels, pool.cached_pages());
    }
  }
  core.metrics().SetGauges("pool_pages", "Pages that managed caches can hand out.", pages);
  core.metrics().SetGauges("pool_used_pages", "Those that are in use.", used);
  core.metrics().SetGauges("pool_cached_pages", "Those that only hold prefixes.", cached);
}

}  // namespace

absl::StatusOr<v1::GetStatusResponse> ReportStatus(Core& core, SequenceStore& store) {
  v1::GetStatusResponse response;
  for (const std::shared_ptr<Cache>& cache : core.caches().List()) {
    v1::CacheStatus& status = *response.add_caches();
    status.set_name(cache->name());
    status.set_bytes(cache->slab().size());
    if (cache->model() == nullptr) continue;
    status.set_model_type(cache->model()->config().model_type());
    for (const v1::Pool& pool : cache->model()->pools()) {
      v1::PoolStatus& use = *status.add_pools();
      use.set_name(pool.name());
      use.set_pages(pool.pages());
      use.set_page_bytes(pool.page_bytes());
    }
    ABSL_ASSIGN_OR_RETURN(const SequenceStore::Handle handle, store.Open(cache));
    if (handle.managed() == nullptr) continue;
    handle.managed()->WithTable([&](const SequenceTable& table) { table.Report(status); });
  }
  for (const std::shared_ptr<Connection>& connection : core.connections().List()) {
    v1::ConnectionStatus& status = *response.add_connections();
    status.set_client_name(connection->client_name());
    for (int kind = 0; kind <= static_cast<int>(Connection::Kind::kOther); ++kind) {
      status.set_ids(status.ids() + connection->Count(static_cast<Connection::Kind>(kind)));
    }
  }
  return response;
}

void ExportStatusGauges(Core& core, SequenceStore& store) {
  core.metrics().OnScrape([&core, &store] { SetGauges(core, store); });
}

}  // namespace attnprep::service
