// Begins a managed cache's step, if the engine may run it: expands its slot of the ring into
// positions, slots and block tables, and copies the pages that forks need. It only reads `ended`,
// so it may be repeated.
#ifndef ATTNPREP_KERNELS_OPS_BEGIN_STEP_OP_H_
#define ATTNPREP_KERNELS_OPS_BEGIN_STEP_OP_H_

#include "kernels/ops/begin_step/buffers.h"

namespace attnprep::kernels {

struct BeginStep : StepBuffers {
  enum class Claim : uint8_t { kNoStep, kGranted, kRefused, kContested };

  // What the slot says, or a step of nothing but padding.
  struct Slot {
    StepHeader header;
    const StepRequest* requests;
    const PageEntry* entries;
    const PageCopy* copies;
  };

  uint64_t meant;  // The ticket of the step that the engine means, or 0.

  ATTNPREP_HD int32_t* Table(uint32_t pool, uint32_t b) const {
    return At<int32_t>(layout.tables[pool]) + uint64_t{b} * shape.pool[pool].table_width;
  }
  ATTNPREP_HD int32_t* ContextPages(const StepRequest& request) const {
    return At<int32_t>(layout.page_table) +
           uint64_t{request.row} * shape.pool[kContextPool].table_width;
  }

  ATTNPREP_HD Slot Open() const {
    const uint64_t step = progress().ended + 1;
    const auto* at = At<const StepHeader>(layout.ring + step % kStepSlots * layout.slot_bytes);
    const StepHeader h = *at;
    if (h.step != step || h.sequences > h.padded_sequences ||
        h.padded_sequences > shape.sequences || h.tokens > h.padded_tokens ||
        h.padded_tokens > shape.tokens || h.entries > shape.entries ||
        h.copies > shape.pools * h.sequences) {
      return {{.padded_sequences = shape.sequences, .padded_tokens = shape.tokens}};
    }
    const auto* requests = reinterpret_cast<const StepRequest*>(at + 1);
    const auto* entries = reinterpret_cast<const PageEntry*>(requests + h.sequences);
    return {h, requests, entries, reinterpret_cast<const PageCopy*>(entries + h.entries)};
  }

  // Nothing that Record writes changes the answer, so each block of a launch can ask for itself.
  ATTNPREP_HD Claim ClaimOf(const Slot& slot, const Context& context) const {
    if (slot.header.step == 0) return Claim::kNoStep;
    if (meant != 0 && !context.replayed)
      return meant == slot.header.ticket ? Claim::kGranted : Claim::kRefused;
    const StepProgress& p = progress();
    if (engine == p.old_engine && p.replaced) return Claim::kRefused;
    return p.engine == 0 || p.engine == engine ? Claim::kGranted : Claim::kContested;
  }
  // The tensors may be in use for the step's rightful engine.
  ATTNPREP_HD static bool Expands(Claim claim) {
    return claim == Claim::kNoStep || claim == Claim::kGranted;
  }

  // One thread group calls it. `had_begun` says that the open step was this engine's before.
  ATTNPREP_HD void Record(Claim claim, const Slot& slot, bool had_begun, const Context& context,
                          ThreadGroup thread_group) const {
    if (claim == Claim::kGranted) Admit(engine, thread_group);
    // Or its layers would write one step's rows into the slots of another.
    if (claim == Claim::kRefused && had_begun) Admit(0, thread_group);
    if (thread_group.thread != 0 || claim == Claim::kNoStep) return;
    StepProgress& p = progress();
    context.CountIf(claim != Claim::kGranted, Fault::kStep);
    if (claim == Claim::kRefused) p.refused = 1;
    if (claim == Claim::kContested) p.contested = 1;
    if (claim != Claim::kGranted) return;
    p.tokens = slot.header.tokens;
    p.sequences = slot.header.sequences;
    p.contested = p.refused = 0;
    p.last_engine = engine;
    if (engine == p.old_engine) {
      p.old_engine = 0;
    } else {
      p.replaced = 1;
    }
  }

  // Places request b where the step before left it, and records that. Past the last request, and
  // for a bad one, it gives one without tokens. The service may lower `start` at any time, so one
  // thread calls this for all.
  ATTNPREP_HD StepRequest Start(const Slot& slot, uint32_t b, const Context& context) const {
    const StepRequest padding = {.first_token = slot.header.tokens};
    if (b >= slot.header.sequences) return padding;
    StepRequest r = slot.requests[b];
    const StepShape::Pool& pool = shape.pool[kContextPool];
    if (r.row >= shape.rows || uint64_t{r.first_token} + r.tokens > slot.header.tokens ||
        uint64_t{r.first_entry} + r.entries > slot.header.entries ||
        uint64_t{r.start} + r.tokens > uint64_t{pool.table_width} << pool.page_shift) {
      context.Count(Fault::kRequest);
      r = padding;
    }
    if (r.least < r.start)
      r.start = Min(r.start, Length(r.row) > r.least ? Length(r.row) : r.least);
    Runs()[b] = {r.row, r.start, r.tokens};
    return r;
  }

