#include <utility>
#include <vector>

#include "kernels/cpu/row.h"
#include "kernels/ops/move_rows/op.h"

namespace attnprep::kernels::cpu {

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
