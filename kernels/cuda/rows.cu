// Launches of the operations that treat each row on its own.
#include "kernels/cuda/attention_inputs.cuh"
#include "kernels/cuda/indexer.cuh"
#include "kernels/cuda/mla.cuh"
#include "kernels/cuda/ops.cuh"

namespace attnprep::kernels::cuda {
namespace {

// Up to this many heads in all, each can have a warp and that warp a scheduler.
constexpr int64_t kFewHeads = 512;
// Beyond this many, index queries gain more from several rounds in a warp than from more warps.
constexpr int64_t kManyHeads = 16384;

// Empty unless the settings are the usual ones for this format.
template <PageFormat kFormat>
std::optional<cudaError_t> LaunchIfUsualFor(const IndexQuery& p, const Destination& to) {
  const int64_t heads = int64_t{p.tokens} * p.heads;
  if (heads <= kFewHeads)
    return LaunchIfUsual(to, FewIndexQueriesTask<QuadLayout, kFormat, 2 * kBlockThreads>(p));
  if (heads > kManyHeads) return LaunchIfUsual(to, IndexQueryTask<kFormat>(p));
  if (const auto error = LaunchIfUsual(to, FewRotatedIndexQueriesTask(p))) return error;
  return LaunchIfUsual(to, FewIndexQueriesTask<IndexRowLayout, kFormat>(p));
}

}  // namespace

cudaError_t Launch(const QNormRopeKvInsert& p, const Destination& to) {
  if (int64_t{p.tokens} * p.padded_heads <= kFewHeads) {
    if (const auto error = LaunchIfUsual(to, QNormRopeKvInsertTask<1>(p))) return *error;
  }
  return LaunchUsualOrNot(to, QNormRopeKvInsertTask<2>(p));
}

cudaError_t Launch(const RmsNorm& p, const Destination& to) {
  return LaunchTasks(to, RmsNormTask(p));
}

cudaError_t Launch(const RotateQuery& p, const Destination& to) {
  return LaunchTasks(to, RotateQueryTask(p));
}

cudaError_t Launch(const ClearIndices& p, const Destination& to) {
  return LaunchTasks(to, ClearIndicesTask(p));
}

cudaError_t Launch(const MlaInsert& p, const Destination& to) {
  return LaunchUsualOrNot(to, MlaInsertTask(p));
}

cudaError_t Launch(const PackQuery& p, const Destination& to) {
  return LaunchTasks(to, PackQueryTask(p));
}

cudaError_t Launch(const IndexQuery& p, const Destination& to) {
  if (const auto error = LaunchIfUsualFor<PageFormat::kIndexFp8>(p, to)) return *error;
  if (const auto error = LaunchIfUsualFor<PageFormat::kIndexMxfp4>(p, to)) return *error;
  return LaunchTasks(to, IndexQueryTask<PageFormat::kIndexFp8>(p));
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
