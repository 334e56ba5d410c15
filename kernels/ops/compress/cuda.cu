#include "kernels/ops/compress/ratio128.cuh"
#include "kernels/ops/compress/ratio4.cuh"

namespace attnprep::kernels::cuda {
namespace {

// With fewer, two SMs for each would leave too much of the GPU idle.
constexpr int32_t kManyGroups = 24;

template <bool kOnline>
cudaError_t LaunchRatio128(const Compress& p, const LaunchTarget& to) {
  using Many = Compress128Task<kOnline, false>;
  if (const auto error = LaunchSpecialized(to, Compress128Task<kOnline, true>(p))) return *error;
  if (!kOnline && p.groups.tokens > kManyGroups * Many::kRatio) {
    if (const auto error = LaunchSpecialized(to, Compress128Task<false, false, 4>(p)))
      return *error;
  }
  return LaunchSpecializedOrGeneral(to, Many(p));
}

}  // namespace

int Launch(const Compress& p, const LaunchTarget& to) {
  if (Compress4Task<kKvWidth>::Takes(p))
    return LaunchSpecializedOrGeneral(to, Compress4Task<kKvWidth>(p));
  if (Compress4Task<kIndexWidth>::Takes(p))
    return LaunchSpecializedOrGeneral(to, Compress4Task<kIndexWidth>(p));
  return p.groups.online() ? LaunchRatio128<true>(p, to) : LaunchRatio128<false>(p, to);
}

}  // namespace attnprep::kernels::cuda
