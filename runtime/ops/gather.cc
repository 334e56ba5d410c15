#include <algorithm>

#include "runtime/ops/fields.h"
#include "runtime/ops/registry.h"

namespace attnprep::runtime {
namespace {

using kernels::RowSource;

// The field that states an output's rows, unless the caller's own tensor will.
Size OutputRows(Checker& c, Field field, uint32_t rows, const v1::Tensor& out) {
  Size size("rows", kMaxRows);
  if (rows != 0 || !Given(out)) c.Decide(size, field, rows);
  return size;
}

// The fields that find each request's rows.
template <typename Op>
void RequestsIn(Checker& c, const Op& op, const kernels::Pages& pages, int32_t batch,
                RowSource& source) {
  source.batch = batch;
  source.requests = OptionalInt32sIn(c, "requests", op.requests(), batch);
  source.table = TableIn(c, "block_table", op.block_table(), pages);
  c.Require(source.requests.data || source.table.requests >= batch, "block_table.table",
            "has %d rows, but there are %d requests", source.table.requests, batch);
}

template <typename Op>
kernels::GatherKv GatherKvIn(Checker& c, const Op& op, RowSource::Kind kind, Size& batch) {
  kernels::GatherKv p = {.source = {.kind = kind}};
  p.pages = c.View("view", op.view(), Checker::kRead, kernels::KvFormats::kIds);
  p.kv_scale = KvScale(c, op, p.pages);
  p.scale_given = op.has_kv_scale();
  p.source.seq_lens = Int32sIn(c, "seq_lens", op.seq_lens(), batch);
  RequestsIn(c, op, p.pages, *batch, p.source);
  return p;
}

const bool kGatherPadded = RegisterCheck([](const v1::GatherPadded& op, Checker& c) {
  Size batch = Size::Requests(), rows = OutputRows(c, "out_rows", op.out_rows(), op.out());
  kernels::GatherKv p = GatherKvIn(c, op, RowSource::Kind::kPadded, batch);
  p.source.gather_lens = OptionalInt32sIn(c, "gather_lens", op.gather_lens(), batch);
  p.source.ratio = kernels::Divisor(c.InRange("ratio", std::max(op.ratio(), 1u), 1, kMaxColumns));
  p.out = c.Out("out", op.out(), {kBf16}, {batch, rows, p.pages.width}).rows();
  p.source.offset = c.InRange("offset", op.offset(), 0, *rows);
  c.Require(int64_t{*batch} * *rows <= kMaxRows, "out", "has %d x %d rows, but the limit is %d",
            *batch, *rows, kMaxRows);
  if (!c.ok() || !p.out.data) return;
  p.source.rows = *batch * *rows;
  p.source.request_rows = kernels::Divisor(*rows);
  c.Emit(p);
});

const bool kGatherPacked = RegisterCheck([](const v1::GatherPacked& op, Checker& c) {
  Size batch = Size::Requests(), rows = OutputRows(c, "rows", op.rows(), op.out());
  kernels::GatherKv p = GatherKvIn(c, op, RowSource::Kind::kPacked, batch);
  p.source.starts = Int32sIn(c, "row_starts", op.row_starts(), batch);
  p.source.first_rows = OptionalInt32sIn(c, "first_rows", op.first_rows(), batch);
  p.out = c.Out("out", op.out(), {kBf16}, {rows, p.pages.width}).rows();
  p.source.rows = *rows;
  if (*rows > 0 && *batch > 0) c.Emit(p);
});

const bool kGatherIndexKeys = RegisterCheck([](const v1::GatherIndexKeys& op, Checker& c) {
  kernels::GatherIndexKeys p = {};
  p.pages = IndexView(c, op.view(), Checker::kRead);
  Size rows("rows", kMaxRows);
  if (Given(op.slots())) {
    c.Require(!Given(op.row_starts()), "slots", "is given, and so is row_starts; give one");
    p.source.kind = RowSource::Kind::kSlots;
    p.source.slots = Int64sIn(c, "slots", op.slots(), rows);
    if (op.rows() != 0) c.Decide(rows, "rows", op.rows());
  } else {
    Size starts("starts", kMaxTokens);
    rows = OutputRows(c, "rows", op.rows(), op.values_out());
    p.source.kind = RowSource::Kind::kPacked;
    p.source.starts = Int32sIn(c, "row_starts", op.row_starts(), starts);
    c.Require(*starts > 0, "row_starts",
              "is empty, but needs one entry more than there are requests");
    RequestsIn(c, op, p.pages, *starts - 1, p.source);
  }
  const bool fp8 = TraitsOf(p.pages.encoding.format).e4m3;
  p.values_out = c.Out("values_out", op.values_out(), {fp8 ? kFp8 : kUint8, fp8 ? kUint8 : kFp8},
                       {rows, p.pages.row.values})
                     .rows();
  const Bound scales = c.Out("scales_out", op.scales_out(), {kUint8}, {rows, p.pages.row.scales},
                             Checker::kElements);
  c.Require((reinterpret_cast<uintptr_t>(scales.data) | scales.strides[0]) % sizeof(uint32_t) == 0,
            "scales_out", "has rows that are not aligned to 4 bytes");
  p.scales_out = scales.rows();
  p.source.rows = *rows;
  if (*rows > 0) c.Emit(p);
});

}  // namespace
}  // namespace attnprep::runtime
