#include "service/sequences/sequence_store.h"

#include <utility>

#include "absl/status/status_macros.h"
#include "absl/strings/str_cat.h"
#include "base/text.h"

namespace attnprep::service {

SequenceStore::SequenceStore(Core& core) : core_(core), steps_(core.metrics()) {}

absl::StatusOr<std::unique_ptr<SequenceStore>> SequenceStore::Create(Core& core) {
  std::unique_ptr<SequenceStore> store(new SequenceStore(core));
  ABSL_ASSIGN_OR_RETURN(store->stream_, core.device().NewStream());
  for (const std::shared_ptr<Cache>& cache : core.caches().List()) {
    const absl::Status status = store->Open(cache).status();
    if (absl::IsDataLoss(status)) {
      core.caches().Refuse(cache->kept(), status);
    } else {
      ABSL_RETURN_IF_ERROR(status);
    }
  }
  return store;
}

void SequenceStore::Checkpoint() {
  for (const std::shared_ptr<Cache>& cache : core_.caches().List()) {
    const absl::StatusOr<Handle> handle = Open(cache);
    if (handle.ok() && handle->managed() != nullptr) handle->managed()->Checkpoint();
  }
}

absl::StatusOr<SequenceStore::Handle> SequenceStore::Open(std::shared_ptr<Cache> cache) {
  const absl::MutexLock lock(mutex_);
  if (const auto it = states_.find(cache); it != states_.end()) {
    return Handle{std::move(cache), it->second};
  }
  std::erase_if(states_, [](const auto& entry) { return entry.first.expired(); });
  std::unique_ptr<ManagedCache> managed;
  if (cache->model() != nullptr && cache->model()->spec().managed()) {
    ABSL_ASSIGN_OR_RETURN(managed, ManagedCache::Create(*cache, *stream_, steps_));
  }
  auto state = std::make_shared<State>(*cache, *stream_, std::move(managed));
  ABSL_RETURN_IF_ERROR(state->weights.Adopt());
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

}  // namespace attnprep::service
