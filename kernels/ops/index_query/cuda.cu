#include "kernels/ops/index_query/task.cuh"

namespace attnprep::kernels::cuda {
namespace {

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

int Launch(const IndexQuery& p, const Destination& to) {
  if (const auto error = LaunchIfUsualFor<PageFormat::kIndexFp8>(p, to)) return *error;
  if (const auto error = LaunchIfUsualFor<PageFormat::kIndexMxfp4>(p, to)) return *error;
  return LaunchTasks(to, IndexQueryTask<PageFormat::kIndexFp8>(p));
}

}  // namespace attnprep::kernels::cuda
