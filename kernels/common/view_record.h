// What a slab keeps beside each view: who may write it, and what wrote it.
#ifndef ATTNPREP_KERNELS_COMMON_VIEW_RECORD_H_
#define ATTNPREP_KERNELS_COMMON_VIEW_RECORD_H_

#include <cstdint>

#include "kernels/common/arguments.h"
#include "kernels/common/atomic.h"
#include "kernels/common/context.h"

namespace attnprep::kernels {

// Zero at first. All but `scale` are for managed caches, and BeginStep sets them anew.
struct ViewRecord {
  uint32_t engine;    // The one whose step is open, or 0.
  uint32_t tokens;    // That the step has stored so far.
  uint32_t rescaled;  // The step has stored rows with another scale than `scale`.
  float scale;        // Of plain FP8 rows. 0 until there is one.
};

// An operation's dealings with the record of its view.
struct ViewGuard {
  ViewRecord* record = nullptr;  // Null if there are none.
  uint32_t engine = 0;           // In a managed cache, the one that the operation comes from.
  float scale = 0;               // That it writes plain FP8 with.

  // It must leave the view alone unless this is `engine`. It can change during a launch, as
  // Context::Aborted can.
  ATTNPREP_HD uint32_t Admitted() const { return engine != 0 ? record->engine : 0; }
  ATTNPREP_HD bool Barred() const { return Admitted() != engine; }

  // One thread of an operation that stores rows at `slots` calls it.
  ATTNPREP_HD void Sign(const Int64s& slots, const Context& context) const {
    if (!record || Barred() || context.Aborted()) return;
    if (scale != 0 && scale != record->scale && AnyToken(slots)) {
      const bool changes = record->scale != 0;
      context.CountIf(changes, Fault::kScale);
      // Only an engine with its own pages can have given up the earlier rows.
      if (changes && engine != 0) {
        record->rescaled = 1;
      } else {
        record->scale = scale;
      }
    }
    AtomicRef<uint32_t>(record->tokens).fetch_add(slots.size, kRelaxed);
  }

 private:
  // A warm-up of nothing but padding must not decide the scale.
  ATTNPREP_HD static bool AnyToken(const Int64s& slots) {
    int32_t t = 0;
    while (t < slots.size && slots[t] < 0) ++t;
    return t < slots.size;
  }
};

}  // namespace attnprep::kernels

#endif  // ATTNPREP_KERNELS_COMMON_VIEW_RECORD_H_
