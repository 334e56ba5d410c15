#ifndef ATTNPREP_SERVICE_CORE_BINDER_H_
#define ATTNPREP_SERVICE_CORE_BINDER_H_

#include <cstdint>
#include <memory>
#include <span>
#include <vector>

#include "absl/container/flat_hash_map.h"
#include "runtime/ops/compile.h"
#include "service/core/core.h"

namespace attnprep::service {

// DATA_LOSS if the service has found a page of that memory missing.
absl::Status CheckIntact(std::span<const std::byte> memory);

// Compiles operations against what a connection holds, and collects what their programs need.
// For one request, on one thread.
class Binder final : public runtime::Resolver {
 public:
  // Inline tensors on their way to the device. Enqueue them before the programs.
  struct Transfer {
    std::byte* to;
    std::byte* from;
    uint64_t bytes;
  };

  Binder(Core& core, Connection& connection) : core_(core), connection_(connection) {}
  // Releases the leases, unless KeepLeases was called.
  ~Binder() override;

  absl::StatusOr<runtime::Compiled> Compile(
      const google::protobuf::RepeatedPtrField<v1::Operation>& ops);

  // The bytes of a dense tensor in a region. Errors start with the tensor's field.
  absl::StatusOr<std::span<std::byte>> DenseSpan(const v1::Tensor& tensor);

  const std::vector<Transfer>& transfers() const { return transfers_; }
  // The workspace that each Upload, Lease and Scratch got, in order.
  const std::vector<std::span<std::byte>>& placed() const { return placed_; }
  // All that the programs and the transfers point into.
  Holds TakeHolds() { return std::move(holds_); }
  void KeepLeases() { leases_.clear(); }

  absl::StatusOr<std::span<std::byte>> Region(uint64_t id) override;
  absl::StatusOr<BoundView> View(const v1::ViewRef& ref) override;
  absl::StatusOr<std::byte*> Upload(std::string_view data) override;
  absl::StatusOr<Allocation> Lease(uint64_t bytes) override;
  absl::StatusOr<std::byte*> Scratch(uint64_t bytes) override;

 private:
  absl::StatusOr<Resource*> Hold(uint64_t id, std::string_view what);
  absl::StatusOr<std::shared_ptr<Arena::Block>> Hold(Arena& arena, uint64_t bytes);

  Core& core_;
  Connection& connection_;
  Holds holds_;
  absl::flat_hash_map<uint64_t, Resource*> by_id_;
  absl::InlinedVector<uint64_t, 8> leases_;
  std::vector<Transfer> transfers_;
  std::vector<std::span<std::byte>> placed_;
  uint64_t transfer_room_ = 0;  // The size of the last transfer's blocks.
  int64_t ops_ = 0;
};

}  // namespace attnprep::service

#endif  // ATTNPREP_SERVICE_CORE_BINDER_H_