  // A request takes Clear, Place and Finish in turn, each once the whole thread group has done the
  // last.
  ATTNPREP_HD void Clear(const StepRequest& r, uint32_t b, ThreadGroup thread_group) const {
    if (thread_group.thread == 0) {
      At<int32_t>(layout.query_starts)[b] = r.first_token;
      At<int32_t>(layout.seq_lens)[b] = r.start + r.tokens;
    }
    for (uint32_t i = thread_group.thread; i < r.tokens; i += thread_group.threads) {
      SetToken(r.first_token + i, r.start + i, b);
    }
    for (uint32_t p = kContextPool + 1; p < shape.pools; ++p) {
      for (uint32_t i = thread_group.thread; i < shape.pool[p].table_width;
           i += thread_group.threads) {
        Table(p, b)[i] = -1;
      }
    }
  }

  ATTNPREP_HD void Place(const Slot& slot, const StepRequest& r, uint32_t b,
                         ThreadGroup thread_group) const {
    for (uint32_t i = thread_group.thread; i < r.entries; i += thread_group.threads) {
      const PageEntry entry = slot.entries[r.first_entry + i];
      if (entry.pool >= shape.pools) continue;
      const StepShape::Pool& pool = shape.pool[entry.pool];
      if (entry.pool == kContextPool) {
        if (entry.index < pool.table_width) ContextPages(r)[entry.index] = entry.page;
        continue;
      }
      const int64_t first = int64_t{entry.index} << pool.page_shift;
      // A compressor looks up only what earlier steps saved. The pages for a request's other
      // possible starts must not take the places of these in the ring.
      const int64_t read_end = pool.state ? r.start : r.start + r.tokens;
      if (first < read_end && first + (int64_t{pool.table_width} << pool.page_shift) >= read_end) {
        Table(entry.pool, b)[entry.index & (pool.table_width - 1)] = entry.page;
      }
      const int64_t end = Min<int64_t>(first + (1 << pool.page_shift), r.start + r.tokens);
      for (int64_t position = first > r.start ? first : r.start; position < end; ++position) {
        At<int64_t>(layout.slots[entry.pool])[r.first_token + position - r.start] =
            (int64_t{entry.page} << pool.page_shift) + position - first;
      }
    }
  }

  ATTNPREP_HD void Finish(const StepRequest& r, uint32_t b, ThreadGroup thread_group) const {
    const StepShape::Pool& pool = shape.pool[kContextPool];
    const int32_t* context_pages = ContextPages(r);
    const uint32_t mask = (1U << pool.page_shift) - 1;
    const uint32_t used = (r.start + r.tokens + mask) >> pool.page_shift;
    for (uint32_t i = thread_group.thread; i < pool.table_width; i += thread_group.threads) {
      Table(kContextPool, b)[i] = i < used ? context_pages[i] : -1;
    }
    for (uint32_t i = thread_group.thread; i < r.tokens; i += thread_group.threads) {
      const uint32_t position = r.start + i;
      At<int64_t>(layout.slots[kContextPool])[r.first_token + i] =
          (int64_t{context_pages[position >> pool.page_shift]} << pool.page_shift) +
          (position & mask);
    }
  }

  // All that belongs to no request.
  ATTNPREP_HD void Pad(const Slot& slot, ThreadGroup thread_group) const {
    const StepHeader& h = slot.header;
    if (thread_group.thread == 0) At<int32_t>(layout.query_starts)[h.padded_sequences] = h.tokens;
    for (uint32_t t = h.tokens + thread_group.thread; t < h.padded_tokens;
         t += thread_group.threads) {
      SetToken(t, 0, -1);
    }
  }

  // One view's part of one copy. `item` is below header.copies * shape.views.
  ATTNPREP_HD void Copy(const Slot& slot, uint32_t item, const Context& context,
                        ThreadGroup thread_group) const {
    const PageCopy copy = slot.copies[item / shape.views];
    const StepView view = View(item % shape.views);
    if (view.pool != copy.pool || context.Aborted()) return;
    const auto* from = reinterpret_cast<const PageVector*>(Page(view, copy.from));
    auto* to = reinterpret_cast<PageVector*>(Page(view, copy.to));
    if (!from || !to) return context.CountIf(thread_group.thread == 0, Fault::kPage);
    for (uint32_t i = thread_group.thread; i < view.page_bytes / sizeof(PageVector);
         i += thread_group.threads) {
      to[i] = from[i];
    }
  }

 private:
  ATTNPREP_HD void SetToken(uint32_t t, int64_t position, int32_t request) const {
    At<int64_t>(layout.positions)[t] = position;
    At<int32_t>(layout.token_to_request)[t] = request;
    for (uint32_t p = 0; p < shape.pools; ++p) At<int64_t>(layout.slots[p])[t] = -1;
  }
};

namespace cpu {
void Run(const BeginStep& p, const Context& context);
}
namespace cuda {
int Launch(const BeginStep& p, const LaunchTarget& to);
}

}  // namespace attnprep::kernels

#endif  // ATTNPREP_KERNELS_OPS_BEGIN_STEP_OP_H_
