// The six index maps. A token's row is some listed entries followed by a run of consecutive
// numbers, and each of them i is then translated, usually to
//
//   out[t, j] = table[requests[t]][i / page_rows] * page_rows + i % page_rows
//
// What a row holds is written here once; a device only decides which thread takes which column.
#ifndef ATTNPREP_KERNELS_OPS_INDEX_MAP_OP_H_
#define ATTNPREP_KERNELS_OPS_INDEX_MAP_OP_H_

#include "kernels/formats/pages.h"

namespace attnprep::kernels {

struct IndexMap {
  enum class Kind : uint8_t { kTopK, kWindow, kCompressed, kCombined, kPools };

  // A row's entries before translation.
  struct Entries {
    const int32_t* list = nullptr;  // Null for 0, 1, 2, ...
    int32_t listed = 0;
    int32_t run_start = 0;
    int32_t run = 0;
    // A listed number n, which must be below `bound`, stands for 2^shift columns that count up from
    // `offset + (n << shift)`.
    int32_t bound = 0;
    int32_t offset = 0;
    int32_t shift = 0;
    int32_t status = kNone;  // Or why the row is empty.
    bool cut = false;        // The output has no room for all of them.

    ATTNPREP_HD int32_t size() const { return listed + run; }
  };

  // How a row's entries are translated.
  struct Target {
    enum class Mode : int32_t { kEmpty, kAsIs, kSlots, kGathered } mode = Mode::kEmpty;
    int32_t status = kNone;          // Or a fault to count for the row.
    int32_t start = 0;               // kGathered.
    const int32_t* table = nullptr;  // kSlots.
  };

  Kind kind;
  bool compact;
  bool bounded;  // For kCombined: the gathered rows may cut a window short.
  int32_t tokens;
  int32_t columns;  // Of the output.
  int32_t top_k;    // Of `indices`.
  int32_t window;
  Divisor ratio;
  int32_t translated_tokens;  // The later ones keep their entries as they are.
  Rows indices;
  Int32s requests;
  Liveness live;
  BlockTable table;
  Rows out;
  Vector<int32_t> lengths;
  Vector<int32_t> safe_lengths;  // May be absent.
  Int64s positions;              // For kTopK it may be absent.

  // Context parallelism and prefill, for kTopK.
  Divisor ranks;
  Divisor interleave;
  int32_t rank;
  int32_t rank_stride;
  Int32s prefill_request;
  Int32s prefill_starts;

  // For kCombined.
  Int32s query_starts;
  Int32s seq_lens;
  Int32s gather_lens;
  int32_t request_rows;
  int32_t window_offset;

  // The GPU knows the kind when it compiles, so this and TargetOf take it again.
  ATTNPREP_HD Entries EntriesOf(Kind kind, int32_t t) const {
    if (kind == Kind::kTopK) return TopKEntries(t);
    if (kind == Kind::kCombined) return CombinedEntries(t);
    const int64_t position = positions[t];
    if (!IsPosition(position)) return {.status = Failed(Fault::kPosition)};
    const int32_t seen = position + 1;
    if (kind == Kind::kWindow)
      return {.run_start = seen - Min(seen, window), .run = Min(seen, window)};
    if (kind == Kind::kCompressed) {
      const int32_t rows = ratio.Quotient(seen);
      return {.run = Min(rows, columns), .cut = rows > columns};
    }
    const int32_t pooled = seen / 4 * 4;
    return {
        indices.At<int32_t>(t), Min(pooled, 4 * top_k), pooled, seen - pooled, pooled / 4, 0, 2};
  }

  // Column `j` before translation: a row number, kNone or a fault. `listed` is what the list holds
  // for it. These are selects and not branches, which would cost the GPU twice as much.
  ATTNPREP_HD static int32_t ListedEntry(const Entries& entries, int32_t j, int32_t listed) {
    const uint32_t first = entries.offset + (j & ((1 << entries.shift) - 1));
    const int32_t entry = first + (static_cast<uint32_t>(listed) << entries.shift);
    const int32_t otherwise = listed < 0 ? kNone : Failed(Fault::kIndex);
    return static_cast<uint32_t>(listed) < static_cast<uint32_t>(entries.bound) ? entry : otherwise;
  }
  ATTNPREP_HD static int32_t RunEntry(const Entries& entries, int32_t j) {
    return j < entries.size() ? entries.run_start - entries.listed + j : kNone;
  }

  // What a row's target depends on. Apart from TargetOf, so that it loads beside the position.
  struct Token {
    int32_t t;
    int32_t request;
    int32_t prefill;
    bool live;
  };
  ATTNPREP_HD Token TokenAt(int32_t t, const Context& context) const {
    return {t, requests.Or(t, 0), prefill_request.Or(t, kNone), bool(live(t) & !context.Aborted())};
  }

