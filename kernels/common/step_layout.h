// How a managed cache's steps lie in device memory. The service writes a step into a slot of the
// ring, and BeginStep expands it into the tensors that the engine reads.
#ifndef ATTNPREP_KERNELS_COMMON_STEP_LAYOUT_H_
#define ATTNPREP_KERNELS_COMMON_STEP_LAYOUT_H_

#include <cstdint>

namespace attnprep::kernels {

inline constexpr int kMaxPools = 4;
inline constexpr int kContextPool = 0;
inline constexpr int kStepSlots = 4;  // Step n is in slot n % kStepSlots.
// BeginStep takes the views as rows of this many bytes, since a slab is too long for one axis.
inline constexpr int kPagesRowBytes = 256;

// How a step ended. It is one word, so that the host never sees half of it.
struct alignas(8) StepOutcome {
  enum Kind : uint8_t {
    kDone,
    kCleared,  // It ran no layer at all, so its rows were made zeros.
    kAborted,
    kContested,  // A second engine began it too.
    kSkipped,    // `view` lacks some of its rows.
    kRescaled,   // `view` has rows of another scale.
  };

  uint64_t step : 48;
  uint64_t view : 13;
  uint64_t kind : 3;
};

// At the start of the buffers. Steps count from 1. An engine is a number other than 0 that stands
// for one opening of the cache.
struct StepProgress {
  uint64_t ended;  // The step to run is the one after it.
  StepOutcome outcomes[kStepSlots];

  // Of the step to run.
  uint32_t engine;  // That has begun it, or 0.
  uint32_t tokens;
  uint32_t sequences;
  uint32_t contested;
  uint32_t refused;  // An engine tried to begin it, but could not prove that it was its own.

  uint32_t last_engine;
  uint32_t old_engine;  // The last one before Recover,
  uint32_t replaced;    // and whether there is another now.
};

// A slot holds this header, then its requests, entries and copies, end to end.
struct StepHeader {
  uint64_t step;    // 0 for none.
  uint64_t ticket;  // Tells it from cancelled steps of its number.
  uint32_t sequences;
  uint32_t tokens;
  uint32_t padded_sequences;
  uint32_t padded_tokens;
  uint32_t entries;
  uint32_t copies;
};

struct StepRequest {
  uint32_t row;    // Of the page table, which keeps the context pages from step to step.
  uint32_t start;  // The first new position, if the steps before lose no drafts,
  uint32_t least;  // and if they lose all that they can.
  uint32_t tokens;
  uint32_t first_token;
  uint32_t first_entry;
  uint32_t entries;
};

// Where a request ran, and once its step has ended how many of its tokens the engine kept.
struct StepRun {
  uint32_t row;
  uint32_t start;
  uint32_t tokens;
};

// Says that `page` holds a sequence's positions from index * page_tokens on.
struct PageEntry {
  uint32_t index : 28;
  uint32_t pool : 4;
  int32_t page;
};

// Gives a sequence its own copy of a page, in all views of the pool.
struct PageCopy {
  uint32_t pool;
  uint32_t from;
  uint32_t to;
};

// Where a step finds a view. All its sizes but `scale_bytes` are multiples of 16.
struct StepView {
  uint64_t offset;
  uint64_t page_stride;
  uint32_t page_bytes;
  uint32_t pool;
  uint32_t ratio;  // Tokens in a row.
  uint32_t row_stride;
  uint32_t value_bytes;
  uint32_t scale_bytes;
};

// See StepShape in step.proto.
struct StepShape {
  struct Pool {
    uint32_t page_shift;
    uint32_t pages;
    uint32_t table_width;
    bool state;
  };

  uint32_t rows;
  uint32_t sequences;
  uint32_t tokens;
  uint32_t entries;
  uint32_t views;
  uint32_t pools;
  Pool pool[kMaxPools];
};

// Byte offsets from the start of the buffers, which is where StepProgress is.
struct StepLayout {
  uint64_t views;  // StepView [views]
  uint64_t ring;
  uint64_t slot_bytes;
  uint64_t runs;               // StepRun [kStepSlots, sequences]
  uint64_t lengths;            // uint32 [rows]: where each row's last step ended.
  uint64_t page_table;         // int32 [rows, the context table's width]
  uint64_t positions;          // int64 [tokens]
  uint64_t token_to_request;   // int32 [tokens]
  uint64_t query_starts;       // int32 [sequences + 1]
  uint64_t seq_lens;           // int32 [sequences]
  uint64_t slots[kMaxPools];   // int64 [tokens]
  uint64_t tables[kMaxPools];  // int32 [sequences, table_width]
  uint64_t bytes;
};

inline StepLayout LayOutSteps(const StepShape& shape) {
  const auto align = [](uint64_t bytes) { return (bytes + 255) / 256 * 256; };
  StepLayout layout = {.bytes = align(sizeof(StepProgress))};
  const auto take = [&](uint64_t bytes) {
    const uint64_t offset = layout.bytes;
    layout.bytes += align(bytes);
    return offset;
  };
  const uint64_t sequences = shape.sequences;
  layout.views = take(shape.views * sizeof(StepView));
  layout.slot_bytes = align(sizeof(StepHeader) +
                            sequences * (sizeof(StepRequest) + shape.pools * sizeof(PageCopy)) +
                            shape.entries * sizeof(PageEntry));
  layout.ring = take(kStepSlots * layout.slot_bytes);
  layout.runs = take(kStepSlots * sequences * sizeof(StepRun));
  layout.lengths = take(sizeof(uint32_t) * shape.rows);
  layout.page_table = take(sizeof(int32_t) * shape.rows * shape.pool[kContextPool].table_width);
  layout.positions = take(sizeof(int64_t) * shape.tokens);
  layout.token_to_request = take(sizeof(int32_t) * shape.tokens);
  layout.query_starts = take(sizeof(int32_t) * (sequences + 1));
  layout.seq_lens = take(sizeof(int32_t) * sequences);
  for (uint32_t p = 0; p < shape.pools; ++p) {
    layout.slots[p] = take(sizeof(int64_t) * shape.tokens);
    layout.tables[p] = take(sizeof(int32_t) * sequences * shape.pool[p].table_width);
  }
  return layout;
}

}  // namespace attnprep::kernels

#endif  // ATTNPREP_KERNELS_COMMON_STEP_LAYOUT_H_
