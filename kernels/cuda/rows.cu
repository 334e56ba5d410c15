// Launches of the operations that treat each row on its own.
#include "kernels/cuda/attention_inputs.cuh"
#include "kernels/cuda/indexer.cuh"
#include "kernels/cuda/ops.cuh"

namespace attnprep::kernels::cuda {
namespace {

// Up to this many heads in all, each can have a warp and that warp a scheduler.
constexpr int64_t kFewHeads = 512;

}  // namespace

cudaError_t Launch(const QNormRopeKvInsert& p, const Destination& to) {
  if (int64_t{p.tokens} * p.padded_heads <= kFewHeads) {
    if (const auto error = LaunchIfUsual(to, QNormRopeKvInsertTask<1>(p))) return *error;
  }
  return LaunchUsualOrNot(to, QNormRopeKvInsertTask<2>(p));
}

cudaError_t Launch(const MlaInsert& p, const Destination& to) {
  if (p.slots.size <= kFewTokens) {
    if (const auto error = LaunchIfUsual(to, MlaInsertTask<true>(p))) return *error;
  }
  return LaunchUsualOrNot(to, MlaInsertTask<false>(p));
}

cudaError_t Launch(const PackQuery& p, const Destination& to) {
  return LaunchTasks(to, PackQueryTask(p));
}

cudaError_t Launch(const IndexQuery& p, const Destination& to) {
  const int64_t heads = int64_t{p.tokens} * p.heads;
  if (heads <= kFewHeads) {
    if (const auto error = LaunchIfUsual(to, FewIndexQueriesTask<PageFormat::kIndexFp8>(p)))
      return *error;
    if (const auto error = LaunchIfUsual(to, FewIndexQueriesTask<PageFormat::kIndexMxfp4>(p)))
      return *error;
  } else if (heads <= 8 * kFewHeads) {
    if (const auto error = LaunchIfUsual(to, IndexQueryTask<true>(p))) return *error;
  }
  return LaunchUsualOrNot(to, IndexQueryTask<false>(p));
}

cudaError_t Launch(const IndexKeyInsert& p, const Destination& to) {
  // Its warps are so short that starting a small block for each four would take longer.
  if (p.slots.size > 4 * kFewTokens) {
    if (const auto error = LaunchIfUsual(to, IndexKeyInsertTask<2 * kBlockThreads>(p)))
      return *error;
  }
  return LaunchUsualOrNot(to, IndexKeyInsertTask(p));
}

}  // namespace attnprep::kernels::cuda
