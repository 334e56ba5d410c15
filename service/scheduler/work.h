// What the scheduler runs.
#ifndef ATTNPREP_SERVICE_SCHEDULER_WORK_H_
#define ATTNPREP_SERVICE_SCHEDULER_WORK_H_

#include <algorithm>
#include <cstdint>
#include <memory>

#include "absl/container/inlined_vector.h"
#include "absl/functional/any_invocable.h"
#include "absl/status/status.h"
#include "kernels/common/context.h"
#include "runtime/device.h"
#include "runtime/words.h"
#include "service/scheduler/resource.h"

namespace attnprep::service {

// A checked v1::Fence. The host can test it at any time, as long as its connection exists.
struct Fence {
  bool Reached() const {
    return event != nullptr ? event->event().Reached() : runtime::Load(word) >= value;
  }

  uint64_t* word = nullptr;
  uint64_t value = 0;
  std::shared_ptr<SharedEvent> event;  // Instead of the word.
};

using Fences = absl::InlinedVector<Fence, 2>;

inline bool Reached(const Fences& fences) { return std::ranges::all_of(fences, &Fence::Reached); }

// The functions are called under the scheduler's lock, on any thread. They must not block.
struct Work {
  Fences after;
  // Enqueues the work. It is called once, even after the queue has failed: the context's abort word
  // is then set, which stops programs but not copies.
  absl::AnyInvocable<absl::Status(runtime::Stream&, const kernels::Context&)> enqueue;
  // Kept until the work has ended.
  Holds holds;
  // About how many launches and copies it enqueues.
  int cost = 1;
  // Set if the work waits for the client by itself. After the queue has failed, it is called again
  // and again until the work ends, and must let those waits through by way of the given stream.
  absl::AnyInvocable<absl::Status(runtime::Stream&)> unblock;
  // Optional. Called when the work has ended. An error fails the queue.
  absl::AnyInvocable<absl::Status()> on_done;
};

}  // namespace attnprep::service

#endif  // ATTNPREP_SERVICE_SCHEDULER_WORK_H_
