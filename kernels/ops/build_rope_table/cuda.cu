#include "kernels/cuda/launch.cuh"
#include "kernels/ops/build_rope_table/op.h"

namespace attnprep::kernels::cuda {
namespace {

// One warp for each position.
struct BuildRopeTableTask : Task<BuildRopeTable> {
  static_assert(BuildRopeTable::kPairs == kWarpLanes);

  explicit BuildRopeTableTask(const Params& params)
      : Task{.blocks = BlocksOfWarps(params.positions), .p = params} {}

  ATTNPREP_DEVICE void Run(const Context&, uint32_t block) const {
    const int32_t position = GridWarp(block);
    if (position < p.positions) p.Run(position, Lane());
  }
};

}  // namespace

int Launch(const BuildRopeTable& p, const LaunchTarget& to) {
  return LaunchTasks(to, BuildRopeTableTask(p));
}

}  // namespace attnprep::kernels::cuda
