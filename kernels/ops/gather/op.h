// The gathers. KV rows are decoded to bf16, and index keys keep their bytes.
//
//   out[row] = pages[source.SlotOf(row)]
#ifndef ATTNPREP_KERNELS_OPS_GATHER_OP_H_
#define ATTNPREP_KERNELS_OPS_GATHER_OP_H_

#include "kernels/formats/pages.h"

namespace attnprep::kernels {

// Says which slot each output row of a gather comes from.
struct RowSource {
  enum class Kind : uint8_t {
    kSlots,   // A list of slots.
    kPadded,  // Each request has `request_rows` output rows, and fills them with its last rows.
    kPacked,  // Each request fills the rows from its start.
  };
  static constexpr int32_t kUntouched = INT32_MIN;

  Kind kind;
  int32_t rows;  // In all.
  int32_t batch;
  Divisor request_rows;  // kPadded.
  Divisor ratio;         // kPadded: of seq_lens to rows.
  int32_t offset;        // kPadded.
  Int64s slots;
  Int32s seq_lens;     // For kPacked, absent if a request ends at the next start.
  Int32s gather_lens;  // kPadded; may be absent.
  Int32s starts;       // kPacked.
  Int32s first_rows;   // kPacked; may be absent.
  Int32s requests;     // May be absent.
  BlockTable table;

  // The rows that a request asks for. None, if that makes no sense.
  struct Span {
    int64_t first;
    int64_t count;
    bool sound;
  };
  ATTNPREP_HD Span SpanOf(int32_t b) const {
    int64_t first, count, room;
    if (kind == Kind::kPadded) {
      const int32_t tokens = seq_lens[b];
      const int32_t length = tokens < 0 ? -1 : static_cast<int32_t>(ratio.Quotient(tokens));
      count = gather_lens.Or(b, length);
      first = length - count;
      room = int64_t{request_rows.value()} - offset;
    } else {
      const int64_t start = starts[b], next = starts.Or(b + 1, rows);
      count = seq_lens.data ? seq_lens[b] : next - start;
      first = first_rows.Or(b, 0);
      room = start < 0 ? -1 : Min<int64_t>(next, rows) - start;
    }
    const bool valid = count >= 0 && first >= 0 && first + count <= INT32_MAX && room >= 0;
    return {first, valid ? count : 0, valid && count <= room};
  }

  ATTNPREP_HD void CheckRequest(int32_t b, const Context& context) const {
    if (!SpanOf(b).sound) context.Count(Fault::kLength);
  }

  // A slot; kUntouched; or another negative number for a row of zeros.
  ATTNPREP_HD int32_t SlotOf(int32_t row, const Pages& pages, const Context& context,
                             bool is_leader = true) const {
    int32_t slot;
    if (kind == Kind::kSlots) {
      const int64_t listed = slots[row];
      slot = listed < 0 ? kNone : pages.Has(listed) ? listed : Failed(Fault::kSlot);
    } else {
      const bool padded = kind == Kind::kPadded;
      const int32_t b = padded ? request_rows.Quotient(row) : FindSegment(starts, batch, row);
      if (b < 0) return kUntouched;
      const int64_t i =
          padded ? int64_t{request_rows.Remainder(row)} - offset : int64_t{row} - starts[b];
      const int32_t request = requests.Or(b, b);
      const Span span = SpanOf(b);
      if (i < 0 || i >= span.count) return kUntouched;
      slot = table.Find(request, span.first + i);
    }
    CountIfFailed(slot, context, is_leader);
    return slot;
  }

  // The row's place in an output of [requests, request_rows] rows, or of [rows] rows.
  ATTNPREP_HD std::byte* Place(const Rows& out, int32_t row) const {
    return out.At(request_rows.Quotient(row), request_rows.Remainder(row));
  }
};

struct GatherKv {
  RowSource source;
  Pages pages;
  float kv_scale;
  bool scale_given;
  Rows out;

  // For plain FP8: the caller's, or else the one that wrote the rows.
  ATTNPREP_HD float Scale() const { return scale_given || Written() == 0 ? kv_scale : Written(); }
  ATTNPREP_HD void Conclude(const Context& context) const {
    context.CountIf(scale_given && Written() != 0 && Written() != kv_scale, Fault::kScale);
  }

 private:
  ATTNPREP_HD float Written() const { return pages.guard.record ? pages.guard.record->scale : 0; }
};

struct GatherIndexKeys {
  RowSource source;
  Pages pages;
  Rows values_out;
  Rows scales_out;
};

namespace cpu {
void Run(const GatherKv& p, const Context& context);
void Run(const GatherIndexKeys& p, const Context& context);
}  // namespace cpu
namespace cuda {
int Launch(const GatherKv& p, const LaunchTarget& to);
int Launch(const GatherIndexKeys& p, const LaunchTarget& to);
}  // namespace cuda

}  // namespace attnprep::kernels

#endif  // ATTNPREP_KERNELS_OPS_GATHER_OP_H_
