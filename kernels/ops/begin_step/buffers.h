// The buffers of a managed cache's steps.
#ifndef ATTNPREP_KERNELS_OPS_BEGIN_STEP_BUFFERS_H_
#define ATTNPREP_KERNELS_OPS_BEGIN_STEP_BUFFERS_H_

#include "kernels/common/arguments.h"
#include "kernels/common/step_layout.h"
#include "kernels/common/view_record.h"

namespace attnprep::kernels {

// Some threads that share a loop. On the CPU there is one.
struct ThreadGroup {
  uint32_t thread = 0;
  uint32_t threads = 1;
};

// A managed cache, as one engine's operation has it. Clients can write the buffers, so all that
// becomes an address is checked.
struct StepBuffers {
  std::byte* steps;
  std::byte* pages;
  uint64_t pages_bytes;
  ViewRecord* records;  // One for each view.
  uint32_t engine;
  StepShape shape;
  StepLayout layout;

  template <typename T>
  ATTNPREP_HD T* At(uint64_t offset) const {
    return reinterpret_cast<T*>(steps + offset);
  }
  ATTNPREP_HD StepProgress& progress() const { return *At<StepProgress>(0); }
  // Of the step to run.
  ATTNPREP_HD StepRun* Runs() const {
    return At<StepRun>(layout.runs) + (progress().ended + 1) % kStepSlots * shape.sequences;
  }
  ATTNPREP_HD uint32_t& Length(uint32_t row) const { return At<uint32_t>(layout.lengths)[row]; }
  ATTNPREP_HD StepView View(uint32_t v) const { return At<const StepView>(layout.views)[v]; }

  // Null unless all of the page is within `pages`.
  ATTNPREP_HD std::byte* Page(const StepView& view, uint32_t page) const {
    if ((view.offset | view.page_stride) % sizeof(PageVector) != 0 || view.offset > pages_bytes ||
        view.page_stride >= 1U << 31 ||
        page * view.page_stride + view.page_bytes > pages_bytes - view.offset) {
      return nullptr;
    }
    return pages + view.offset + page * view.page_stride;
  }

  // Lets only `writer` write the views from now on, or with 0 nobody.
  ATTNPREP_HD void Admit(uint32_t writer, ThreadGroup thread_group) const {
    for (uint32_t v = thread_group.thread; v < shape.views; v += thread_group.threads) {
      records[v].engine = writer;
      records[v].tokens = records[v].rescaled = 0;
    }
    if (thread_group.thread == 0) progress().engine = writer;
  }
};

}  // namespace attnprep::kernels

#endif  // ATTNPREP_KERNELS_OPS_BEGIN_STEP_BUFFERS_H_
