#include <cuda/atomic>

#include "base/backoff.h"
#include "runtime/handshake.h"
#include "runtime/words.h"

namespace attnprep::runtime {
namespace {

#ifdef __CUDA_ARCH__

template <typename Word>
__device__ Word Get(const Word* word) {
  return *static_cast<const volatile Word*>(word);
}

template <typename Word>
__device__ void Put(Word* word, Word value) {
  *static_cast<volatile Word*>(word) = value;
}

// Later reads see what was written before the word, also by another process.
__device__ uint64_t Acquire(uint64_t* word) {
  return ::cuda::atomic_ref<uint64_t, ::cuda::thread_scope_system>(*word).load(
      ::cuda::memory_order_acquire);
}

__device__ uint64_t Nanoseconds() {
  uint64_t now;
  asm volatile("mov.u64 %0, %globaltimer;" : "=l"(now));
  return now;
}

struct Pacer {
  __device__ void Pause() {}
};

#else

template <typename Word>
Word Get(const Word* word) {
  return Load(word);
}

template <typename Word>
void Put(Word* word, Word value) {
  Store(word, value);
}

uint64_t Acquire(uint64_t* word) { return Load(word); }

uint64_t Nanoseconds() {
  return std::chrono::nanoseconds(std::chrono::steady_clock::now().time_since_epoch()).count();
}

using Pacer = Backoff;

#endif

struct Seen {
  uint32_t go;
  bool good;
  bool own = true;  // The words are still this plan's.
};

// A stage's two words are read and written as one, so that signalling needs no fence.
__host__ __device__ uint64_t* Both(const Handshake& h) {
  return reinterpret_cast<uint64_t*>(h.stage);
}

// The stage's words are acquired, so one that was cut short by the abort word is seen with it.
__host__ __device__ Seen AwaitDone(const Handshake& h) {
  const uint64_t start = Nanoseconds();
  for (Pacer pacer;; pacer.Pause()) {
    const uint64_t words = Acquire(Both(h));
    const uint32_t go = static_cast<uint32_t>(words);
    const bool aborted = Get(&h.plan->abort) != 0 || (h.watched && Get(&h.client->failed) != 0);
    if (Get(&h.plan->serial) != h.serial) {
      Put(&h.client->failed, 1u);
      return {go, false, false};
    }
    if (!aborted && words >> 32 != 0) return {go, true};
    // Signed, because the GPU's clock can be set back.
    if (aborted ||
        static_cast<int64_t>(Nanoseconds() - start) > static_cast<int64_t>(h.timeout_ns)) {
      Put(&h.plan->abort, 1u);
      Put(&h.client->failed, 1u);
      return {go, false};
    }
  }
}

// A failed plan's stages are still signalled, so that the service's step runs out at once.
__host__ __device__ void RunHandshake(const Handshake& h) {
  const Seen seen = AwaitDone(h);
  if (!h.signal || !seen.own) return;
  if (h.watched) Put(&h.client->signals, Get(&h.client->signals) + 1);
  Put(Both(h), (seen.go ^ 1) | (seen.good ? 0 : uint64_t{1} << 32));
  if (h.wait) AwaitDone(h);
}

// It may start before the kernel ahead of it ends, which hides its launch. It does not let the next
// one start early: those blocks would hold the registers that the service's kernel needs.
__global__ void HandshakeKernel(const Handshake handshake) {
  asm volatile("griddepcontrol.wait;" : : : "memory");
  RunHandshake(handshake);
}

}  // namespace

void RunHandshakeOnCpu(const Handshake& handshake) { RunHandshake(handshake); }

int RunHandshakeOnCuda(const Handshake& handshake, CUstream_st* stream) {
  cudaLaunchAttribute early = {cudaLaunchAttributeProgrammaticStreamSerialization};
  early.val.programmaticStreamSerializationAllowed = 1;
  const cudaLaunchConfig_t config = {
      .gridDim = 1, .blockDim = 1, .stream = stream, .attrs = &early, .numAttrs = 1};
  return cudaLaunchKernelEx(&config, HandshakeKernel, handshake);
}

int LoadHandshakeKernel() {
  cudaFuncAttributes attributes;
  return cudaFuncGetAttributes(&attributes, HandshakeKernel);
}

}  // namespace attnprep::runtime
