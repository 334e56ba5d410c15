#include "kernels/common/atomic.h"
#include "kernels/cuda/launch.cuh"
#include "kernels/ops/pack_pages/op.h"

namespace attnprep::kernels::cuda {
namespace {

// A block moves a tile of the payload, with neighbouring threads on neighbouring vectors.
struct PackPagesTask : Task<PackPages> {
  static constexpr int kThreads = 256;
  static constexpr int kTile = 8 * kThreads;

  explicit PackPagesTask(const Params& params)
      : Task{.blocks = static_cast<uint32_t>(CeilDiv(params.end - params.begin, kTile)),
             .p = params} {}

  ATTNPREP_DEVICE void Run(const Context&, uint32_t block) const {
    const uint64_t begin = p.begin + uint64_t{block} * kTile;
    const uint64_t end = Min<uint64_t>(p.end, begin + kTile);
    for (const PackPages::Run* next = p.Find(begin);; ++next) {
      const PackPages::Run run = *next;
      uint64_t sum = 0;
      for (uint64_t index = (run.begin > begin ? run.begin : begin) + threadIdx.x;
           index < Min(run.end, end); index += kThreads) {
        sum += p.Move(run, index);
      }
      for (int i = 1; i < kWarpLanes; i *= 2) sum += __shfl_xor_sync(kAllLanes, sum, i);
      if (Lane() == 0) AtomicRef<uint64_t>(p.checksums[run.checksum]).fetch_add(sum, kRelaxed);
      if (run.end >= end) return;
    }
  }
};

}  // namespace

int Launch(const PackPages& p, const LaunchTarget& to) { return LaunchTasks(to, PackPagesTask(p)); }

}  // namespace attnprep::kernels::cuda
