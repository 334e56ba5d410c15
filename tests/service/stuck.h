// Calls that wait for a client which has stalled.
#ifndef ATTNPREP_TESTS_SERVICE_STUCK_H_
#define ATTNPREP_TESTS_SERVICE_STUCK_H_

#include <cstdint>

#include "runtime/words.h"
#include "tests/service/fixture.h"

namespace attnprep::test {

inline constexpr bench::JobShape kSmallJob = {
    .tokens = 4, .heads = 2, .padded_heads = 8, .top_k = 64};
// A timeline that only Open moves, which stands for a stream that is stuck.
inline constexpr uint32_t kStuck = 500;

inline v1::Fence Stuck() {
  v1::Fence fence;
  fence.set_timeline(kStuck);
  fence.set_value(1);
  return fence;
}

inline void Open(Client& client) { runtime::Store(client.timelines() + kStuck, 1); }

inline Results SendStuck(Client& client, v1::RunRequest call) {
  *call.add_after() = Stuck();
  call.set_reply(v1::REPLY_QUEUED);
  return Must(client.Send(call));
}

}  // namespace attnprep::test

#endif  // ATTNPREP_TESTS_SERVICE_STUCK_H_
