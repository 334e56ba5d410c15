#include "service/sequences/sequence_store.h"

#include <utility>

#include "absl/status/status_macros.h"
#include "absl/strings/str_cat.h"
#include "runtime/text.h"

namespace attnprep::service {
namespace {

prometheus::Counter& TransferCounter(Metrics& metrics, const std::string& direction) {
  return metrics.Counter("transfer_bytes_total", "Bytes of complete exports and imports.",
                         {{"direction", direction}});
}

}  // namespace

SequenceStore::State::State(const Cache& cache, runtime::Stream& stream)
    : arrivals(cache.model() != nullptr ? cache.model()->layers().rbegin()->index() : 0),
      weights(cache, stream, [this] {
        return managed != nullptr &&
               managed->WithTable([](const SequenceTable& table) { return table.HasTokens(); });
      }) {}

SequenceStore::SequenceStore(Core& core)
    : core_(core),
      steps_(core.metrics()),
      transferred_{TransferCounter(core.metrics(), "export"),
                   TransferCounter(core.metrics(), "import")} {}

absl::StatusOr<std::unique_ptr<SequenceStore>> SequenceStore::Create(Core& core) {
  std::unique_ptr<SequenceStore> store(new SequenceStore(core));
  ABSL_ASSIGN_OR_RETURN(store->stream_, core.device().NewStream());
  ABSL_ASSIGN_OR_RETURN(store->mover_,
                        PageMover::Create(core.device(), core.scheduler().context()));
  core.metrics().OnScrape([store = store.get()] { store->ExportGauges(); });
  return store;
}

absl::StatusOr<SequenceStore::Handle> SequenceStore::Open(std::shared_ptr<Cache> cache) {
  const absl::MutexLock lock(mutex_);
  if (const auto it = states_.find(cache); it != states_.end()) {
    return Handle{std::move(cache), it->second};
  }
  std::erase_if(states_, [](const auto& entry) { return entry.first.expired(); });
  auto state = std::make_shared<State>(*cache, *stream_);
  if (cache->model() != nullptr && cache->model()->spec().managed()) {
    ABSL_ASSIGN_OR_RETURN(state->managed, ManagedCache::Create(*cache, *stream_, steps_));
  }
  states_.emplace(cache, state);
  return Handle{std::move(cache), std::move(state)};
}

absl::StatusOr<SequenceStore::Handle> SequenceStore::Open(const std::string& cache) {
  ABSL_ASSIGN_OR_RETURN(std::shared_ptr<Cache> found, core_.caches().Find(cache));
  return Open(std::move(found));
}

absl::StatusOr<SequenceStore::Handle> SequenceStore::OpenManaged(const std::string& cache) {
  ABSL_ASSIGN_OR_RETURN(Handle handle, Open(cache));
  if (handle.managed() != nullptr) return handle;
  return absl::FailedPreconditionError(
      absl::StrCat("cache ", Quoted(cache),
                   " has no sequences, as its engine hands out its pages; "
                   "create a cache from a model with `managed` set"));
}

absl::Status SequenceStore::Delete(const std::string& cache) {
  ABSL_RETURN_IF_ERROR(core_.caches().Delete(cache));
  if (copies_ != nullptr) copies_->CacheDeleted(cache);
  return absl::OkStatus();
}

absl::Status SequenceStore::CheckWrite(std::span<const std::byte> to, std::string_view data) {
  for (const std::shared_ptr<Cache>& cache : core_.caches().List()) {
    const std::span<const std::byte> slab = cache->slab();
    if (to.data() < slab.data() || to.data() >= slab.data() + slab.size()) continue;
    ABSL_ASSIGN_OR_RETURN(const Handle handle, Open(cache));
    return handle.state->weights.CheckWrite(to, data);
  }
  return absl::OkStatus();
}

absl::StatusOr<v1::GetStatusResponse> SequenceStore::Report() {
  v1::GetStatusResponse response;
  for (const std::shared_ptr<Cache>& cache : core_.caches().List()) {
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
    ABSL_ASSIGN_OR_RETURN(const Handle handle, Open(cache));
    if (handle.managed() == nullptr) continue;
    handle.managed()->WithTable([&](const SequenceTable& table) { table.Report(status); });
  }
  for (const std::shared_ptr<Connection>& connection : core_.connections().List()) {
    v1::ConnectionStatus& status = *response.add_connections();
    status.set_client_name(connection->client_name());
    for (int kind = 0; kind <= static_cast<int>(Connection::Kind::kOther); ++kind) {
      status.set_ids(status.ids() + connection->Count(static_cast<Connection::Kind>(kind)));
    }
  }
  return response;
}

// Sums over the managed caches, since clients choose their names.
void SequenceStore::ExportGauges() {
  const absl::StatusOr<v1::GetStatusResponse> status = Report();
  if (!status.ok()) return;
  const auto set = [&](std::string_view name, const std::string& help, const auto& figure,
                       const prometheus::Labels& labels = {}) {
    double sum = 0;
    for (const v1::CacheStatus& cache : status->caches()) {
      if (cache.managed()) sum += std::invoke(figure, cache);
    }
    core_.metrics().Gauge(name, help, labels).Set(sum);
  };
  set("sequences", "Sequences of managed caches.", &v1::CacheStatus::sequences);
  set("sequence_tokens", "Their committed tokens.", &v1::CacheStatus::tokens);
  set("sequence_checkpoints", "Their pinned checkpoints.", &v1::CacheStatus::checkpoints);
  set("uncommitted_steps", "Steps that are scheduled and not committed.",
      &v1::CacheStatus::uncommitted_steps);
  for (const std::string pool : {"context", "window", "state4", "state128"}) {
    const auto of_pool = [&](uint32_t (v1::PoolStatus::*figure)() const) {
      return [&, figure](const v1::CacheStatus& cache) {
        const auto it = std::ranges::find(cache.pools(), pool, &v1::PoolStatus::name);
        return it == cache.pools().end() ? 0 : ((*it).*figure)();
      };
    };
    set("pool_pages", "Pages that managed caches can hand out.", of_pool(&v1::PoolStatus::pages),
        {{"pool", pool}});
    set("pool_used_pages", "Those that are in use.", of_pool(&v1::PoolStatus::used_pages),
        {{"pool", pool}});
  }
}

}  // namespace attnprep::service
