#include "kernels/ops/compress/ratio128.cuh"
#include "kernels/ops/compress/ratio4.cuh"

namespace attnprep::kernels::cuda {
namespace {

// With fewer, two SMs for each would leave too much of the GPU idle.
constexpr int32_t kManyGroups = 24;

cudaError_t LaunchRatio128(const Compress& p, const LaunchTarget& to) {
  if (const auto error = LaunchSpecialized(to, Compress128Task<true>(p))) return *error;
  if (p.groups.tokens > kManyGroups * Compress128Task<false>::kRatio) {
    if (const auto error = LaunchSpecialized(to, Compress128Task<false, 4>(p))) return *error;
  }
  return LaunchSpecializedOrGeneral(to, Compress128Task<false>(p));
}

}  // namespace

int Launch(const Compress& p, const LaunchTarget& to) {
  if (Compress4Task<kKvWidth>::Takes(p))
    return LaunchSpecializedOrGeneral(to, Compress4Task<kKvWidth>(p));
  if (Compress4Task<kIndexWidth>::Takes(p))
    return LaunchSpecializedOrGeneral(to, Compress4Task<kIndexWidth>(p));
  return LaunchRatio128(p, to);
}

}  // namespace attnprep::kernels::cuda
