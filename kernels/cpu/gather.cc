#include <cstring>
#include <utility>
#include <vector>

#include "kernels/cpu/ops.h"
#include "kernels/cpu/row.h"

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

void CopyRow(const RowSize& size, RowAddress from, RowAddress to) {
  std::memcpy(to.values, from.values, size.values);
  std::memcpy(to.scales, from.scales, size.scales);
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

void Run(const MoveRows& p, const Context& context) {
  for (int32_t view = 0; view < p.views; ++view) {
    // A whole move reads all rows before it writes one.
    const RowSize size = p.pages[view].row;
    std::vector<std::pair<std::vector<std::byte>, RowAddress>> held;
    const auto address = [&](std::vector<std::byte>& row) {
      return RowAddress{row.data(), row.data() + size.values};
    };
    for (int32_t pair = 0; pair < p.sources.size; ++pair) {
      const MoveRows::Copy copy = p.CopyOf(view, pair, context, true);
      if (!copy.to.values) continue;
      held.emplace_back(size.values + size.scales, copy.to);
      CopyRow(size, copy.from, address(held.back().first));
    }
    for (auto& [row, to] : held) CopyRow(size, address(row), to);
  }
}

}  // namespace attnprep::kernels::cpu
