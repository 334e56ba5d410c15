#include <algorithm>
#include <numeric>
#include <vector>

#include "kernels/ops/select_top_k/op.h"

namespace attnprep::kernels::cpu {
namespace {

std::vector<int32_t> BestIndices(const SelectTopK& p, int32_t t, const SelectTopK::Span& span,
                                 const Context& context) {
  std::vector<int32_t> indices(p.Entries(span.size));
  std::iota(indices.begin(), indices.end(), 0);
  if (!p.Selects(span.size)) return indices;
  std::vector<uint32_t> keys(indices.size());
  SelectTopK::Faults faults;
  for (const int32_t i : indices) {
    uint32_t key[1];
    p.KeysAt(t, span, i, key, faults);
    keys[i] = key[0];
  }
  faults.Count(context);
  std::erase_if(indices, [&](int32_t i) { return keys[i] == 0; });
  const int32_t top_k = std::min<int32_t>(p.top_k, indices.size());
  const auto before = [&](int32_t a, int32_t b) {
    return keys[a] != keys[b] ? keys[a] > keys[b] : a < b;
  };
  std::ranges::nth_element(indices, indices.begin() + top_k, before);
  indices.resize(top_k);
  std::ranges::sort(indices);
  for (int32_t& index : indices) index = p.IndexOf(t, index);
  return indices;
}

}  // namespace

void Run(const SelectTopK& p, const Context& context) {
  for (int32_t t = 0; t < p.tokens; ++t) {
    const SelectTopK::Span span = p.SpanOf(t, context);
    CountIfFailed(span.status, context);
    std::vector<int32_t> best = BestIndices(p, t, span, context);
    best.resize(p.top_k, kNone);
    std::ranges::copy(best, p.out.At<int32_t>(t));
  }
  for (int m = 0; m < p.map_count; ++m) Run(p.maps[m], context);
}

}  // namespace attnprep::kernels::cpu
