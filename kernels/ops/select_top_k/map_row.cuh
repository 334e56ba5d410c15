// One row of an index map that has a list, by all threads of the block that made the list.
#ifndef ATTNPREP_KERNELS_OPS_SELECT_TOP_K_MAP_ROW_CUH_
#define ATTNPREP_KERNELS_OPS_SELECT_TOP_K_MAP_ROW_CUH_

#include "kernels/ops/select_top_k/block_scan.cuh"
#include "kernels/ops/select_top_k/op.h"

namespace attnprep::kernels::cuda {

// A thread takes `kEach` neighbouring columns of each pass.
// Threads may see an abort at different times, so the barriers depend on parameters alone.
template <int kEach>
ATTNPREP_DEVICE void MapRow(const IndexMap& p, int32_t t, BlockScan& scan, const Context& context) {
  using Mode = IndexMap::Target::Mode;
  const IndexMap::Token token = p.TokenAt(t, context);
  const IndexMap::Entries entries = p.EntriesOf(p.kind, t);
  const IndexMap::Target target = p.TargetOf(p.kind, token, entries);
  int32_t* out = p.out.At<int32_t>(t);
  int32_t valid = 0;
#pragma unroll 1
  for (int32_t pass = 0; pass < p.columns; pass += kEach * kSelectThreads) {
    const int32_t first = pass + threadIdx.x * kEach;
    int32_t results[kEach];
#pragma unroll
    for (int i = 0; i < kEach; ++i) {
      const int32_t j = first + i;
      const int32_t listed = j < entries.listed ? entries.list[j >> entries.shift] : kNone;
      const int32_t entry = j < entries.listed ? IndexMap::ListedEntry(entries, j, listed)
                                               : IndexMap::RunEntry(entries, j);
      results[i] = target.mode == Mode::kEmpty ? kNone : entry;
    }
    if (target.mode == Mode::kSlots) {
      // Without the branch for a slot map in each lookup, their loads overlap.
      BlockTable direct = p.table;
      direct.slot_map = {};
#pragma unroll
      for (int32_t& result : results) {
        const int32_t row = p.OwnRow(result);
        const int32_t slot = direct.Find(token.request, row, row >= 0);
        result = result < 0 ? result : slot;
      }
      if (p.table.slot_map.data) {
#pragma unroll
        for (int32_t& result : results) result = result < 0 ? result : p.table.Mapped(result);
      }
    } else if (target.mode == Mode::kGathered) {
#pragma unroll
      for (int32_t& result : results) result = result < 0 ? result : p.GatheredRow(target, result);
    }

    uint32_t count = 0;
#pragma unroll
    for (const int32_t result : results) count += result >= 0;
    const BlockScan::Sums sums = scan.OfThreads(count);
    int32_t at = p.compact ? valid + sums.before : first;
    valid += sums.total;
#pragma unroll
    for (const int32_t result : results) {
      if ((result >= 0 || !p.compact) && at < p.columns) out[at++] = result < 0 ? kNone : result;
      CountIfFailed(result, context);
    }
  }
  if (p.compact) {
    for (int32_t j = valid + threadIdx.x; j < p.columns; j += kSelectThreads) out[j] = kNone;
  }
  // If Finish overwrites column 0, this is the thread that wrote it.
  if (threadIdx.x == 0) p.Finish(t, entries, target, valid);
  CountIfFailed(target.status, context, threadIdx.x == 0);
}

}  // namespace attnprep::kernels::cuda

#endif  // ATTNPREP_KERNELS_OPS_SELECT_TOP_K_MAP_ROW_CUH_
