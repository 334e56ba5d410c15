#include "kernels/ops/index_query/task.cuh"

namespace attnprep::kernels::cuda {
namespace {

// Beyond this many, index queries gain more from several rounds in a warp than from more warps.
constexpr int64_t kManyHeads = 16384;

// Empty unless the settings are those assumed for this format.
template <typename F>
std::optional<cudaError_t> LaunchSpecializedFor(const IndexQuery& p, const LaunchTarget& to) {
  const int64_t heads = int64_t{p.tokens} * p.heads;
  if (heads <= kFewHeads)
    return LaunchSpecialized(to, FewIndexQueriesTask<WarpIndexRowLayout, F, 2 * kBlockThreads>(p));
  if (heads > kManyHeads) return LaunchSpecialized(to, IndexQueryTask<F>(p));
  if (const auto error = LaunchSpecialized(to, FewRotatedIndexQueriesTask(p))) return error;
  return LaunchSpecialized(to, FewIndexQueriesTask<IndexRowLayout, F>(p));
}

}  // namespace

int Launch(const IndexQuery& p, const LaunchTarget& to) {
  std::optional<cudaError_t> error;
  IndexQueryFormats::Visit(p.encoding.format,
                           [&]<typename F>(F) { error = LaunchSpecializedFor<F>(p, to); });
  return error ? *error : LaunchTasks(to, IndexQueryTask<IndexFp8>(p));
}

}  // namespace attnprep::kernels::cuda
