// The operations that hold a batch's tensors against what the host says of the batch.
#ifndef ATTNPREP_KERNELS_BATCH_H_
#define ATTNPREP_KERNELS_BATCH_H_

#include "kernels/arguments.h"
#include "kernels/pages.h"

namespace attnprep::kernels {

// Both are a number of items, each of which one thread can run on its own.

struct DropPadding {
  int32_t tokens;
  Int32s token_count;  // May be absent.
  Int64s slots;
  Vector<int64_t> out;

  ATTNPREP_HD int32_t items() const { return slots.size; }

  ATTNPREP_HD void Run(int32_t t, const Context& context) const {
    const int64_t slot = slots[t];
    // A later step may have more tokens than the host knew of. Then padding has to look the part.
    const bool certain = token_count.data || !context.replayed;
    const bool looks_padded = slot == 0 && slots[slots.size - 1] == 0;
    out[t] = t >= token_count.Or(0, tokens) && (certain || looks_padded) ? kNone : slot;
  }
};

struct CheckChunk {
  Int64s positions;
  Int32s requests;
  Liveness live;
  Int32s query_starts;
  Int32s seq_lens;
  Vector<int32_t> requests_out;
  Vector<int32_t> places_out;
  Vector<int64_t> valid_out;

  ATTNPREP_HD int32_t items() const {
    return positions.size > seq_lens.size ? positions.size : seq_lens.size;
  }

  ATTNPREP_HD void Run(int32_t i, const Context& context) const {
    if (i < seq_lens.size) requests_out[i] = RequestOf(i);
    if (i >= positions.size) return;
    const int64_t token = int64_t{i} + query_starts[0];
    const int32_t b = FindSegment(query_starts, query_starts.size, token);
    int32_t result = kNone;
    if (b >= 0 && b < seq_lens.size && live(i)) {
      const int64_t position = int64_t{seq_lens[b]} - query_starts[b + 1] + token;
      result = positions[i] != position      ? Failed(Fault::kPosition)
               : requests[i] != RequestOf(b) ? Failed(Fault::kRequest)
                                             : b;
    }
    CountIfFailed(result, context);
    places_out[i] = result < 0 ? 0 : result;
    valid_out[i] = result < 0 ? kNone : 0;
  }

 private:
  // That of its first token. One without tokens reads no rows, so any will do.
  ATTNPREP_HD int32_t RequestOf(int32_t b) const {
    const int64_t first =
        Min<int64_t>(int64_t{query_starts[b]} - query_starts[0], requests.size - 1);
    return first < 0 ? 0 : requests[first];
  }
};

}  // namespace attnprep::kernels

#endif  // ATTNPREP_KERNELS_BATCH_H_
