#include "kernels/ops/qnorm_rope_kv_insert/task.cuh"

namespace attnprep::kernels::cuda {

int Launch(const QNormRopeKvInsert& p, const LaunchTarget& to) {
  using WithoutNorm = QNormRopeKvInsertTask<2, kBlockThreads, false>;
  if (WithoutNorm::Takes(p)) return LaunchSpecializedOrGeneral(to, WithoutNorm(p));
  if (int64_t{p.tokens} * p.padded_heads <= kFewHeads) {
    if (const auto error = LaunchSpecialized(to, QNormRopeKvInsertTask<1>(p))) return *error;
  }
  return LaunchSpecializedOrGeneral(to, QNormRopeKvInsertTask<2>(p));
}

}  // namespace attnprep::kernels::cuda
