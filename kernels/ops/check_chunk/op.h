// Holds a prefill's tensors against the host's lengths. For the token t of request b:
//
//   valid_out[t]    = 0 if positions[t] and requests[t] are what those imply, or else -1
//   places_out[t]   = b
//   requests_out[b] = requests[first token of b]
#ifndef ATTNPREP_KERNELS_OPS_CHECK_CHUNK_OP_H_
#define ATTNPREP_KERNELS_OPS_CHECK_CHUNK_OP_H_

#include "kernels/formats/pages.h"

namespace attnprep::kernels {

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

namespace cpu {
void Run(const CheckChunk& p, const Context& context);
}
namespace cuda {
int Launch(const CheckChunk& p, const LaunchTarget& to);
}

}  // namespace attnprep::kernels

#endif  // ATTNPREP_KERNELS_OPS_CHECK_CHUNK_OP_H_
