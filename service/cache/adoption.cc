// The part of CacheStore that makes durable caches, and takes them over from an earlier service.
#include <utility>

#include "absl/log/log.h"
#include "absl/status/status_macros.h"
#include "absl/strings/str_format.h"
#include "attnprep/v1/durable.pb.h"
#include "base/text.h"
#include "runtime/slab_header.h"
#include "service/cache/cache.h"
#include "service/cache/differences.h"
#include "service/model/config.h"

namespace attnprep::service {
namespace {

// What gives the slab's bytes their meaning.
v1::Cache Placement(const SlabLayout& layout) {
  v1::Cache placement;
  v1::CacheInfo& info = *placement.mutable_info();
  info.set_bytes(layout.info.bytes());
  info.set_layout_version(layout.info.layout_version());
  info.set_header_offset(layout.info.header_offset());
  *info.mutable_layout() = layout.info.layout();
  if (layout.info.has_model()) {
    *info.mutable_model()->mutable_config() = StoredPart(layout.info.model().config());
    *info.mutable_model()->mutable_pools() = layout.info.model().pools();
  }
  placement.mutable_tensors()->insert(layout.tensors.begin(), layout.tensors.end());
  return placement;
}

absl::StatusOr<v1::DurableCache> ReadDescription(KeptCache& kept) {
  ABSL_RETURN_IF_ERROR(kept.problem());
  ABSL_ASSIGN_OR_RETURN(const auto records, kept.journal(KeptCache::Section::kCache).Read());
  v1::DurableCache description;
  if (records.size() == 1 && description.ParseFromString(records[0]) &&
      description.request().name() == kept.name()) {
    return description;
  }
  return absl::DataLossError("its description is damaged");
}

absl::Status CheckKeptVersion(uint32_t version) {
  if (version == runtime::kLayoutVersion) return absl::OkStatus();
  return absl::FailedPreconditionError(absl::StrFormat(
      "it has layout version %d, but this release has %d", version, runtime::kLayoutVersion));
}

}  // namespace

absl::StatusOr<v1::CreateCacheRequest> RequestOf(KeptCache& kept) {
  ABSL_ASSIGN_OR_RETURN(const v1::DurableCache description, ReadDescription(kept));
  return description.request();
}

absl::StatusOr<std::shared_ptr<Cache>> CacheStore::MakeDurable(
    const v1::CreateCacheRequest& request, SlabLayout layout) {
  ABSL_ASSIGN_OR_RETURN(auto memory, allocator_.AllocateDurable(layout.info.bytes()));
  ABSL_ASSIGN_OR_RETURN(auto kept, durable_->Add(request.name(), memory->descriptor()));
  v1::DurableCache description;
  *description.mutable_request() = request;
  description.mutable_request()->clear_connection();
  *description.mutable_device() = allocator_.device();
  description.set_allocated_bytes(memory->bytes().size());
  *description.mutable_layout() = Placement(layout);
  if (!kept->journal(KeptCache::Section::kCache).Reset(description.SerializeAsString())) {
    return absl::InvalidArgumentError("the cache's description is too large to be kept");
  }
  return std::make_shared<Cache>(std::move(layout), std::move(memory), std::move(kept));
}

void CacheStore::Adopt(DurableStore& store, const DurableStore::Caches& found) {
  durable_ = &store;
  for (const std::shared_ptr<KeptCache>& kept : found) {
    absl::StatusOr<std::shared_ptr<Cache>> cache = AdoptOne(kept);
    if (!cache.ok()) {
      Refuse(kept, cache.status());
      continue;
    }
    LOG(INFO) << "Found cache " << Quoted(kept->name()) << " of " << (*cache)->slab().size()
              << " bytes with the keeper";
    const absl::MutexLock lock(mutex_);
    caches_[kept->name()] = *std::move(cache);
  }
}

void CacheStore::Refuse(const std::shared_ptr<KeptCache>& kept, const absl::Status& why) {
  LOG(WARNING) << "Cannot adopt cache " << Quoted(kept->name())
               << ", which stays with the keeper: " << why.message();
  const absl::MutexLock lock(mutex_);
  caches_.erase(kept->name());
  refused_[kept->name()] = {kept, std::string(why.message())};
}

absl::StatusOr<std::shared_ptr<Cache>> CacheStore::AdoptOne(
    const std::shared_ptr<KeptCache>& kept) {
  ABSL_ASSIGN_OR_RETURN(const v1::DurableCache description, ReadDescription(*kept));
  ABSL_RETURN_IF_ERROR(CheckKeptVersion(description.layout().info().layout_version()));
  const v1::DeviceInfo& device = description.device();
  if (device.kind() != allocator_.device().kind() ||
      device.gpu_uuid() != allocator_.device().gpu_uuid()) {
    return absl::FailedPreconditionError(
        absl::StrFormat("it is on another device: %s %s", device.name(), device.gpu_uuid()));
  }
  ABSL_ASSIGN_OR_RETURN(SlabLayout layout, LayOutCache(description.request()));
  const std::string differences = Differences(description.layout(), Placement(layout));
  if (!differences.empty()) {
    return absl::FailedPreconditionError("this release lays it out otherwise:\n" + differences);
  }
  if (description.allocated_bytes() < layout.info.bytes()) {
    return absl::DataLossError("its memory is smaller than its layout");
  }
  ABSL_ASSIGN_OR_RETURN(auto memory,
                        allocator_.MapDurable(kept->slab(), description.allocated_bytes()));
  runtime::SlabHeader header;
  ABSL_RETURN_IF_ERROR(scheduler_.stream().Copy(
      &header, memory->bytes().data() + layout.info.header_offset(), sizeof(header)));
  ABSL_RETURN_IF_ERROR(scheduler_.stream().Synchronize());
  ABSL_RETURN_IF_ERROR(Prefixed("by its header, ", CheckKeptVersion(header.layout_version)));

  auto cache = std::make_shared<Cache>(std::move(layout), std::move(memory), kept);
  cache->adopted_ = true;
  cache->reported_ = header.counters;
  return cache;
}

std::map<std::string, std::string> CacheStore::Refused() const {
  const absl::MutexLock lock(mutex_);
  std::map<std::string, std::string> reasons;
  for (const auto& [name, refusal] : refused_) reasons[name] = refusal.why;
  return reasons;
}

}  // namespace attnprep::service
