// An exchange between the thread groups of a cluster. A thread group is a block, or an equal part
// of one.
#ifndef ATTNPREP_KERNELS_CUDA_CLUSTER_CUH_
#define ATTNPREP_KERNELS_CUDA_CLUSTER_CUH_

#include "kernels/cuda/warp.cuh"

namespace attnprep::kernels::cuda {

inline constexpr int kClusterThreadGroups = 8;

// In each round every thread group gives one word and gets those of all. That takes a third as long
// as a cluster barrier with release order, which waits for all of a block's earlier accesses.
//
// All thread groups must run the same number of rounds. One can be at most a round ahead of
// another, so two mailboxes are enough.
template <int kBlockThreadGroups>
class ClusterExchange {
 public:
  // Every thread of the cluster calls it. It touches no global memory.
  ATTNPREP_DEVICE ClusterExchange() {
    if (threadIdx.x < 2) {
      asm volatile("mbarrier.init.shared.b64 [%0], %1;\nfence.mbarrier_init.release.cluster;"
                   :
                   : "r"(Address(&Box(threadIdx.x).full)), "n"(kBlockThreadGroups)
                   : "memory");
    }
    __syncthreads();
    asm volatile("barrier.cluster.arrive.relaxed;\nbarrier.cluster.wait;" : : : "memory");
  }

  // One warp of each thread group calls it, once all of the thread group have read the round
  // before.
  ATTNPREP_DEVICE void Give(int rank, uint32_t word) const {
    Mailbox& box = Box(round_);
    if (Lane() == 0) {
      asm volatile("mbarrier.arrive.expect_tx.shared.b64 _, [%0], %1;"
                   :
                   : "r"(Address(&box.full)), "n"(sizeof box.words / kBlockThreadGroups)
                   : "memory");
    }
    if (Lane() < kClusterThreadGroups / kBlockThreadGroups) {
      asm volatile("st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.b32 [%0], %1, [%2];"
                   :
                   : "r"(InBlock(Lane(), &box.words[rank])), "r"(word),
                     "r"(InBlock(Lane(), &box.full))
                   : "memory");
    }
  }

  // Waits for the words, and returns them by rank, aligned to 16 bytes. The warp that gives must
  // call it in every round, so that no block leaves while another writes to it.
  ATTNPREP_DEVICE const uint32_t* Get() {
    Mailbox& box = Box(round_);
    asm volatile(
        "{ .reg .pred full;\n"
        "again: mbarrier.try_wait.parity.shared.b64 full, [%0], %1;\n"
        "@!full bra again; }"
        :
        : "r"(Address(&box.full)), "r"(round_++ / 2 % 2)
        : "memory");
    return box.words;
  }

 private:
  struct Mailbox {
    alignas(16) uint32_t words[kClusterThreadGroups];
    uint64_t full;
  };

  ATTNPREP_DEVICE static Mailbox& Box(uint32_t round) {
    __shared__ Mailbox boxes[2];
    return boxes[round % 2];
  }
  ATTNPREP_DEVICE static uint32_t Address(const void* shared) {
    return __cvta_generic_to_shared(shared);
  }
  ATTNPREP_DEVICE static uint32_t InBlock(int block, const void* shared) {
    uint32_t mapped;
    asm("mapa.shared::cluster.u32 %0, %1, %2;" : "=r"(mapped) : "r"(Address(shared)), "r"(block));
    return mapped;
  }

  uint32_t round_ = 0;
};

}  // namespace attnprep::kernels::cuda

#endif  // ATTNPREP_KERNELS_CUDA_CLUSTER_CUH_
