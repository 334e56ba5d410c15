// The scheduler's state for one queue. All of it is guarded by the scheduler's lock, except where
// it is constant or atomic.
#ifndef ATTNPREP_SERVICE_SCHEDULER_QUEUE_H_
#define ATTNPREP_SERVICE_SCHEDULER_QUEUE_H_

#include <algorithm>
#include <atomic>
#include <cstdint>
#include <deque>
#include <limits>
#include <memory>
#include <vector>

#include "service/scheduler/scheduler.h"

namespace attnprep::service {

struct Entry {
  // Whether the fences are reached. Once true it stays so, and the events are not asked again.
  bool FencesReached() { return reached = reached || Reached(work.after); }
  // Whether it does, or may yet, wait for the client. Only its end shows that a lane has passed a
  // wait: the client can lower a word again, and a relay word is set some time after its event.
  bool Waits() { return work.unblock != nullptr || behind_wait || !FencesReached(); }
  // Whether it is the client that keeps it from running now, if it is first in its queue.
  bool AwaitsClient() {
    const auto low = [](const Fence& fence) { return fence.word != nullptr && !fence.Reached(); };
    return !FencesReached() || (behind_wait && std::ranges::any_of(work.after, low));
  }
  bool HasEvents() const {
    return std::ranges::any_of(work.after,
                               [](const Fence& fence) { return fence.event != nullptr; });
  }

  Work work;
  uint64_t number;
  bool reached = false;
  bool behind_wait = false;  // It was launched before its fences were reached.
  bool relayed = false;      // Its lane waits for the relay word to reach its number.
};

struct Queue {
  // In host memory that no client maps.
  struct Words {
    uint64_t done;   // The lane writes each entry's number here when it ends.
    uint64_t relay;  // The lane waits for this in place of events, which no one else could set.
  };

  struct PendingRelease {
    Fences after;
    Holds holds;
  };

  // Times one entry in so many, since the three records cost about as much as a launch.
  struct Sample {
    static constexpr uint64_t kEvery = 16;
    std::unique_ptr<runtime::Event> submitted, started, ended;
    uint64_t number = 0;  // Of the entry being timed, or 0.
  };

  Words& words() const { return *reinterpret_cast<Words*>(host_block->bytes().data()); }
  bool BlockedOnClient() {
    return std::any_of(entries.begin(), entries.begin() + launched,
                       [](Entry& entry) { return entry.Waits(); });
  }

  QueueOptions options;  // Its abort word is always set.
  std::shared_ptr<Arena::Block> host_block;
  std::shared_ptr<Arena::Block> device_block;
  Sample sample;

  // Submitted and not retired. The first `launched` are on `stream`, which is null if there are
  // none.
  std::deque<Entry> entries;
  size_t launched = 0;
  int launched_cost = 0;
  runtime::Stream* stream = nullptr;
  uint64_t last_submitted = 0;
  std::atomic<uint64_t> last_launched = 0;
  absl::Time head_since;  // When the first entry became first, or was launched after that.
  // Until then it launches nothing that waits for the client, because it kept WhileNoStreamBlocks
  // out.
  absl::Time paused_until = absl::InfinitePast();

  std::vector<PendingRelease> releases;
  absl::Status failure;
  uint64_t first_failed = std::numeric_limits<uint64_t>::max();
  bool closed = false;
  bool active = false;
};

}  // namespace attnprep::service

#endif  // ATTNPREP_SERVICE_SCHEDULER_QUEUE_H_
