#include "kernels/ops/index_map/task.cuh"

namespace attnprep::kernels::cuda {
namespace {

using Kind = IndexMap::Kind;

// With more rows than this, a warp for each fills the GPU.
constexpr int32_t kManyRows = 1024;

// Few rows get a block each, which takes most rows in one pass.
template <Kind kKind, int kWarps, int kEach, int kEachOfMany>
cudaError_t LaunchMap(const IndexMap& p, const LaunchTarget& to) {
  return p.tokens > kManyRows
             ? LaunchSpecializedOrGeneral(to, IndexMapTask<kKind, 1, kEachOfMany>(p))
             : LaunchSpecializedOrGeneral(to, IndexMapTask<kKind, kWarps, kEach>(p));
}

}  // namespace

int Launch(const IndexMap& p, const LaunchTarget& to) {
  switch (p.kind) {
    case Kind::kTopK:
      if (p.columns <= 512) return LaunchMap<Kind::kTopK, 4, 4, 8>(p, to);
      return LaunchMap<Kind::kTopK, 12, 6, 8>(p, to);
    case Kind::kWindow:
      return LaunchMap<Kind::kWindow, 4, 1, 4>(p, to);
    case Kind::kCompressed:
      return LaunchMap<Kind::kCompressed, 4, 8, 8>(p, to);
    case Kind::kCombined:
      return LaunchMap<Kind::kCombined, 4, 5, 20>(p, to);
    default:
      return LaunchMap<Kind::kPools, 20, 4, 17>(p, to);
  }
}

}  // namespace attnprep::kernels::cuda
