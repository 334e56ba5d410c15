#ifndef ATTNPREP_SERVICE_SCHEDULER_RESOURCE_H_
#define ATTNPREP_SERVICE_SCHEDULER_RESOURCE_H_

#include <cstddef>
#include <memory>
#include <span>
#include <utility>

#include "absl/container/inlined_vector.h"
#include "absl/synchronization/notification.h"
#include "runtime/device.h"

namespace attnprep::service {

// What an id names, or anything else that work on the device must keep alive. It is shared by its
// connection, the queued work that uses it and any release that waits for a fence, so its
// destructor runs only when all of those are done, on any thread, and must not block for long.
class Resource {
 public:
  virtual ~Resource() = default;

  // The device memory that tensors with this id point into. Empty if it is not a region.
  virtual std::span<std::byte> bytes() const { return {}; }
};

using Holds = absl::InlinedVector<std::shared_ptr<Resource>, 8>;

// A whole allocation.
class Region : public Resource {
 public:
  explicit Region(std::shared_ptr<runtime::Memory> memory) : memory_(std::move(memory)) {}
  std::span<std::byte> bytes() const override { return memory_->bytes(); }

 private:
  std::shared_ptr<runtime::Memory> memory_;
};

// One of the client's own.
class RegisteredRegion final : public Region {
 public:
  RegisteredRegion(std::shared_ptr<runtime::Memory> memory,
                   std::shared_ptr<const absl::Notification> unmapped)
      : Region(std::move(memory)), unmapped_(std::move(unmapped)) {}
  const std::shared_ptr<const absl::Notification>& unmapped() const { return unmapped_; }

 private:
  std::shared_ptr<const absl::Notification> unmapped_;
};

// A client's CUDA IPC event.
class SharedEvent final : public Resource {
 public:
  explicit SharedEvent(std::shared_ptr<runtime::Event> event) : event_(std::move(event)) {}
  runtime::Event& event() const { return *event_; }

 private:
  std::shared_ptr<runtime::Event> event_;
};

}  // namespace attnprep::service

#endif  // ATTNPREP_SERVICE_SCHEDULER_RESOURCE_H_
