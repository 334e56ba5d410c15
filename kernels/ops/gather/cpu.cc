#include "kernels/cpu/row.h"
#include "kernels/ops/gather/op.h"

namespace attnprep::kernels::cpu {
namespace {

// Calls `fill(row, slot)` for each output row that is written. A negative slot stands for zeros.
template <typename Fill>
void ForEachRow(const RowSource& source, const Pages& pages, const Context& context, Fill fill) {
  for (int32_t b = 0; b < source.batch; ++b) source.CheckRequest(b, context);
  for (int32_t row = 0; row < source.rows; ++row) {
    const int32_t slot = source.SlotOf(row, pages, context);
    if (slot != RowSource::kUntouched) fill(row, slot);
  }
}

}  // namespace

void Run(const GatherKv& p, const Context& context) {
  ForEachRow(p.source, p.pages, context, [&](int32_t row, int32_t slot) {
    const Row values =
        slot < 0 ? Row(p.pages.width) : Row::Decode(p.pages, p.pages.At(slot), p.Scale());
    values.Store(p.source.Place(p.out, row));
  });
}

void Run(const GatherIndexKeys& p, const Context& context) {
  std::byte zeros[kIndexWidth] = {};
  ForEachRow(p.source, p.pages, context, [&](int32_t row, int32_t slot) {
    CopyRow(p.pages.row, slot < 0 ? RowAddress{zeros, zeros} : p.pages.At(slot),
            {p.values_out.At(row), p.scales_out.At(row)});
  });
}

}  // namespace attnprep::kernels::cpu
