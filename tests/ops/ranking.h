// Top-k selection by a plain sort.
#ifndef ATTNPREP_TESTS_OPS_RANKING_H_
#define ATTNPREP_TESTS_OPS_RANKING_H_

#include <algorithm>
#include <cmath>
#include <numeric>

#include "tests/ops/sandbox.h"

namespace attnprep::tests {

// The indices from best to worst.
inline Ints Ranking(const double* scores, int64_t size) {
  Ints order(size);
  std::iota(order.begin(), order.end(), 0);
  std::stable_sort(order.data(), order.data() + size, [=](int64_t a, int64_t b) {
    return scores[a] > scores[b] || (std::isnan(scores[b]) && !std::isnan(scores[a]));
  });
  return order;
}

inline Ints BestOf(Ints ranking, size_t top_k) {
  ranking.resize(std::min(ranking.size(), top_k));
  std::ranges::sort(ranking);
  ranking.resize(top_k, -1);
  return ranking;
}

}  // namespace attnprep::tests

#endif  // ATTNPREP_TESTS_OPS_RANKING_H_
