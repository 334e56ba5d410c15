#include "client/inprocess/session.h"

#include <algorithm>

#include "absl/functional/function_ref.h"
#include "absl/status/status_macros.h"
#include "absl/strings/str_format.h"
#include "base/descriptor.h"
#include "base/text.h"
#include "runtime/ops/compile.h"
#include "runtime/ops/view.h"
#include "runtime/slab_header.h"

namespace attnprep::inprocess {
namespace {

constexpr uint64_t kAlignment = 256;

}  // namespace

class Session::Binder final : public runtime::Resolver {
 public:
  // Finds room for so many bytes. `is_inline` says that they are an inline tensor's.
  using Place = absl::FunctionRef<absl::StatusOr<Allocation>(uint64_t bytes, bool is_inline)>;

  static absl::StatusOr<Program> Compile(const Session& session, const v1::Stage& stage,
                                         Regions regions, Place place) {
    const absl::ReaderMutexLock lock(session.mutex_);
    Binder binder(session.caches_, regions, place);
    ABSL_ASSIGN_OR_RETURN(runtime::Compiled compiled, runtime::Compile(stage.ops(), binder));
    // The service sees only the faults that are counted in a cache.
    kernels::Counters* counters = binder.counters_;
    if (counters == nullptr && !session.caches_.empty()) {
      counters = session.caches_.begin()->second.counters;
    }
    if (counters == nullptr) {
      counters = reinterpret_cast<kernels::Counters*>(session.own_counters_->bytes().data());
    }
    return Program{std::move(compiled.program), {counters}, std::move(compiled.outputs)};
  }

  absl::StatusOr<std::span<std::byte>> Region(uint64_t id) override {
    if (const Attached* cache = Use(id)) return cache->slab;
    const auto region = std::ranges::find(regions_, id, &attnprep_region::id);
    if (region != regions_.end()) {
      return std::span(static_cast<std::byte*>(region->data), region->bytes);
    }
    return absl::NotFoundError(
        absl::StrFormat("region %d is neither an attached cache nor among the regions given", id));
  }

  absl::StatusOr<BoundView> View(const v1::ViewRef& ref) override {
    const Attached* cache = Use(ref.cache());
    if (cache == nullptr) {
      return absl::NotFoundError(absl::StrFormat("cache %d is not attached", ref.cache()));
    }
    const auto view = cache->views.find(ref.name());
    if (view != cache->views.end()) return view->second;
    return absl::NotFoundError("the cache has no view named " + Quoted(ref.name()));
  }

  absl::StatusOr<std::byte*> Upload(std::string_view data) override {
    ABSL_ASSIGN_OR_RETURN(const Allocation room, place_(data.size(), true));
    return room.data;
  }

  absl::StatusOr<Allocation> Lease(uint64_t bytes) override { return place_(bytes, false); }

  absl::StatusOr<std::byte*> Scratch(uint64_t bytes) override {
    ABSL_ASSIGN_OR_RETURN(const Allocation room, place_(bytes, false));
    return room.data;
  }

 private:
  using Caches = absl::flat_hash_map<uint64_t, Attached>;

  Binder(const Caches& caches, Regions regions, Place place)
      : caches_(caches), regions_(regions), place_(place) {}

  const Attached* Use(uint64_t id) {
    const auto found = caches_.find(id);
    if (found == caches_.end()) return nullptr;
    counters_ = found->second.counters;
    return &found->second;
  }

