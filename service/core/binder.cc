#include "service/core/binder.h"

#include <algorithm>

#include "absl/status/status_macros.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_join.h"
#include "attnprep/v1/operations.pb.h"
#include "base/backoff.h"
#include "base/round.h"
#include "base/text.h"
#include "runtime/shared_memory.h"
#include "runtime/tensor.h"

namespace attnprep::service {

absl::Status CheckIntact(std::span<const std::byte> memory) {
  if (!runtime::SharedMemory::IsDamaged(memory.data())) return absl::OkStatus();
  return absl::DataLossError(
      "its shared memory has lost pages, as its file was shortened or /dev/shm is full; make it "
      "anew");
}

Binder::~Binder() {
  if (!leases_.empty()) connection_.Release(leases_).IgnoreError();
}

absl::StatusOr<runtime::Compiled> Binder::Compile(
    const google::protobuf::RepeatedPtrField<v1::Operation>& ops) {
  ops_ += ops.size();
  if (ops_ > core_.options().max_ops) {
    return absl::ResourceExhaustedError(absl::StrFormat(
        "ops makes %d operations, but --max_ops allows %d", ops_, core_.options().max_ops));
  }
  ABSL_ASSIGN_OR_RETURN(runtime::Compiled compiled, runtime::Compile(ops, *this));
  for (v1::Output& output : compiled.outputs) {
    output.set_workspace_offset(static_cast<Arena::Block*>(by_id_.at(output.lease()))->offset());
  }
  return compiled;
}

absl::StatusOr<Resource*> Binder::Hold(uint64_t id, std::string_view what) {
  if (const auto found = by_id_.find(id); found != by_id_.end()) return found->second;
  ABSL_ASSIGN_OR_RETURN(std::shared_ptr<Resource> resource, connection_.Find(id, what));
  ABSL_RETURN_IF_ERROR(CheckIntact(resource->bytes()));
  return by_id_[id] = holds_.emplace_back(std::move(resource)).get();
}

absl::StatusOr<std::shared_ptr<Arena::Block>> Binder::Hold(Arena& arena, uint64_t bytes) {
  // A client that runs ahead of its stream is slowed down, and not refused, while its own earlier
  // calls and releases may yet make room.
  constexpr absl::Duration kPatience = absl::Milliseconds(500);
  auto block = arena.Allocate(bytes);
  if (!block.ok() && bytes <= arena.capacity()) {
    const absl::Time deadline = absl::Now() + kPatience;
    for (Backoff backoff;; backoff.Pause()) {
      const bool hopeful =
          core_.scheduler().Holding(*connection_.queue()) && absl::Now() < deadline;
      block = core_.Take(arena, bytes);
      if (block.ok() || !hopeful) break;
    }
  }
  if (block.ok()) holds_.push_back(*block);
  return block;
}

absl::StatusOr<std::span<std::byte>> Binder::Region(uint64_t id) {
  ABSL_ASSIGN_OR_RETURN(const Resource* resource, Hold(id, "region"));
  if (resource->bytes().data() == nullptr) return Connection::WrongKind(id, "region");
  return resource->bytes();
}

absl::StatusOr<runtime::Resolver::BoundView> Binder::View(const v1::ViewRef& ref) {
  ABSL_ASSIGN_OR_RETURN(const Resource* resource, Hold(ref.cache(), "cache"));
  const auto* open = dynamic_cast<const OpenCache*>(resource);
  if (open == nullptr) return Connection::WrongKind(ref.cache(), "cache");
  const Cache& cache = *open->cache();
  if (const auto found = cache.views().find(ref.name()); found != cache.views().end())
    return found->second;
  return absl::NotFoundError(
      absl::StrFormat("cache %s has no view named %s", Quoted(cache.name()), Quoted(ref.name())));
}

// Small tensors share a block, and so one copy.
absl::StatusOr<std::byte*> Binder::Upload(std::string_view data) {
  constexpr uint64_t kSharedBlock = 16 << 10;
  const uint64_t bytes = RoundUp(data.size(), 16);
  if (transfers_.empty() || transfers_.back().bytes + bytes > transfer_room_) {
    transfer_room_ = std::max(bytes, kSharedBlock);
    ABSL_ASSIGN_OR_RETURN(const auto from, Hold(core_.staging(), transfer_room_));
    ABSL_ASSIGN_OR_RETURN(const auto to, Hold(core_.workspace(), transfer_room_));
    transfers_.push_back({to->bytes().data(), from->bytes().data(), 0});
  }
  Transfer& transfer = transfers_.back();
  const uint64_t offset = std::exchange(transfer.bytes, transfer.bytes + bytes);
  std::ranges::copy(std::as_bytes(std::span(data)), transfer.from + offset);
  return placed_.emplace_back(transfer.to + offset, data.size()).data();
}

absl::StatusOr<runtime::Resolver::Allocation> Binder::Lease(uint64_t bytes) {
  ABSL_ASSIGN_OR_RETURN(const auto block, Hold(core_.workspace(), bytes));
  ABSL_ASSIGN_OR_RETURN(const uint64_t id, connection_.Add(Connection::Kind::kLease, block));
  leases_.push_back(id);
  placed_.push_back(block->bytes());
  by_id_[id] = block.get();
  return Allocation{.data = block->bytes().data(), .region = id, .offset = 0, .lease = id};
}

absl::StatusOr<std::byte*> Binder::Scratch(uint64_t bytes) {
  ABSL_ASSIGN_OR_RETURN(const auto block, Hold(core_.workspace(), bytes));
  return placed_.emplace_back(block->bytes()).data();
}

absl::StatusOr<std::span<std::byte>> Binder::DenseSpan(const v1::Tensor& tensor) {
  ABSL_ASSIGN_OR_RETURN(const uint64_t bytes, runtime::DenseBytes(tensor.dtype(), tensor.shape()));
  if (bytes == 0) return std::span<std::byte>();
  bool dense = tensor.strides().empty() || tensor.strides_size() == tensor.shape_size();
  int64_t elements = 1;
  for (int axis = tensor.strides_size() - 1; dense && axis >= 0; --axis) {
    dense = tensor.shape(axis) == 1 || tensor.strides(axis) == elements;
    elements *= tensor.shape(axis);
  }
  if (!dense) {
    return absl::InvalidArgumentError(absl::StrFormat(
        "strides are [%s], but shape [%s] must be dense; copy it a row at a time",
        absl::StrJoin(tensor.strides(), ", "), absl::StrJoin(tensor.shape(), ", ")));
  }
  ABSL_ASSIGN_OR_RETURN(const std::span<std::byte> region, Region(tensor.region()));
  if (tensor.offset() > region.size() || bytes > region.size() - tensor.offset()) {
    return absl::InvalidArgumentError(
        absl::StrFormat("offset %d and its %d bytes reach past the region's %d", tensor.offset(),
                        bytes, region.size()));
  }
  return region.subspan(tensor.offset(), bytes);
}

}  // namespace attnprep::service
