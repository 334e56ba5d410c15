#include "kernels/ops/pack_query/task.cuh"

namespace attnprep::kernels::cuda {
namespace {

// Alone, it is short enough for the choice of output to count.
template <bool kFp8>
struct PackQueryAsTask : PackQueryTask {
  using PackQueryTask::PackQueryTask;

  ATTNPREP_HD void Assume(Assumptions& assumptions) {
    PackQueryTask::Assume(assumptions);
    assumptions.Is(p.fp8, kFp8);
    assumptions.Is(p.round_once, false);
  }
};

}  // namespace

int Launch(const PackQuery& p, const LaunchTarget& to) {
  if (const auto error = LaunchSpecialized(to, PackQueryAsTask<false>(p))) return *error;
  if (const auto error = LaunchSpecialized(to, PackQueryAsTask<true>(p))) return *error;
  return LaunchTasks(to, PackQueryTask(p));
}

}  // namespace attnprep::kernels::cuda
