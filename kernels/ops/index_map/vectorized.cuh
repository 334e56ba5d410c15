// The quick way through a row of an index map, for when every entry has a slot.
//
// A lane takes its columns in fours, so an access moves 16 bytes, and the warp checks only the
// largest row and the largest page. Where that fails, the general way (columns.cuh) takes over.
#ifndef ATTNPREP_KERNELS_OPS_INDEX_MAP_VECTORIZED_CUH_
#define ATTNPREP_KERNELS_OPS_INDEX_MAP_VECTORIZED_CUH_

#include <algorithm>

#include "kernels/ops/index_map/columns.cuh"
#include "kernels/ops/index_map/op.h"

namespace attnprep::kernels::cuda {

// One warp maps a row, whose entries are either all listed or all a run.
template <bool kListed>
class VectorizedMap {
  // A lane has kEach columns of each pass, and loads a list kAhead passes ahead.
  static constexpr int kEach = kListed ? 4 : 8;
  static constexpr int kAhead = kListed ? 2 : 1;
  static constexpr int kPassColumns = kEach * kWarpLanes;
  using Values = Columns<kEach>;

 public:
  struct Loaded {
    Values passes[kAhead];
  };

  explicit VectorizedMap(const IndexMap& p)
      : fits_(Aligned(p.out, p.columns) && Aligned(p.indices, p.top_k) && p.ranks.value() == 1 &&
              p.table.column_mask == ~0u && !p.table.slot_map.data && p.table.shift == 0),
        rows_(std::min<uint64_t>(uint64_t{p.table.width} * p.table.page_rows.value(), INT32_MAX)) {}

  ATTNPREP_HD bool fits() const { return fits_; }

  // The first passes of a list of `size` entries.
  ATTNPREP_DEVICE static Loaded Load(const int32_t* list, int32_t size) {
    Loaded loaded;
#pragma unroll
    for (int i = 0; i < kAhead; ++i) loaded.passes[i] = LoadPass(list, size, i * kPassColumns);
    return loaded;
  }

  // Stores passes for as long as every entry has a slot, and returns how many columns that were.
  ATTNPREP_DEVICE int32_t Map(const IndexMap::Entries& entries, Loaded loaded,
                              const BlockTable& table, const int32_t* table_row,
                              int32_t* out) const {
    const int32_t size = entries.size();
    const uint32_t bound = kListed ? Min<uint32_t>(rows_, entries.bound) : rows_;
    table_row = PinInRegister(table_row);
    for (int32_t pass = 0;;) {
#pragma unroll
      for (Values& rows : loaded.passes) {
        if (pass >= size) return size;
        const int32_t first = pass + 4 * Lane();
        if (!kListed)
          rows = Values::Make(
              [&](int i) { return entries.run_start + Min(first + Offset(i), size - 1); });
        if (!AllBelow(rows, bound) ||
            !StoreSlots(rows, table, table_row, out + first, size - first))
          return pass;
        if (kListed) rows = LoadPass(entries.list, size, pass + kAhead * kPassColumns);
        pass += kPassColumns;
      }
    }
  }

  // Writes kNone from column `from` on.
  ATTNPREP_DEVICE static void Pad(int32_t* out, int32_t from, int32_t columns) {
    const int32_t odd = -from & 3;
    if (Lane() < odd) Write(out + from + Lane(), kNone);
#pragma unroll 1
    for (int32_t j = from + odd + 4 * Lane(); j < columns; j += 4 * kWarpLanes)
      Write(out + j, uint4{~0u, ~0u, ~0u, ~0u});
  }

 private:
  static bool Aligned(const Rows& rows, int32_t columns) {
    return (reinterpret_cast<uintptr_t>(rows.data) | rows.strides[0]) % 16 == 0 && columns % 4 == 0;
  }

  // From a lane's first column of a pass to that of its value i.
  static constexpr int Offset(int i) { return i / 4 * 4 * kWarpLanes + i % 4; }

  // Zeros follow the list.
  ATTNPREP_DEVICE static Values LoadPass(const int32_t* list, int32_t size, int32_t pass) {
    Values values;
#pragma unroll
    for (int i = 0; i < kEach; i += 4) {
      const int32_t j = pass + 4 * Lane() + Offset(i);
      const int4 four = j < size ? Read<int4>(list + j) : int4{};
      values.v[i] = four.x;
      values.v[i + 1] = four.y;
      values.v[i + 2] = four.z;
      values.v[i + 3] = four.w;
    }
    return values;
  }

  // Stores nothing and returns false if any of the warp's rows, which the table covers, lacks a
  // page. The entries end `left` columns after this lane's first.
  ATTNPREP_DEVICE static bool StoreSlots(const Values& rows, const BlockTable& table,
                                         const int32_t* table_row, int32_t* out, int32_t left) {
    const Values pages = Values::Make([&](int i) {
      __builtin_assume(rows.v[i] >= 0);
      return Read<int32_t>(
          Advanced(table_row, table.page_rows.Quotient(rows.v[i]), sizeof(int32_t)));
    });
    if (!AllBelow(pages, table.pages)) return false;
    const auto slot = [&](int i) -> uint32_t {
      return kListed || Offset(i) < left ? table.Slot(pages.v[i], rows.v[i]) : kNone;
    };
#pragma unroll
    for (int i = 0; i < kEach; i += 4) {
      if (Offset(i) < left)
        Write(out + Offset(i), uint4{slot(i), slot(i + 1), slot(i + 2), slot(i + 3)});
    }
    return true;
  }

  ATTNPREP_DEVICE static bool AllBelow(const Values& values, uint32_t bound) {
    uint32_t largest = 0;
    Values::Each([&](int i) { largest = max(largest, static_cast<uint32_t>(values.v[i])); });
    return __all_sync(kAllLanes, largest < bound);
  }

  bool fits_;
  uint32_t rows_;  // That the table covers.
};

}  // namespace attnprep::kernels::cuda

#endif  // ATTNPREP_KERNELS_OPS_INDEX_MAP_VECTORIZED_CUH_
