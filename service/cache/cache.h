// Named caches, which outlive connections.
#ifndef ATTNPREP_SERVICE_CACHE_CACHE_H_
#define ATTNPREP_SERVICE_CACHE_CACHE_H_

#include <atomic>
#include <cstdint>
#include <map>
#include <memory>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "absl/container/flat_hash_map.h"
#include "absl/functional/function_ref.h"
#include "absl/status/statusor.h"
#include "absl/synchronization/mutex.h"
#include "attnprep/v1/cache.pb.h"
#include "attnprep/v1/service.pb.h"
#include "kernels/common/context.h"
#include "runtime/ops/bound_views.h"
#include "service/cache/slab_layout.h"
#include "service/durable/durable_store.h"
#include "service/scheduler/allocator.h"
#include "service/scheduler/resource.h"
#include "service/scheduler/scheduler.h"

namespace attnprep::service {

// Where a request puts everything, with the cache's name.
absl::StatusOr<SlabLayout> LayOutCache(const v1::CreateCacheRequest& request);
// What made a cache that an earlier service left.
absl::StatusOr<v1::CreateCacheRequest> RequestOf(KeptCache& kept);

// A slab and its layout. Neither ever changes or moves. Thread-safe.
class Cache {
 public:
  Cache(SlabLayout layout, std::shared_ptr<runtime::Memory> memory,
        std::shared_ptr<KeptCache> kept = nullptr);

  const std::string& name() const { return layout_.info.name(); }
  const v1::CacheLayout& layout() const { return layout_.info.layout(); }
  std::span<std::byte> slab() const { return memory_->bytes().first(layout_.info.bytes()); }
  v1::MemoryHandle handle() const;
  // Null unless it is durable.
  const std::shared_ptr<KeptCache>& kept() const { return kept_; }
  // An earlier service made it.
  bool adopted() const { return adopted_; }
  // Without a region.
  const std::map<std::string, v1::Tensor>& tensors() const { return layout_.tensors; }
  // Null for an explicit layout.
  const v1::Model* model() const {
    return layout_.info.has_model() ? &layout_.info.model() : nullptr;
  }
  // What makes such a model again.
  const v1::ModelSpec& source() const { return layout_.source; }
  const runtime::BoundViews& views() const { return views_; }
  // Null if there is none.
  const v1::View* FindView(std::string_view name) const;

  uint32_t open_count() const { return open_count_; }
  // How often it has been opened. Whoever does so can write to its weights.
  uint64_t times_opened() const { return times_opened_; }

  v1::CacheInfo Info() const;
  // As a client that has opened it under `id` sees it.
  v1::Cache Describe(uint64_t id) const;

 private:
  friend class CacheStore;
  friend class OpenCache;

  const SlabLayout layout_;
  const std::shared_ptr<runtime::Memory> memory_;
  const std::shared_ptr<KeptCache> kept_;
  bool adopted_ = false;
  runtime::BoundViews views_;
  std::atomic<uint32_t> open_count_ = 0;
  std::atomic<uint64_t> times_opened_ = 0;
  kernels::Counters reported_ = {};  // Guarded by the store's faults_mutex_.
};

// A connection's reference to a cache.
class OpenCache final : public Resource {
 public:
  explicit OpenCache(std::shared_ptr<Cache> cache) : cache_(std::move(cache)) {
    ++cache_->open_count_;
    ++cache_->times_opened_;
  }
  ~OpenCache() override { --cache_->open_count_; }

  std::span<std::byte> bytes() const override { return cache_->slab(); }
  const std::shared_ptr<Cache>& cache() const { return cache_; }

 private:
  const std::shared_ptr<Cache> cache_;
};

// Thread-safe.
class CacheStore {
 public:
  using Opener = absl::FunctionRef<absl::Status(const std::shared_ptr<Cache>&)>;

  CacheStore(const Options& options, Allocator& allocator, Scheduler& scheduler, Arena& staging,
             uint64_t workspace_bytes, Metrics& metrics);

  // Makes all caches durable from now on, and takes over those that earlier services left. One that
  // fails a check is refused and left as it is. Call it first. `store` must outlive this.
  void Adopt(DurableStore& store, const DurableStore::Caches& found);
  // For one of those.
  void Refuse(const std::shared_ptr<KeptCache>& kept, const absl::Status& why);
  // The reasons, by name. Such a cache can only be deleted.
  std::map<std::string, std::string> Refused() const;
  bool keeper_connected() const { return durable_ != nullptr && durable_->keeper_connected(); }

  // Gives `open` the cache, with its RoPE tables built, and returns whether it is new. Others can
  // find a new cache only once `open` has succeeded, so a failure has nothing to take back.
  absl::StatusOr<bool> Create(const v1::CreateCacheRequest& request, Opener open);
  absl::StatusOr<std::shared_ptr<Cache>> Find(const std::string& name) const;
  std::vector<std::shared_ptr<Cache>> List() const;
  absl::Status Delete(const std::string& name);

 private:
  struct Refusal {
    std::shared_ptr<KeptCache> kept;
    std::string why;
  };

  absl::StatusOr<std::shared_ptr<Cache>> Make(const v1::CreateCacheRequest& request,
                                              SlabLayout layout);
  absl::StatusOr<std::shared_ptr<Cache>> MakeDurable(const v1::CreateCacheRequest& request,
                                                     SlabLayout layout);
  absl::StatusOr<std::shared_ptr<Cache>> AdoptOne(const std::shared_ptr<KeptCache>& kept);
  absl::Status CheckWorkspace(const v1::CacheInfo& info) const;
  absl::Status Initialize(const Cache& cache);
  // Adds what the kernels have counted since the last time, here and in clients, to the metrics.
  void ReportFaults();

  const Options& options_;
  Allocator& allocator_;
  Scheduler& scheduler_;
  Arena& staging_;
  const uint64_t workspace_bytes_;
  DurableStore* durable_ = nullptr;
  std::vector<prometheus::Counter*> faults_;  // By kernels::Fault.
  absl::Mutex create_mutex_;                  // One creation at a time; lookups go on meanwhile.
  absl::Mutex faults_mutex_;
  kernels::Counters reported_ ABSL_GUARDED_BY(faults_mutex_) = {};
  mutable absl::Mutex mutex_;
  std::map<std::string, std::shared_ptr<Cache>> caches_ ABSL_GUARDED_BY(mutex_);
  std::map<std::string, Refusal> refused_ ABSL_GUARDED_BY(mutex_);
  std::vector<std::weak_ptr<Cache>> deleted_ ABSL_GUARDED_BY(mutex_);  // Some may still be open.
};

}  // namespace attnprep::service

#endif  // ATTNPREP_SERVICE_CACHE_CACHE_H_
