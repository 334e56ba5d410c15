// An exchange between the thread groups of a cluster. A thread group is a block, or an equal part
// of one.
#ifndef ATTNPREP_KERNELS_CUDA_CLUSTER_CUH_
#define ATTNPREP_KERNELS_CUDA_CLUSTER_CUH_

#include <cuda/ptx>

#include "kernels/cuda/warp.cuh"

namespace attnprep::kernels::cuda {

namespace ptx = ::cuda::ptx;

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
      ptx::mbarrier_init(&Box(threadIdx.x).full, kBlockThreadGroups);
      ptx::fence_mbarrier_init(ptx::sem_release, ptx::scope_cluster);
    }
    __syncthreads();
    ptx::barrier_cluster_arrive(ptx::sem_relaxed);
    ptx::barrier_cluster_wait();
  }

  // One warp of each thread group calls it, once all of the thread group have read the round
  // before.
  ATTNPREP_DEVICE void Give(int rank, uint32_t word) const {
    Mailbox& box = Box(round_);
    if (Lane() == 0) {
      ptx::mbarrier_arrive_expect_tx(ptx::sem_release, ptx::scope_cta, ptx::space_shared, &box.full,
                                     sizeof box.words / kBlockThreadGroups);
    }
    if (Lane() < kClusterThreadGroups / kBlockThreadGroups) {
      ptx::st_async(InBlock(Lane(), &box.words[rank]), word, InBlock(Lane(), &box.full));
    }
  }

  // Waits for the words, and returns them by rank, aligned to 16 bytes. The warp that gives must
  // call it in every round, so that no block leaves while another writes to it.
  ATTNPREP_DEVICE const uint32_t* Get() {
    Mailbox& box = Box(round_);
    const uint32_t parity = round_++ / 2 % 2;
    while (!ptx::mbarrier_try_wait_parity(&box.full, parity)) {
    }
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
  template <typename T>
  ATTNPREP_DEVICE static T* InBlock(int block, T* shared) {
    return static_cast<T*>(__cluster_map_shared_rank(shared, block));
  }

  uint32_t round_ = 0;
};

}  // namespace attnprep::kernels::cuda

#endif  // ATTNPREP_KERNELS_CUDA_CLUSTER_CUH_
