// A warp's share of an index map's row: kEach columns in each lane. Neighbouring lanes have
// neighbouring columns, so rows need no alignment and compacted stores stay contiguous.
#ifndef ATTNPREP_KERNELS_OPS_INDEX_MAP_COLUMNS_CUH_
#define ATTNPREP_KERNELS_OPS_INDEX_MAP_COLUMNS_CUH_

#include "kernels/cuda/warp.cuh"
#include "kernels/formats/pages.h"

namespace attnprep::kernels::cuda {

template <int kEach>
struct Columns {
  int32_t v[kEach];

  template <typename F>
  ATTNPREP_DEVICE static void Each(F f) {
#pragma unroll
    for (int i = 0; i < kEach; ++i) f(i);
  }

  // The columns whose value i is `f(i)`.
  template <typename F>
  ATTNPREP_DEVICE static Columns Make(F f) {
    Columns columns;
    Each([&](int i) { columns.v[i] = f(i); });
    return columns;
  }

  // This lane's first entry is at `list`, and its others are kStep apart. The list ends `left`
  // columns on, and kNone follows it.
  template <int kStep = kWarpLanes>
  ATTNPREP_DEVICE static Columns Load(const int32_t* list, int32_t left) {
    return Make([&](int i) { return ReadOr(i * kWarpLanes < left, list + i * kStep, kNone); });
  }

  // The pages that hold these rows, or kNone. Every load is issued before the first is used.
  ATTNPREP_DEVICE Columns Pages(const BlockTable& table, const int32_t* table_row) const {
    return Make([&](int i) {
      const uint32_t column = table.Column(v[i]);
      return ReadOr(v[i] >= 0 && column < table.width, Advanced(table_row, column, sizeof(int32_t)),
                    kNone);
    });
  }

  // Replaces rows by their slots as BlockTable::Find would, or by kNone, and returns how many of
  // this lane's have one.
  ATTNPREP_DEVICE int32_t ToSlots(const BlockTable& table, const Columns& pages,
                                  const Context& context) {
    int32_t found = kEach, failed = 0;  // The second only in its sign.
    const Columns slots = Make([&](int i) {
      const int32_t slot = table.Slot(pages.v[i], v[i]);
      return static_cast<uint32_t>(pages.v[i]) < table.pages ? slot : kNone;
    });
    Each([&](int i) {
      found += slots.v[i] >> 31;
      failed |= slots.v[i] & ~v[i];
    });
    if (failed < 0) {
      int32_t bad = 0, past_table = 0;
      Each([&](int i) {
        bad += (slots.v[i] & ~v[i]) < 0;
        past_table += v[i] >= 0 && table.Column(v[i]) >= table.width;
      });
      context.Count(Fault::kIndex, past_table);
      context.Count(Fault::kPage, bad - past_table);
    }
    *this = slots;
    if (!table.slot_map.data) return found;
    Each([&](int i) { v[i] = v[i] < 0 ? kNone : table.Mapped(v[i]); });
    return DropFailed(Fault::kSlot, context);
  }

  // Counts the values below kNone, makes them kNone, and returns how many of this lane's are valid.
  ATTNPREP_DEVICE int32_t DropFailed(Fault fault, const Context& context) {
    int32_t valid = 0, failed = 0;
    Each([&](int i) {
      valid += v[i] >= 0;
      failed += v[i] < kNone;
      v[i] = max(v[i], kNone);
    });
    context.CountIf(failed > 0, fault, failed);
    return valid;
  }

  ATTNPREP_DEVICE void StoreFirst(int32_t columns, int32_t* out) const {
    out = PinInRegister(out + Lane());
    const int32_t left = columns - Lane();
    Each([&](int i) { WriteIf(i * kWarpLanes < left, out + i * kWarpLanes, v[i]); });
  }

  ATTNPREP_DEVICE void StoreValid(int32_t* out) const {
    out = PinInRegister(out);
    const uint32_t lower_lanes = (1u << Lane()) - 1;
    uint32_t stored = 0;
    Each([&](int i) {
      const uint32_t lanes = __ballot_sync(kAllLanes, v[i] >= 0);
      WriteIf(v[i] >= 0, Advanced(out, stored + __popc(lanes & lower_lanes), sizeof(int32_t)),
              v[i]);
      stored += __popc(lanes);
    });
  }
};

}  // namespace attnprep::kernels::cuda

#endif  // ATTNPREP_KERNELS_OPS_INDEX_MAP_COLUMNS_CUH_
