// The usual map of a selection, in a fifth of MapRow's instructions: a top-k on one rank, whose
// entries all have a slot in a plain table, or a row in the gathered KV.
#ifndef ATTNPREP_KERNELS_OPS_SELECT_TOP_K_DIRECT_MAP_CUH_
#define ATTNPREP_KERNELS_OPS_SELECT_TOP_K_DIRECT_MAP_CUH_

#include <bit>

#include "kernels/ops/select_top_k/sources.cuh"

namespace attnprep::kernels::cuda {

inline bool HoldsGroups(const Rows& rows) {
  return (reinterpret_cast<uintptr_t>(rows.data) | rows.strides[0]) % sizeof(Words) == 0;
}

// A token's. It does not depend on the selection, so one warp works it out beforehand.
struct alignas(16) DirectMap {
  const int32_t* table;
  int32_t* out;      // Null if the token has no direct map.
  int32_t limit;     // Entries must be below it.
  uint32_t lookups;  // The same, or 0 for gathered rows.
  uint32_t shift;
  uint32_t pages;
  uint32_t page_stride_rows;
  uint32_t row_mask;
  uint32_t start;

  static bool Takes(const IndexMap& p) {
    return p.kind == IndexMap::Kind::kTopK && p.ranks.value() == 1 && !p.table.slot_map.data &&
           p.table.shift == 0 && p.table.column_mask == ~0u &&
           std::has_single_bit(p.table.page_rows.value()) && HoldsGroups(p.out);
  }

  ATTNPREP_DEVICE static DirectMap Of(const IndexMap& p, int32_t t, const Context& context) {
    constexpr auto kTopK = IndexMap::Kind::kTopK;
    const IndexMap::Token token = p.TokenAt(t, context);
    const IndexMap::Entries entries = p.EntriesOf(kTopK, t);
    const IndexMap::Target target = p.TargetOf(kTopK, token, entries);
    const uint32_t in_page = p.table.page_rows.value() - 1, shift = __popc(in_page);
    const int32_t limit = Min<uint64_t>(Min(entries.bound, INT32_MAX - target.start),
                                        uint64_t{p.table.width} << shift);
    const bool looks_up = target.table != nullptr;
    return {.table = target.table,
            .out = target.mode == IndexMap::Target::Mode::kEmpty ? nullptr : p.out.At<int32_t>(t),
            .limit = limit,
            .lookups = looks_up ? limit : 0u,
            .shift = shift,
            .pages = looks_up ? p.table.pages : 1,
            .page_stride_rows = p.table.page_stride_rows,
            .row_mask = looks_up ? in_page : ~0u,
            .start = static_cast<uint32_t>(target.start)};
  }

  // Brings into L1 the table's entries for the first `rows` rows, a sector for each thread.
  ATTNPREP_DEVICE void PrefetchTable(uint32_t rows) const {
    const uint32_t column = threadIdx.x * 8;
    if (uint64_t{column} << shift < Min(rows, lookups))
      asm volatile("prefetch.global.L1 [%0];" : : "l"(table + column));
  }

  // What Slots needs of memory.
  ATTNPREP_DEVICE Words PagesOf(const Words& entries) const {
    Words found;
#pragma unroll
    for (int i = 0; i < Words::kSize; ++i)
      found.v[i] = ReadOr(entries.v[i] < lookups, table + (entries.v[i] >> shift), 0);
    return found;
  }

  // -1 stays. It sets `failed` if any other entry has no slot.
  ATTNPREP_DEVICE Words Slots(const Words& entries, const Words& found, bool& failed) const {
    Words slots;
    int32_t last = kNone;
    uint32_t page = 0;
#pragma unroll
    for (int i = 0; i < Words::kSize; ++i) {
      const int32_t entry = entries.v[i];
      slots.v[i] = (found.v[i] * page_stride_rows + start + (entry & row_mask)) | entry >> 31;
      last = max(last, entry);
      page = max(page, found.v[i]);
    }
    failed |= (last >= limit) | (page >= pages);
    return slots;
  }
};

}  // namespace attnprep::kernels::cuda

#endif  // ATTNPREP_KERNELS_OPS_SELECT_TOP_K_DIRECT_MAP_CUH_
