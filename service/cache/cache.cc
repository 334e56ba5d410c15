#include "service/cache/cache.h"

#include <cstddef>
#include <utility>

#include "absl/cleanup/cleanup.h"
#include "absl/log/log.h"
#include "absl/status/status_macros.h"
#include "absl/strings/str_format.h"
#include "attnprep/v1/operations.pb.h"
#include "base/round.h"
#include "base/text.h"
#include "runtime/ops/compile.h"
#include "runtime/slab_header.h"
#include "runtime/tensor.h"
#include "service/cache/differences.h"
#include "service/model/budget.h"
#include "service/model/model.h"

namespace attnprep::service {
namespace {

// Enough to build a table in place: every region is the slab.
class SlabResolver final : public runtime::Resolver {
 public:
  explicit SlabResolver(std::span<std::byte> slab) : slab_(slab) {}

  absl::StatusOr<std::span<std::byte>> Region(uint64_t) override { return slab_; }
  absl::StatusOr<BoundView> View(const v1::ViewRef&) override { return Unneeded(); }
  absl::StatusOr<std::byte*> Upload(std::string_view) override { return Unneeded(); }
  absl::StatusOr<Allocation> Lease(uint64_t) override { return Unneeded(); }
  absl::StatusOr<std::byte*> Scratch(uint64_t) override { return Unneeded(); }

 private:
  static absl::Status Unneeded() { return absl::InternalError("a table needs only its slab"); }

