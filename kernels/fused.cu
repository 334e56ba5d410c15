#include <optional>
#include <tuple>

#include "kernels/fused.h"
#include "kernels/ops/clear_indices/task.cuh"
#include "kernels/ops/compress/ratio128.cuh"
#include "kernels/ops/compress/ratio4.cuh"
#include "kernels/ops/index_key_insert/task.cuh"
#include "kernels/ops/index_query/task.cuh"
#include "kernels/ops/mla_insert/task.cuh"
#include "kernels/ops/pack_query/task.cuh"
#include "kernels/ops/pool_index_keys/task.cuh"
#include "kernels/ops/qnorm_rope_kv_insert/task.cuh"
#include "kernels/ops/rms_norm/task.cuh"
#include "kernels/ops/rotate_query/task.cuh"

namespace attnprep::kernels::cuda {
namespace {

// Makes `task` of the first of `ops` that it takes, and removes that one.
template <typename T>
bool Take(std::vector<const Op*>& ops, T& task) {
  const auto taken = std::ranges::find_if(ops, [](const Op* op) {
    const auto* params = std::get_if<typename T::Params>(op);
    return params && T::Takes(*params);
  });
  if (taken == ops.end()) return false;
  task = T(std::get<typename T::Params>(**taken));
  ops.erase(taken);
  return true;
}

template <typename Params>
bool Holds(const std::vector<const Op*>& ops) {
  return std::ranges::any_of(ops, [](const Op* op) { return std::holds_alternative<Params>(*op); });
}

// For a launch with two tasks of one type.
template <typename T>
struct Another : T {
  using T::T;
};

// Beyond this, separate launches are faster: each gets the occupancy that suits it.
constexpr uint64_t kMaxThreads = 1 << 20;

// Empty if fewer than two operations fit, or if they have more than kMaxThreads threads.
template <typename... Tasks>
std::optional<cudaError_t> TryFused(std::vector<const Op*>& pending, const LaunchTarget& to) {
  std::vector<const Op*> rest = pending;
  return std::apply(
      [&](Tasks... tasks) -> std::optional<cudaError_t> {
        if ((Take(rest, tasks) + ...) < 2 ||
            ((uint64_t{tasks.blocks} * Tasks::kThreads) + ...) > kMaxThreads)
          return {};
        pending = rest;
        return LaunchSpecializedOrGeneral(to.Part(true, pending.empty()), tasks...);
      },
      std::tuple<Tasks...>());
}

}  // namespace

int LaunchFused(std::vector<const Op*>& pending, const LaunchTarget& to) {
  using Insert = QNormRopeKvInsertTask<2, kCompressorThreads>;
  std::optional<cudaError_t> result =
      TryFused<Compress4Task<kKvWidth>, Compress4Task<kIndexWidth>,
               FewIndexQueriesTask<IndexRowLayout, IndexFp8, kCompressorThreads>, Insert>(pending,
                                                                                          to);
  if (!result) result = TryFused<Compress128Task<false, true>, Insert>(pending, to);
  if (!result) result = TryFused<Compress128Task<true, true>, Insert>(pending, to);
  // A layer of V3.2 or GLM in two stages, either side of the query projections; or else in one.
  if (!result && Holds<RmsNorm>(pending)) {
    result =
        TryFused<IndexKeyInsertTask<>, MlaInsertTask, RmsNormTask, ClearIndicesTask>(pending, to);
  }
  if (!result) result = TryFused<RmsNormTask, QNormRopeKvInsertTask<2>>(pending, to);
  if (!result) result = TryFused<RmsNormTask, Another<RmsNormTask>>(pending, to);
  if (!result && Holds<RotateQuery>(pending) && Holds<MlaInsert>(pending)) {
    result = TryFused<IndexKeyInsertTask<>, MlaInsertTask,
                      FewIndexQueriesTask<IndexRowLayout, IndexFp8>, RotateQueryTask>(pending, to);
  }
  if (!result && Holds<RotateQuery>(pending)) {
    result = TryFused<FewIndexQueriesTask<IndexRowLayout, IndexFp8>, RotateQueryTask>(pending, to);
  }
  if (!result) {
    result = TryFused<PoolIndexKeysTask<true>, IndexKeyInsertTask<>, MlaInsertTask,
                      FewIndexQueriesTask<IndexRowLayout, IndexFp8>, PackQueryTask>(pending, to);
  }
  return result.value_or(cudaSuccess);
}

}  // namespace attnprep::kernels::cuda
