// How a client and the service hand a plan's stages back and forth.
//
// Each stage has two words. To signal it, the client flips `go` and clears `done`. The service runs
// two copies of the step by turns, which wait for `go` to be 1 and 0, and sets `done` behind the
// stage. So a graph's frozen values never match the last step's, and the client clears what it will
// wait for itself.
#ifndef ATTNPREP_RUNTIME_HANDSHAKE_H_
#define ATTNPREP_RUNTIME_HANDSHAKE_H_

#include <cstdint>

struct CUstream_st;

namespace attnprep::runtime {

// In device memory. On a GPU without MPS they are in host memory: a kernel that spins would keep
// the service off the GPU for a whole time slice, so there the client's stream waits, and a thread
// must be able to release it.
struct alignas(32) StageWords {
  uint32_t go = 0;
  uint32_t done = 1;
};

// In device memory.
struct PlanWords {
  // Set by either side, and cleared only by a reset.
  alignas(128) uint32_t abort = 0;
  // The plan's own, until the service gives these words up. A stalled stream may come after that.
  uint64_t serial = 0;
};

// In the client's own host memory.
struct ClientWords {
  uint32_t failed;   // A wait has let its stream through without good results.
  uint32_t signals;  // Counts them, where a thread watches over the stream's waits.
};

// The client's part. It waits until the stage is not running; then, with `signal`, starts it; then,
// with `wait`, waits for it. Each wait gives up after the timeout, and aborts the plan.
struct Handshake {
  StageWords* stage;
  PlanWords* plan;
  uint64_t serial;
  ClientWords* client;
  uint64_t timeout_ns;
  bool watched;
  bool signal;
  bool wait;
};

void RunHandshakeOnCpu(const Handshake& handshake);

// Enqueues it as one thread of the current device. These return a cudaError_t.
[[nodiscard]] int RunHandshakeOnCuda(const Handshake& handshake, CUstream_st* stream);
[[nodiscard]] int LoadHandshakeKernel();

}  // namespace attnprep::runtime

#endif  // ATTNPREP_RUNTIME_HANDSHAKE_H_
