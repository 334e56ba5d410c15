#include <algorithm>
#include <numeric>
#include <vector>

#include "kernels/ops/select_top_k/op.h"

namespace attnprep::kernels::cpu {
namespace {

std::vector<int32_t> BestIndices(const Floats& scores, int32_t size, int32_t top_k,
                                 const Context& context) {
  std::vector<int32_t> indices(size);
  std::iota(indices.begin(), indices.end(), 0);
  if (size <= top_k) return indices;
  std::vector<uint32_t> keys(size);
  for (int32_t i = 0; i < size; ++i) {
    keys[i] = SelectTopK::KeyOf(scores[i]);
    context.CountIf(keys[i] == SelectTopK::kNanKey, Fault::kNonFinite);
  }
  const auto before = [&](int32_t a, int32_t b) {
    return keys[a] != keys[b] ? keys[a] > keys[b] : a < b;
  };
  std::ranges::nth_element(indices, indices.begin() + top_k, before);
  indices.resize(top_k);
  std::ranges::sort(indices);
  return indices;
}

}  // namespace

void Run(const SelectTopK& p, const Context& context) {
  for (int32_t t = 0; t < p.tokens; ++t) {
    const SelectTopK::Span span = p.SpanOf(t, context);
    CountIfFailed(span.status, context);
    std::vector<int32_t> best = BestIndices(p.ScoresOf(t, span), span.size, p.top_k, context);
    best.resize(p.top_k, kNone);
    std::ranges::copy(best, p.out.At<int32_t>(t));
  }
  for (int m = 0; m < p.map_count; ++m) Run(p.maps[m], context);
}

}  // namespace attnprep::kernels::cpu
