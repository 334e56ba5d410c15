// pages[v][destinations[i]] = pages[v][sources[i]], for each view v. All are read before any is
// written.
#ifndef ATTNPREP_KERNELS_OPS_MOVE_ROWS_OP_H_
#define ATTNPREP_KERNELS_OPS_MOVE_ROWS_OP_H_

#include "kernels/formats/pages.h"

namespace attnprep::kernels {

// A move, or one leg of it.
struct MoveRows {
  static constexpr int kMaxViews = 12;  // Keeps the parameters near a kilobyte.

  // A whole move needs no scratch. It is for few pairs in views that share no bytes.
  enum class Leg : uint8_t { kToScratch, kFromScratch, kWhole };
  static constexpr int kMaxWholePairs = 256;

  Leg leg;
  int32_t views;
  Int64s sources;
  Int64s destinations;
  Pages pages[kMaxViews];
  std::byte* scratch[kMaxViews];

  ATTNPREP_HD static int32_t ScratchBytes(const RowSize& row) {
    return RoundUp(row.values + row.scales, 16);
  }

  struct Copy {
    RowAddress from;
    RowAddress to;  // Null to skip the pair.
  };
  ATTNPREP_HD Copy CopyOf(int32_t view, int32_t pair, const Context& context,
                          bool is_leader) const {
    const Pages& p = pages[view];
    const int64_t source = sources[pair], destination = destinations[pair];
    const bool wanted = !context.Aborted() & (source >= 0) & (destination >= 0);
    const bool inside = p.Has(source) & p.Has(destination);
    const bool barred = p.guard.Barred();
    context.CountIf(wanted & (barred | !inside) & is_leader & (leg != Leg::kFromScratch),
                    inside ? Fault::kStep : Fault::kSlot);
    if (!(wanted & inside) | barred) return {};
    std::byte* values = scratch[view] + int64_t{pair} * ScratchBytes(p.row);
    const RowAddress parked = {values, values + p.row.values};
    return {leg == Leg::kFromScratch ? parked : p.At(source),
            leg == Leg::kToScratch ? parked : p.At(destination)};
  }
};

namespace cpu {
void Run(const MoveRows& p, const Context& context);
}
namespace cuda {
int Launch(const MoveRows& p, const LaunchTarget& to);
}

}  // namespace attnprep::kernels

#endif  // ATTNPREP_KERNELS_OPS_MOVE_ROWS_OP_H_