  ATTNPREP_HD Target TargetOf(Kind kind, const Token& token, const Entries& entries) const {
    const auto [t, request, prefill, is_live] = token;
    if (!is_live) return {};
    if (entries.status != kNone) return {.status = entries.status};
    const int32_t status = entries.cut ? Failed(Fault::kLength) : kNone;
    if (kind != Kind::kTopK && t >= translated_tokens) return {Target::Mode::kAsIs, status};
    if (prefill >= prefill_starts.size || (prefill < 0 && !table.Has(request))) {
      return {.status = Failed(Fault::kRequest)};
    }
    if (prefill < 0)
      return {.mode = Target::Mode::kSlots, .status = status, .table = table.Row(request)};
    const int32_t start = prefill_starts[prefill];
    if (start < 0) return {.status = Failed(Fault::kLength)};
    return {.mode = Target::Mode::kGathered, .start = start};
  }

  // A row number as its rank holds it.
  struct Local {
    int32_t row;
    int32_t owner;
  };
  ATTNPREP_HD Local Localize(uint32_t i) const {
    const uint32_t turn = interleave.Quotient(i);
    return {
        static_cast<int32_t>(ranks.Quotient(turn) * interleave.value() + interleave.Remainder(i)),
        static_cast<int32_t>(ranks.Remainder(turn))};
  }

  // The row of this rank's pages that the top-k entry names, or kNone.
  ATTNPREP_HD int32_t OwnRow(int32_t entry) const {
    const Local local = Localize(entry);
    return (entry >= 0) & (local.owner == rank) ? local.row : kNone;
  }

  // The row of the gathered KV that the top-k entry names, kNone or a fault.
  ATTNPREP_HD int32_t GatheredRow(const Target& target, int32_t entry) const {
    const Local local = Localize(entry);
    const int64_t row = int64_t{local.owner} * rank_stride + target.start + local.row;
    const bool fits = (table.Column(local.row) < table.width) & (row <= INT32_MAX);
    const int32_t checked = fits ? row : Failed(Fault::kIndex);
    return entry < 0 ? kNone : checked;
  }

  // Writes what depends on a row's number of valid entries. Column 0 is written by then.
  ATTNPREP_HD void Finish(int32_t t, const Entries& entries, const Target& target,
                          int32_t valid) const {
    // A combined row is not compacted, and its length must reach the window's entries.
    const bool spans = kind == Kind::kCombined && target.mode != Target::Mode::kEmpty;
    if (lengths.data) lengths[t] = spans ? entries.size() : valid;
    if (!safe_lengths.data) return;
    safe_lengths[t] = valid ? valid : 1;
    if (!valid) out.At<int32_t>(t)[0] = 0;
  }

 private:
  // Only the bound depends on the position, so the list can load beside it.
  ATTNPREP_HD Entries TopKEntries(int32_t t) const {
    const int64_t position = positions.Or(t, 0);
    const int32_t seen = ratio.Quotient(static_cast<uint32_t>(position) + 1);
    return {.list = indices.At<int32_t>(t),
            .listed = top_k,
            .bound = positions.data ? seen : INT32_MAX,
            .status = IsPosition(position) ? kNone : Failed(Fault::kPosition)};
  }

  ATTNPREP_HD Entries CombinedEntries(int32_t t) const {
    const int64_t token = int64_t{t} + query_starts[0];
    const int32_t b = FindSegment(query_starts, query_starts.size, token);
    if (b < 0 || b >= seq_lens.size) return {};
    const int64_t seq_len = seq_lens[b];
    const int64_t seen = seq_len - query_starts[b + 1] + token + 1;
    const int64_t gathered = seen - (seq_len - gather_lens[b]);  // Up to this token.
    const int64_t run = Min<int64_t>(bounded && gathered > 0 ? Min(gathered, seen) : seen, window);
    const int64_t first = window_offset + gathered - run;
    if (!IsPosition(seen - 1) || first < window_offset || first + run > request_rows) {
      return {.status = Failed(Fault::kLength)};
    }
    const int32_t offset = b * request_rows;
    return {indices.data ? indices.At<int32_t>(t) : nullptr,
            Min<int32_t>(ratio.Quotient(seen), top_k),
            static_cast<int32_t>(offset + first),
            static_cast<int32_t>(run),
            Min<int32_t>(ratio.Quotient(seen), window_offset),
            offset};
  }
};

namespace cpu {
void Run(const IndexMap& p, const Context& context);
}
namespace cuda {
int Launch(const IndexMap& p, const LaunchTarget& to);
}

}  // namespace attnprep::kernels

#endif  // ATTNPREP_KERNELS_OPS_INDEX_MAP_OP_H_
