// The CPU device, made to block as CUDA does. //tests/service:blocking_service runs on it.
//
// - Freeing memory waits for all streams, and holds up every other call meanwhile.
// - A stream takes a bounded number of commands, and then the next call waits.
// - Events can be shared. In place of an IPC handle, give the name of SharedMemory with these
// words.
#ifndef ATTNPREP_TESTS_SERVICE_BLOCKING_DEVICE_H_
#define ATTNPREP_TESTS_SERVICE_BLOCKING_DEVICE_H_

#include <cstdint>

namespace attnprep::test {

// To record the event, raise `recorded` and have a stream write that value to `reached`.
struct SharedEventWords {
  uint64_t recorded;
  uint64_t reached;
};

}  // namespace attnprep::test

#endif  // ATTNPREP_TESTS_SERVICE_BLOCKING_DEVICE_H_