  const Caches& caches_;
  Regions regions_;
  Place place_;
  kernels::Counters* counters_ = nullptr;
};

absl::Status CheckLayoutVersion(uint32_t version, std::string_view what) {
  if (version == runtime::kLayoutVersion) return absl::OkStatus();
  return absl::FailedPreconditionError(absl::StrFormat(
      "%s has layout version %d, but this library has %d; use the library of the service's release",
      what, version, runtime::kLayoutVersion));
}

absl::StatusOr<std::unique_ptr<Session>> Session::Open(const v1::DeviceInfo& device) {
  std::unique_ptr<Session> session(new Session);
  ABSL_ASSIGN_OR_RETURN(session->device_, runtime::OpenDevice(device));
  ABSL_RETURN_IF_ERROR(session->device_->LoadKernels());
  ABSL_ASSIGN_OR_RETURN(session->own_counters_,
                        session->device_->AllocateHost(sizeof(kernels::Counters)));
  return session;
}

absl::StatusOr<std::byte*> Session::Map(std::string_view address, const v1::Cache& cache) {
  if (!cache.region().handle().has_durable()) {
    return absl::InvalidArgumentError("the cache is not durable; open its handle yourself");
  }
  const v1::DurableMemory& durable = cache.region().handle().durable();
  ABSL_ASSIGN_OR_RETURN(const Descriptor file, FetchDescriptor(address, durable.name()));
  ABSL_ASSIGN_OR_RETURN(auto memory, device_->MapDurable(file.get(), durable.bytes()));
  std::byte* slab = memory->bytes().data();
  const absl::MutexLock lock(mutex_);
  mapped_[slab] = std::move(memory);
  return slab;
}

void Session::Unmap(const void* slab) {
  mutex_.lock();
  const auto mapping = mapped_.extract(slab);  // Unmapping may block, so not under the lock.
  mutex_.unlock();
}

absl::Status Session::Attach(const v1::Cache& cache, std::byte* slab) {
  const v1::CacheInfo& info = cache.info();
  ABSL_RETURN_IF_ERROR(CheckLayoutVersion(info.layout_version(), "the cache"));
  if (slab == nullptr || info.header_offset() > info.bytes() ||
      info.bytes() - info.header_offset() < sizeof(runtime::SlabHeader)) {
    return absl::InvalidArgumentError("the slab is null, or the cache's header lies outside it");
  }
  auto* header = reinterpret_cast<runtime::SlabHeader*>(slab + info.header_offset());
  uint32_t version = 0;
  ABSL_ASSIGN_OR_RETURN(const auto stream, device_->NewStream());
  ABSL_RETURN_IF_ERROR(stream->Copy(&version, &header->layout_version, sizeof(version)));
  ABSL_RETURN_IF_ERROR(stream->Synchronize());
  ABSL_RETURN_IF_ERROR(CheckLayoutVersion(version, "the memory given as the cache's slab"));

  Attached attached = {
      {slab, info.bytes()}, &header->counters, std::make_unique<v1::CacheLayout>()};
  for (const v1::View& given : info.layout().views()) {
    ABSL_ASSIGN_OR_RETURN(v1::View view, runtime::CompleteView(given));
    if (runtime::ViewEnd(view) > info.bytes()) {
      return absl::InvalidArgumentError("the view " + Quoted(given.name()) + " ends past the slab");
    }
    *attached.layout->add_views() = std::move(view);
  }
  attached.views = runtime::BindViews(attached.layout->views(), cache.tensors(), attached.slab,
                                      info.model().spec().managed());
  const absl::MutexLock lock(mutex_);
  caches_[cache.region().id()] = std::move(attached);
  return absl::OkStatus();
}

void Session::Detach(uint64_t id) {
  const absl::MutexLock lock(mutex_);
  caches_.erase(id);
}

absl::StatusOr<Program> Session::Compile(const v1::Stage& stage, Regions regions,
                                         std::span<std::byte> scratch) const {
  // What does not fit is checked at addresses that no memory has.
  constexpr uintptr_t kNowhere = uintptr_t{1} << 60;
  if (reinterpret_cast<uintptr_t>(scratch.data()) % kAlignment != 0) {
    return absl::InvalidArgumentError("scratch must be aligned to 256 bytes");
  }
  uint64_t end = 0;
  const auto place = [&](uint64_t bytes,
                         bool is_inline) -> absl::StatusOr<runtime::Resolver::Allocation> {
    if (is_inline) {
      return absl::InvalidArgumentError(
          "is inline, which only a call or a plan takes; put it in the device's memory");
    }
    if (bytes >= kNowhere - end) return absl::ResourceExhaustedError("is larger than any memory");
    const uint64_t offset = (end + kAlignment - 1) / kAlignment * kAlignment;
    if (bytes > 0) end = offset + bytes;
    const bool fits = bytes > 0 && end <= scratch.size();
    return runtime::Resolver::Allocation{
        .data = fits ? scratch.data() + offset : reinterpret_cast<std::byte*>(kNowhere + offset),
        .offset = offset};
  };
  ABSL_ASSIGN_OR_RETURN(Program program, Binder::Compile(*this, stage, regions, place));
  program.scratch_bytes = end;
  if (end > scratch.size()) program.code = nullptr;
  for (v1::Output& output : program.outputs) output.set_workspace_offset(output.tensor().offset());
  return program;
}

absl::StatusOr<Program> Session::Compile(const v1::Stage& stage, Regions regions,
                                         const v1::PlannedStage& planned,
                                         std::span<std::byte> workspace) const {
  auto next = planned.workspace().begin();
  const auto place = [&](uint64_t bytes, bool) -> absl::StatusOr<runtime::Resolver::Allocation> {
    if (next == planned.workspace().end() || next->bytes() != bytes || bytes > workspace.size() ||
        next->offset() > workspace.size() - bytes) {
      return absl::FailedPreconditionError(
          "has no place in the plan, which was made for another request or by another release");
    }
    return runtime::Resolver::Allocation{.data = workspace.data() + (next++)->offset()};
  };
  return Binder::Compile(*this, stage, regions, place);
}

absl::Status Session::Launch(const Program& program, CUstream_st* stream) const {
  if (program.code == nullptr) {
    return absl::FailedPreconditionError(absl::StrFormat(
        "the program needs %d bytes of scratch; create it again with them, or give each output a "
        "tensor",
        program.scratch_bytes));
  }
  return device_->BorrowStream(stream)->Launch(program.code, program.context);
}

}  // namespace attnprep::inprocess
