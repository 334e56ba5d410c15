#include "service/prefixes/directory_store.h"

#include <algorithm>
#include <utility>

#include "absl/status/status_macros.h"
#include "absl/strings/str_format.h"
#include "base/text.h"
#include "service/prefixes/managed_directory.h"

namespace attnprep::service {
namespace {

void CatchUp(prometheus::Counter& counter, uint64_t& reported, uint64_t now) {
  const uint64_t before = std::exchange(reported, now);
  if (now > before) counter.Increment(now - before);
}

}  // namespace

DirectoryStore::DirectoryStore(Core& core, SequenceStore& sequences)
    : core_(core),
      sequences_(sequences),
      published_(core.metrics().Gauge("prefix_blocks", "Blocks whose prefixes outlive an engine.")),
      adopted_(core.metrics().Counter("prefix_blocks_adopted_total",
                                      "Blocks that engines found at their starts.")),
      reused_(core.metrics().Counter("prefix_blocks_reused_total",
                                     "Adopted blocks that a request then used.")) {
  for (const std::shared_ptr<Cache>& cache : core.caches().List()) {
    Directory directory(cache->name(), cache->kept());
    const v1::DirectoryInfo info = directory.Info();
    if (info.blocks() == 0) continue;
    entries_.emplace(cache->name(),
                     Entry{cache, std::move(directory), info.adopted(), info.reused()});
  }
  CountLookups({}, core.metrics());
  core.metrics().OnScrape([this] { List(); });
}

absl::StatusOr<v1::OpenDirectoryResponse> DirectoryStore::Open(
    Connection& connection, const v1::OpenDirectoryRequest& request) {
  const absl::MutexLock lock(mutex_);
  ABSL_ASSIGN_OR_RETURN(const std::shared_ptr<Cache> cache, core_.caches().Find(request.cache()));
  if (cache->model() != nullptr && cache->model()->spec().managed()) {
    return absl::FailedPreconditionError(absl::StrFormat(
        "cache %s is managed, so its blocks are not an engine's", Quoted(cache->name())));
  }
  Refresh();
  if (!entries_.contains(cache->name())) {
    entries_.emplace(cache->name(), Entry{cache, Directory(cache->name(), cache->kept())});
  }
  Entry& entry = entries_.at(cache->name());
  ABSL_ASSIGN_OR_RETURN(auto hold, entry.directory.Join(request, connection.client_name()));
  ABSL_ASSIGN_OR_RETURN(const uint64_t id,
                        connection.Add(Connection::Kind::kOther, std::move(hold)));
  v1::OpenDirectoryResponse response;
  response.set_id(id);
  response.set_durable(cache->kept() != nullptr);
  response.set_shm_name(entry.directory.shm_name());
  *response.mutable_info() = entry.directory.Info();
  // They are 0 again if it was emptied.
  CatchUp(adopted_, entry.adopted, response.info().adopted());
  CatchUp(reused_, entry.reused, response.info().reused());
  return response;
}

std::vector<v1::DirectoryInfo> DirectoryStore::List() {
  const absl::MutexLock lock(mutex_);
  return Refresh();
}

absl::Status DirectoryStore::Clear(const std::string& cache) {
  ABSL_ASSIGN_OR_RETURN(const SequenceStore::Handle handle, sequences_.Open(cache));
  if (handle.managed() != nullptr) {
    handle.managed()->WithTable([](SequenceTable& table) { table.ForgetPrefixes(); });
  }
  const absl::MutexLock lock(mutex_);
  if (const auto found = entries_.find(cache); found != entries_.end()) {
    found->second.directory.Clear();
  }
  return absl::OkStatus();
}

absl::StatusOr<std::vector<PrefixRecord>> DirectoryStore::Read(const std::string& cache) {
  ABSL_ASSIGN_OR_RETURN(const SequenceStore::Handle handle, sequences_.Open(cache));
  if (handle.managed() != nullptr) return ManagedRecords(handle);
  const absl::MutexLock lock(mutex_);
  const auto found = entries_.find(cache);
  const bool has_one = found != entries_.end() && found->second.cache.lock() == handle.cache;
  return has_one ? found->second.directory.Copy() : std::vector<PrefixRecord>();
}

std::vector<v1::DirectoryInfo> DirectoryStore::Refresh() {
  std::vector<v1::DirectoryInfo> infos;
  uint64_t published = 0;
  for (auto at = entries_.begin(); at != entries_.end();) {
    auto& [name, entry] = *at;
    v1::DirectoryInfo info = entry.directory.Info();
    CatchUp(adopted_, entry.adopted, info.adopted());
    CatchUp(reused_, entry.reused, info.reused());
    if (const auto cache = core_.caches().Find(name); !cache.ok() || *cache != entry.cache.lock()) {
      at = entries_.erase(at);
      continue;
    }
    published += info.published();
    infos.push_back(std::move(info));
    ++at;
  }
  for (const std::shared_ptr<Cache>& cache : core_.caches().List()) {
    const absl::StatusOr<SequenceStore::Handle> handle = sequences_.Open(cache);
    if (!handle.ok() || handle->managed() == nullptr) continue;
    v1::DirectoryInfo info = ManagedInfo(*handle, core_.metrics());
    published += info.published();
    if (info.published() > 0) infos.push_back(std::move(info));
  }
  std::ranges::sort(infos, {}, &v1::DirectoryInfo::cache);
  published_.Set(published);
  return infos;
}

}  // namespace attnprep::service
