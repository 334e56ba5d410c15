#ifndef ATTNPREP_BENCH_KERNELS_STEP_H_
#define ATTNPREP_BENCH_KERNELS_STEP_H_

#include <algorithm>
#include <bit>
#include <numeric>
#include <vector>

#include "bench/kernels/cases.h"
#include "kernels/common/arguments.h"

namespace attnprep::bench {

inline constexpr int kContext = Inputs::kContext;
inline constexpr int kMinPosition = 8192;

inline std::vector<int32_t> Shuffled(Inputs& in, int n) {
  std::vector<int32_t> values(n);
  std::iota(values.begin(), values.end(), 0);
  std::ranges::shuffle(values, in.random());
  return values;
}

// The tokens of a step.
struct Step {
  Step(Inputs& in, int tokens)
      : in(in), tokens(tokens), sequences(tokens <= kMaxDecode ? tokens : 1) {
    const int each = tokens / sequences;
    for (int b = 0; b < sequences; ++b) {
      const int first =
          (kMinPosition + in.random()() % (kContext - kMinPosition - each + 1)) / each * each;
      for (int i = 0; i < each; ++i) {
        position.push_back(first + i);
        request.push_back(b);
      }
    }
    positions = in.Int64s(position);
    requests = in.Int32s(request);
  }

  // A view with a ring of shuffled pages for each sequence, a row for every `ratio` tokens.
  struct Pool {
    v1::ViewRef view;
    v1::Tensor table;
    v1::Tensor slots;
    int64_t rows = 0;  // That get a slot.
  };
  Pool AddPool(v1::PageFormat format, int page_rows, int ratio = 1, int width = 0, int history = 0,
               bool hadamard = false) const {
    const int ring = std::bit_ceil<uint64_t>(
        kernels::CeilDiv(tokens / sequences / ratio + history + 1, page_rows));
    const std::vector<int32_t> pages = Shuffled(in, sequences * ring);
    Pool pool = {in.AddView(format, page_rows, pages.size(), width, hadamard),
                 in.Int32s(pages, {sequences, ring})};
    std::vector<int64_t> slots(tokens, -1);
    for (int t = 0; t < tokens; ++t) {
      if ((position[t] + 1) % ratio != 0) continue;
      const int64_t row = position[t] / ratio;
      slots[t] = pages[request[t] * ring + row / page_rows % ring] * page_rows + row % page_rows;
      ++pool.rows;
    }
    pool.slots = in.Int64s(slots);
    return pool;
  }

  // The fields of an index map over the whole context.
  std::vector<Setting> Lookup(int page_rows, int ratio, std::vector<Setting> more) const {
    const int width = kContext / ratio / page_rows;
    more.insert(more.end(), {{"token_to_request", requests},
                             {"block_table.table", in.Below(1 << 16, {sequences, width})},
                             {"view", in.AddGeometry(v1::PAGE_FORMAT_KV584, page_rows, 1 << 16)}});
    return more;
  }

  Inputs& in;
  int64_t tokens;
  int sequences;
  std::vector<int64_t> position;
  std::vector<int32_t> request;
  v1::Tensor positions;
  v1::Tensor requests;
};

}  // namespace attnprep::bench

#endif  // ATTNPREP_BENCH_KERNELS_STEP_H_
