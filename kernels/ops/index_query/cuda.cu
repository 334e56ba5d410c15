#include "kernels/ops/index_query/task.cuh"

namespace attnprep::kernels::cuda {
namespace {

// Beyond this many, index queries gain more from several rounds in a warp than from more warps.
constexpr int64_t kManyHeads = 16384;

// Empty unless the settings are those assumed for this format.
template <PageFormat kFormat>
std::optional<cudaError_t> LaunchSpecializedFor(const IndexQuery& p, const LaunchTarget& to) {
  const int64_t heads = int64_t{p.tokens} * p.heads;
  if (heads <= kFewHeads)
    return LaunchSpecialized(
        to, FewIndexQueriesTask<WarpIndexRowLayout, kFormat, 2 * kBlockThreads>(p));
  if (heads > kManyHeads) return LaunchSpecialized(to, IndexQueryTask<kFormat>(p));
  if (const auto error = LaunchSpecialized(to, FewRotatedIndexQueriesTask(p))) return error;
  return LaunchSpecialized(to, FewIndexQueriesTask<IndexRowLayout, kFormat>(p));
}

}  // namespace

int Launch(const IndexQuery& p, const LaunchTarget& to) {
  if (const auto error = LaunchSpecializedFor<PageFormat::kIndexFp8>(p, to)) return *error;
  if (const auto error = LaunchSpecializedFor<PageFormat::kIndexMxfp4>(p, to)) return *error;
  return LaunchTasks(to, IndexQueryTask<PageFormat::kIndexFp8>(p));
}

}  // namespace attnprep::kernels::cuda
