#include "kernels/ops/qnorm_rope_kv_insert/task.cuh"

namespace attnprep::kernels::cuda {

int Launch(const QNormRopeKvInsert& p, const LaunchTarget& to) {
  using Tails = QNormRopeKvInsertTask<4, kBlockThreads, QueryWork::kTails>;
  using Copy = QNormRopeKvInsertTask<2, kBlockThreads, QueryWork::kCopy>;
  if (Tails::Takes(p)) return LaunchSpecializedOrGeneral(to, Tails(p));
  if (Copy::Takes(p)) return LaunchSpecializedOrGeneral(to, Copy(p));
  if (int64_t{p.tokens} * p.padded_heads <= kFewHeads) {
    if (const auto error = LaunchSpecialized(to, QNormRopeKvInsertTask<1>(p))) return *error;
  }
  return LaunchSpecializedOrGeneral(to, QNormRopeKvInsertTask<2>(p));
}

}  // namespace attnprep::kernels::cuda
