// Ends a managed cache's step, and records whether it may be committed: only if every view got a
// row for each token, with the scale that it holds.
#ifndef ATTNPREP_KERNELS_OPS_END_STEP_OP_H_
#define ATTNPREP_KERNELS_OPS_END_STEP_OP_H_

#include "kernels/ops/begin_step/buffers.h"

namespace attnprep::kernels {

struct EndStep : StepBuffers {
  bool own_kernels;
  Int32s accepted;

  // `any(b)` waits for the whole thread group, and returns whether any of it gave true.
  template <typename Any>
  ATTNPREP_HD void Run(const Context& context, ThreadGroup thread_group, Any any) const {
    if (any(progress().engine != engine)) return;
    bool stored = false, faulty = false;
    for (uint32_t v = thread_group.thread; v < shape.views; v += thread_group.threads) {
      stored |= records[v].tokens != 0;
      faulty |= OutcomeOf(v) != StepOutcome::kDone;
    }
    stored = any(stored);
    faulty = any(faulty);
    const bool aborted = any(context.Aborted());
    StepOutcome outcome = {progress().ended + 1, 0, StepOutcome::kDone};
    if (aborted) {
      outcome.kind = StepOutcome::kAborted;
    } else if (progress().contested) {
      outcome.kind = StepOutcome::kContested;
    } else if (faulty && !stored) {
      outcome.kind = StepOutcome::kCleared;
      context.CountIf(thread_group.thread == 0, Fault::kStep);
      for (uint32_t v = 0; v < shape.views; ++v) ClearRows(View(v), thread_group);
    } else if (faulty) {
      uint32_t v = 0;
      while (v + 1 < shape.views && OutcomeOf(v) == StepOutcome::kDone) ++v;
      outcome.view = v;
      outcome.kind = OutcomeOf(v);
    }
    Accept(thread_group);
    any(false);
    Admit(0, thread_group);
    if (thread_group.thread != 0) return;
    progress().ended = outcome.step;
    progress().outcomes[outcome.step % kStepSlots] = outcome;
  }

 private:
  ATTNPREP_HD void Accept(ThreadGroup thread_group) const {
    const uint32_t sequences = Min(progress().sequences, shape.sequences);
    for (uint32_t b = thread_group.thread; b < sequences; b += thread_group.threads) {
      StepRun& run = Runs()[b];
      if (run.tokens == 0 || run.row >= shape.rows) continue;
      const int32_t kept = accepted.Or(b, run.tokens);
      run.tokens = kept < 0 ? 0 : Min<uint32_t>(kept, run.tokens);
      Length(run.row) = run.start + run.tokens;
    }
  }

  // State is saved by the operation that stores its compressor's rows.
  ATTNPREP_HD StepOutcome::Kind OutcomeOf(uint32_t v) const {
    const ViewRecord record = records[v];
    const uint32_t pool = View(v).pool;
    const bool checked = !own_kernels && pool < shape.pools && !shape.pool[pool].state;
    if (record.rescaled) return StepOutcome::kRescaled;
    return checked && record.tokens < progress().tokens ? StepOutcome::kSkipped
                                                        : StepOutcome::kDone;
  }

  // The rows that the step's tokens complete still hold what the pages' last owner left.
  ATTNPREP_HD void ClearRows(const StepView& view, ThreadGroup thread_group) const {
    if (view.pool >= shape.pools || view.ratio == 0 ||
        (view.row_stride | view.value_bytes) % sizeof(PageVector) != 0) {
      return;
    }
    const uint32_t shift = shape.pool[view.pool].page_shift;
    const uint64_t rows = (1U << shift) / view.ratio;
    const uint32_t tokens = Min(progress().tokens, shape.tokens);
    for (uint32_t t = thread_group.thread; t < tokens; t += thread_group.threads) {
      const int64_t slot = At<const int64_t>(layout.slots[view.pool])[t];
      const uint32_t place = slot & ((1U << shift) - 1);
      std::byte* page = slot >= 0 && slot <= INT32_MAX ? Page(view, slot >> shift) : nullptr;
      const uint64_t r = place / view.ratio, values = r * view.row_stride;
      const uint64_t scales = rows * view.row_stride + r * view.scale_bytes;
      if (!page || (place + 1) % view.ratio != 0 || values + view.value_bytes > view.page_bytes ||
          scales + view.scale_bytes > view.page_bytes) {
        continue;
      }
      for (uint32_t i = 0; i < view.value_bytes / sizeof(PageVector); ++i) {
        reinterpret_cast<PageVector*>(page + values)[i] = {};
      }
      for (uint32_t i = 0; i < view.scale_bytes; ++i) page[scales + i] = {};
    }
  }
};

namespace cpu {
void Run(const EndStep& p, const Context& context);
}
namespace cuda {
int Launch(const EndStep& p, const LaunchTarget& to);
}

}  // namespace attnprep::kernels

#endif  // ATTNPREP_KERNELS_OPS_END_STEP_OP_H_