  std::span<std::byte> slab_;
};

// All that decides a cache: of a model only its spec and config, from which the rest follows.
v1::CacheInfo Identity(const v1::CacheInfo& info) {
  v1::CacheInfo identity;
  if (info.has_model()) {
    *identity.mutable_model()->mutable_spec() = info.model().spec();
    *identity.mutable_model()->mutable_config() = info.model().config();
  } else {
    *identity.mutable_layout() = info.layout();
  }
  return identity;
}

absl::Status CheckSame(const v1::CacheInfo& existing, const v1::CacheInfo& wanted) {
  const std::string differences = Differences(Identity(existing), Identity(wanted));
  if (differences.empty()) return absl::OkStatus();
  return absl::FailedPreconditionError(
      absl::StrFormat("cache %s exists with another layout; delete it, or use another name. From "
                      "it to this one:\n%s",
                      Quoted(existing.name()), differences));
}

absl::StatusOr<SlabLayout> LayOutUnnamed(const v1::CreateCacheRequest& request) {
  if (request.has_layout()) {
    absl::StatusOr<SlabLayout> layout = LayOutSlab(request.layout());
    ABSL_RETURN_IF_ERROR(Prefixed("layout.", layout.status()));
    return layout;
  }
  if (!request.has_model()) return absl::InvalidArgumentError("layout is missing, and so is model");
  absl::StatusOr<ModelLayout> model = LayOutModel(request.model());
  ABSL_RETURN_IF_ERROR(Prefixed("model.", model.status()));
  ABSL_ASSIGN_OR_RETURN(SlabLayout layout, LayOutSlab(model->cache, model->model.spec().managed()));
  *layout.info.mutable_model() = std::move(model->model);
  layout.source = request.model();
  return layout;
}

}  // namespace

absl::StatusOr<SlabLayout> LayOutCache(const v1::CreateCacheRequest& request) {
  ABSL_ASSIGN_OR_RETURN(SlabLayout layout, LayOutUnnamed(request));
  ABSL_RETURN_IF_ERROR(CheckName(request.name()));
  layout.info.set_name(request.name());
  return layout;
}

Cache::Cache(SlabLayout layout, std::shared_ptr<runtime::Memory> memory,
             std::shared_ptr<KeptCache> kept)
    : layout_(std::move(layout)), memory_(std::move(memory)), kept_(std::move(kept)) {
  views_ = runtime::BindViews(this->layout().views(), tensors(), slab(),
                              layout_.info.model().spec().managed());
}

v1::MemoryHandle Cache::handle() const {
  if (kept_ == nullptr) return memory_->handle();
  v1::MemoryHandle handle;
  handle.mutable_durable()->set_name(kept_->slab_name());
  handle.mutable_durable()->set_bytes(memory_->bytes().size());
  return handle;
}

const v1::View* Cache::FindView(std::string_view name) const {
  const auto found = views_.find(name);
  return found == views_.end() ? nullptr : found->second.view;
}

v1::CacheInfo Cache::Info() const {
  v1::CacheInfo info = layout_.info;
  info.set_open_count(open_count_);
  info.set_durable(kept_ != nullptr);
  return info;
}

v1::Cache Cache::Describe(uint64_t id) const {
  v1::Cache cache;
  cache.mutable_region()->set_id(id);
  cache.mutable_region()->set_bytes(slab().size());
  *cache.mutable_region()->mutable_handle() = handle();
  *cache.mutable_info() = Info();
  for (const auto& [name, tensor] : layout_.tensors) {
    ((*cache.mutable_tensors())[name] = tensor).set_region(id);
  }
  for (const v1::View& view : layout().views()) {
    ((*cache.mutable_pages())[view.name()] = PagesTensor(view)).set_region(id);
  }
  return cache;
}

CacheStore::CacheStore(const Options& options, Allocator& allocator, Scheduler& scheduler,
                       Arena& staging, uint64_t workspace_bytes, Metrics& metrics)
    : options_(options),
      allocator_(allocator),
      scheduler_(scheduler),
      staging_(staging),
      workspace_bytes_(workspace_bytes) {
  for (const std::string_view kind : kernels::kFaultNames) {
    faults_.push_back(&metrics.Counter(
        "faults_total", "Bad indices that kernels dropped, and rows with non-finite values.",
        {{"kind", std::string(kind)}}));
  }
  metrics.OnScrape([this] { ReportFaults(); });
  auto& lost = metrics.Gauge("keeper_lost", "1 while no keeper holds the durable caches.");
  auto& refused = metrics.Gauge("refused_caches", "Durable caches that could not be adopted.");
  metrics.OnScrape([this, &lost, &refused] {
    lost.Set(durable_ != nullptr && !keeper_connected() ? 1 : 0);
    refused.Set(Refused().size());
  });
}

absl::Status CacheStore::CheckWorkspace(const v1::CacheInfo& info) const {
  const uint64_t bytes = WorkspaceBytes(info.model());
  // An operator who chose a size may know that the engine gives its own outputs.
  if (bytes <= workspace_bytes_ || options_.workspace_mib != 0) return absl::OkStatus();
  return absl::FailedPreconditionError(absl::StrFormat(
      "the outputs of a step of %d tokens in a context of %d need a workspace of %d MiB, but it "
      "has "
      "%d; lower max_step_tokens or max_context, declare the cache in --caches, or set "
      "--workspace_mib",
      info.model().spec().max_step_tokens(), info.model().spec().max_context(),
      RoundUp(bytes, MiB(1)) / MiB(1), workspace_bytes_ / MiB(1)));
}

absl::StatusOr<bool> CacheStore::Create(const v1::CreateCacheRequest& request, Opener open) {
  const std::string& name = request.name();
  ABSL_ASSIGN_OR_RETURN(SlabLayout layout, LayOutCache(request));

  const absl::MutexLock creating(create_mutex_);
  if (const auto existing = Find(name); !absl::IsNotFound(existing.status())) {
    ABSL_RETURN_IF_ERROR(existing.status());
    if (!request.open_existing()) {
      return absl::AlreadyExistsError(absl::StrFormat(
          "cache %s exists; open it, delete it, or set open_existing", Quoted(name)));
    }
    ABSL_RETURN_IF_ERROR(CheckSame((*existing)->layout_.info, layout.info));
    ABSL_RETURN_IF_ERROR(open(*existing));
    return false;
  }
  if (List().size() >= options_.max_caches) {
    return absl::ResourceExhaustedError(absl::StrFormat(
        "there are %d caches, the most that --max_caches allows; delete one", options_.max_caches));
  }
  ABSL_RETURN_IF_ERROR(CheckWorkspace(layout.info));
  ABSL_ASSIGN_OR_RETURN(auto cache, Make(request, std::move(layout)));
  ABSL_RETURN_IF_ERROR(Initialize(*cache));
  ABSL_RETURN_IF_ERROR(open(cache));
  if (cache->kept() != nullptr) cache->kept()->Publish();
  LOG(INFO) << "Created cache " << Quoted(name) << " of " << cache->slab().size() << " bytes";
  const absl::MutexLock lock(mutex_);
  caches_[name] = std::move(cache);
  return true;
}

absl::StatusOr<std::shared_ptr<Cache>> CacheStore::Make(const v1::CreateCacheRequest& request,
                                                        SlabLayout layout) {
  if (durable_ != nullptr) return MakeDurable(request, std::move(layout));
  ABSL_ASSIGN_OR_RETURN(auto memory,
                        allocator_.Allocate(layout.info.bytes(), Allocator::Use::kCache));
  return std::make_shared<Cache>(std::move(layout), std::move(memory));
}

absl::Status CacheStore::Initialize(const Cache& cache) {
  google::protobuf::RepeatedPtrField<v1::Operation> ops;
  for (const v1::RopeTable& table : cache.layout().rope_tables()) {
    v1::BuildRopeTable& build = *ops.Add()->mutable_build_rope_table();
    *build.mutable_spec() = table.spec();
    (*build.mutable_table_out() = cache.layout_.tensors.at(table.name())).set_region(1);
  }
  SlabResolver resolver(cache.slab());
  const absl::StatusOr<runtime::Compiled> tables = runtime::Compile(ops, resolver);
  ABSL_RETURN_IF_ERROR(Prefixed("layout.rope_tables: ", tables.status()));

  runtime::Stream& stream = scheduler_.stream();
  auto* header = reinterpret_cast<runtime::SlabHeader*>(cache.slab().data() +
                                                        cache.layout_.info.header_offset());
  absl::Status status = stream.Launch(tables->program, scheduler_.context());
  status.Update(stream.Write(&header->layout_version, runtime::kLayoutVersion));
  // A model's weights start as NaN, so that one which was never set shows among the faults.
  for (const v1::Layer& layer : cache.layout_.info.model().layers()) {
    for (const std::string& name : layer.weights()) {
      const v1::Tensor& weight = cache.tensors().at(LayerName(layer, name));
      status.Update(stream.Fill(cache.slab().data() + weight.offset(), 0xFF,
                                *runtime::DenseBytes(weight.dtype(), weight.shape())));
    }
  }
  status.Update(stream.Synchronize());
  return status;
}

absl::StatusOr<std::shared_ptr<Cache>> CacheStore::Find(const std::string& name) const {
  const absl::MutexLock lock(mutex_);
  if (const auto found = caches_.find(name); found != caches_.end()) return found->second;
  if (const auto found = refused_.find(name); found != refused_.end()) {
    return absl::FailedPreconditionError(absl::StrFormat(
        "the keeper holds a cache %s that this service cannot adopt; start the service that made "
        "it, or give it up with `attnprep caches delete` or by restarting the keeper. The reason: "
        "%s",
        Quoted(name), found->second.why));
  }
  return absl::NotFoundError(absl::StrFormat("there is no cache named %s", Quoted(name)));
}

std::vector<std::shared_ptr<Cache>> CacheStore::List() const {
  const absl::MutexLock lock(mutex_);
  std::vector<std::shared_ptr<Cache>> caches;
  caches.reserve(caches_.size());
  for (const auto& [name, cache] : caches_) caches.push_back(cache);
  return caches;
}

absl::Status CacheStore::Delete(const std::string& name) {
  const absl::MutexLock creating(create_mutex_);
  mutex_.lock();
  const auto refused = refused_.extract(name);
  mutex_.unlock();
  if (refused) {
    refused.mapped().kept->Delete();
    return absl::OkStatus();
  }
  ABSL_ASSIGN_OR_RETURN(const std::shared_ptr<Cache> cache, Find(name));
  if (cache->kept() != nullptr) cache->kept()->Delete();
  ReportFaults();
  LOG(INFO) << "Deleted cache " << Quoted(name);
  const absl::MutexLock lock(mutex_);
  caches_.erase(name);
  deleted_.push_back(cache);
  return absl::OkStatus();
}

void CacheStore::ReportFaults() {
  const absl::MutexLock lock(faults_mutex_);
  std::vector<std::shared_ptr<Cache>> caches = List();
  {
    const absl::MutexLock listing(mutex_);
    std::erase_if(deleted_, [&](const std::weak_ptr<Cache>& deleted) {
      std::shared_ptr<Cache> open = deleted.lock();
      if (open == nullptr) return true;
      caches.push_back(std::move(open));
      return false;
    });
  }
  // Where each set of counters is on the device, and what was last seen there.
  std::vector<std::pair<const void*, kernels::Counters*>> sources = {
      {scheduler_.context().counters, &reported_}};
  for (const auto& cache : caches) {
    sources.emplace_back(cache->slab().data() + cache->layout_.info.header_offset() +
                             offsetof(runtime::SlabHeader, counters),
                         &cache->reported_);
  }
  const auto block = staging_.Allocate(sources.size() * sizeof(kernels::Counters));
  if (!block.ok()) return;
  auto* now = reinterpret_cast<kernels::Counters*>((*block)->bytes().data());
  absl::Status status;
  for (size_t i = 0; i < sources.size(); ++i) {
    status.Update(scheduler_.stream().Copy(&now[i], sources[i].first, sizeof(now[i])));
  }
  status.Update(scheduler_.stream().Synchronize());
  if (!status.ok()) return scheduler_.CheckDevice();
  for (size_t i = 0; i < sources.size(); ++i) {
    for (size_t kind = 0; kind < faults_.size(); ++kind) {
      const uint64_t before = std::exchange(sources[i].second->faults[kind], now[i].faults[kind]);
      if (now[i].faults[kind] > before) faults_[kind]->Increment(now[i].faults[kind] - before);
    }
  }
}

}  // namespace attnprep::service
