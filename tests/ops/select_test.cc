// Top-k selection against a plain sort.
#include <algorithm>
#include <cmath>
#include <iterator>

#include "kernels/ops/all.h"
#include "kernels/ops/select_top_k/sample.h"
#include "tests/ops/ranking.h"
#include "tests/ops/sandbox.h"

namespace attnprep::tests {
namespace {

using testing::ElementsAre;

using SelectTest = DeviceTest;
ON_BOTH_DEVICES(SelectTest);

v1::Tensor Earlier(int op, const char* name = "indices_out") {
  v1::Tensor tensor;
  tensor.mutable_output()->set_op(op);
  tensor.mutable_output()->set_name(name);
  return tensor;
}

TEST_P(SelectTest, AWorkedExample) {
  Sandbox box(GetParam());
  const Outputs out =
      box.Run({MakeOp("select_top_k",
                      {{"scores", box.Scores(kFp32, {1, 7}, {1, 5, NAN, 5, -INFINITY, 5, 7})},
                       {"positions", box.Integers(kInt64, {6})},
                       {"top_k", 3}}),
               MakeOp("global_topk", {{"indices", Earlier(0)},
                                      {"token_to_request", box.Integers(kInt32, {0})},
                                      {"block_table.table", box.Integers(kInt32, {9, 2}, {1, 2})},
                                      {"view", box.AddView(PAGE_FORMAT_KV584, 4, 10)}})});
  EXPECT_THAT(box.Integers(out.at("indices_out")), ElementsAre(1, 3, 6));
  EXPECT_THAT(box.Integers(out.at("slots_out")), ElementsAre(37, 39, 10));
  EXPECT_EQ(box.faults(), (Faults{{"non_finite", 1}}));
}

// The numbers of the best blocks of a row, whose last block is the best of all.
Ints BestBlocks(const double* scores, int64_t size, int block, int count) {
  Reals best((size + block - 1) / block, -INFINITY);
  for (int64_t i = 0; i < size; ++i) best[i / block] = std::max(best[i / block], scores[i]);
  if (size > 0) best.back() = INFINITY;
  return BestOf(Ranking(best.data(), std::ssize(best)), count);
}

// One layer's scores choose blocks, and another's choose within them, whole or compact.
void SelectWithinCandidates(Sandbox& box) {
  const bool large = box.options().large;
  const int block = box.UsualOr({8, 3}), count = large ? 2048 : box.Between(2, 9);
  const int top_k = large ? 512 : box.Between(1, count * block), tokens = box.Between(2, 5);
  const int64_t width = large ? 100'000 : 200, entries = count * block;
  Ints lengths = box.Draw(tokens, 0, width);
  lengths[0] = top_k + box.Between(-1, 1);
  const Reals first = box.Normals(tokens * width), second = box.Normals(tokens * width);
  Ints candidates, want;
  Reals compact(tokens * entries, NAN);
  for (int t = 0; t < tokens; ++t) {
    const Ints blocks = BestBlocks(&first[t * width], lengths[t], block, count);
    candidates.insert(candidates.end(), blocks.begin(), blocks.end());
    Ints rows;
    for (const int64_t b : blocks) {
      for (int64_t i = b * block; b >= 0 && i < std::min((b + 1) * block, lengths[t]); ++i) {
        compact[t * entries + rows.size()] = second[t * width + i];
        rows.push_back(i);
      }
    }
    for (const int64_t j : BestOf(Ranking(&compact[t * entries], std::ssize(rows)), top_k))
      want.push_back(j < 0 ? -1 : rows[j]);
  }

  const v1::DataType dtype = box.OneOf({kFp32, kBf16});
  const auto select = [&](int64_t columns, const Reals& scores, Settings settings) {
    settings.insert(settings.end(), {{"scores", box.Scores(dtype, {tokens, columns}, scores)},
                                     {"lengths", box.Integers(kInt32, lengths)},
                                     {"block", block}});
    return box.Integers(box.Run("select_top_k", settings).at("indices_out"));
  };
  const v1::Tensor given = box.Integers(kInt32, candidates, {tokens, count});
  const Ints blocks = select(width, first, {{"top_k", count}});
  const Ints of_all = select(width, second, {{"top_k", top_k}, {"candidates", given}});
  const Ints of_compact =
      select(entries, compact, {{"top_k", top_k}, {"candidates", given}, {"compact_scores", 1}});
  if (box.options().wild) return;
  EXPECT_EQ(blocks, candidates);
  EXPECT_EQ(of_all, want);
  EXPECT_EQ(of_compact, want);
}

TEST_P(SelectTest, WithinCandidateBlocks) { RunScenario(SelectWithinCandidates, kExact, 16); }

TEST_P(SelectTest, ACandidatePastTheRowIsCountedAndGivesNothing) {
  Sandbox box(GetParam());
  const Outputs out =
      box.Run("select_top_k", {{"scores", box.Scores(kFp32, {1, 8}, Reals(8, 1))},
                               {"lengths", box.Integers(kInt32, {5})},
                               {"top_k", 4},
                               {"block", 2},
                               {"candidates", box.Integers(kInt32, {0, 3, 2}, {1, 3})}});
  EXPECT_THAT(box.Integers(out.at("indices_out")), ElementsAre(0, 1, 4, -1));
  EXPECT_EQ(box.faults(), (Faults{{"index", 1}}));
}

// Each rank selects among its own rows, and then among all ranks' selections.
void SelectInTwoRounds(Sandbox& box) {
  const bool large = box.options().large;
  const int ranks = box.OneOf({2, 3, 8}), interleave = box.OneOf({1, 4}), tokens = 4;
  const int top_k = large ? 2048 : box.Between(1, 20);
  const int64_t width = large ? 40'000 : 150;
  Ints lengths = box.Draw(tokens, 0, width);
  lengths[0] = top_k + box.Between(-1, 1);
  Reals all = box.Normals(tokens * width);
  for (double& score : all) score = std::round(score);  // Most are tied, across the ranks too.

  Reals shared_scores;
  Ints shared_indices;
  for (int rank = 0; rank < ranks; ++rank) {
    Reals own(tokens * width, NAN);
    Ints own_lengths(tokens);
    for (int t = 0; t < tokens; ++t) {
      for (int64_t i = 0; i < lengths[t]; ++i) {
        if (i / interleave % ranks == rank) own[t * width + own_lengths[t]++] = all[t * width + i];
      }
    }
    const v1::Tensor scores = box.Scores(box.OneOf({kFp32, kBf16}), {tokens, width}, own);
    const v1::Tensor selected =
        box.Run("select_top_k", {{"scores", scores},
                                 {"lengths", box.Integers(kInt32, own_lengths)},
                                 {"top_k", top_k}})
            .at("indices_out");
    const Outputs out = box.Run("share_top_k", {{"scores", scores},
                                                {"indices", selected},
                                                {"context_parallel.size", ranks},
                                                {"context_parallel.rank", rank},
                                                {"context_parallel.interleave", interleave}});
    shared_scores = Joined(std::move(shared_scores), box.Decode(out.at("scores_out")).values);
    std::ranges::copy(box.Integers(out.at("indices_out")), std::back_inserter(shared_indices));
  }
  if (box.options().wild) return;  // Lists out of order race.

  const v1::Tensor got = box.Poisoned(kInt32, {tokens, top_k});
  box.Run({MakeOp("merge_top_k",
                  {{"scores", box.Floats(kFp32, {ranks, tokens, top_k}, shared_scores)},
                   {"indices", box.Integers(kInt32, shared_indices, {ranks, tokens, top_k})}}),
           MakeOp("select_top_k", {{"scores", Earlier(0, "scores_out")},
                                   {"candidates", Earlier(0)},
                                   {"compact_scores", 1},
                                   {"lengths", box.Integers(kInt32, lengths)},
                                   {"top_k", top_k},
                                   {"indices_out", got}})});
  Ints want;
  for (int t = 0; t < tokens; ++t)
    std::ranges::copy(BestOf(Ranking(&all[t * width], lengths[t]), top_k),
                      std::back_inserter(want));
  EXPECT_EQ(box.Integers(got), want);
}

TEST_P(SelectTest, TwoRoundsOverRanksGiveWhatOneDoes) {
  RunScenario(SelectInTwoRounds, kExact, 16);
}

TEST_P(SelectTest, AnEntryOutOfOrderIsCountedAndNotMerged) {
  Sandbox box(GetParam());
  const Outputs out =
      box.Run("merge_top_k", {{"scores", box.Floats(kFp32, {2, 1, 2}, {1, 2, 3, 4})},
                              {"indices", box.Integers(kInt32, {4, 4, 1, -1}, {2, 1, 2})}});
  EXPECT_THAT(box.Integers(out.at("indices_out")), ElementsAre(1, 4, -1, -1));
  EXPECT_EQ(box.faults(), (Faults{{"index", 1}}));
}

// A score from its index and a standard normal value.
using Pattern = double (*)(int64_t, double);
constexpr std::pair<const char*, Pattern> kPatterns[] = {
    {"normal", [](int64_t, double x) { return x; }},
    {"equal", [](int64_t, double) { return 0.25; }},
    {"last bits", [](int64_t, double x) { return 1 + std::round(std::abs(4 * x)) * 0x1p-23; }},
    {"beyond fp16", [](int64_t i, double x) { return x * (i % 3 == 0 ? 0x1p100 : 0x1p-120); }},
    {"rising", [](int64_t i, double) { return i - 100.0; }},
    {"falling", [](int64_t i, double) { return 100.0 - i; }},
    {"zeros", [](int64_t, double x) { return x > 2.5 ? 1 : std::copysign(0.0, x); }},
    {"outliers", [](int64_t i, double x) { return i % 50 == 0 ? x * 0x1p20 : x; }},
    {"few values", [](int64_t, double x) { return std::round(4 * x); }},
    {"not finite",
     [](int64_t, double x) { return x > 2.8   ? double{INFINITY}
                                    : x > 1.5 ? -INFINITY
                                              : NAN; }},
};

// The rows lie end to end in one buffer, with a NaN before each and an infinity after it.
void ExpectPlainSort(const std::string& device, Pattern pattern, v1::DataType dtype,
                     const Ints& lengths, const Ints& top_ks, const Ints& token_counts) {
  Sandbox box(device);
  Reals all;
  Ints starts;
  for (const int64_t length : lengths) {
    all.push_back(NAN);
    starts.push_back(std::ssize(all));
    for (int64_t i = 0; const double x : box.Normals(length, kFp32)) all.push_back(pattern(i++, x));
    all.push_back(INFINITY);
  }
  v1::Tensor scores = box.Scores(dtype, {1, std::ssize(all)}, all);
  if (dtype == kBf16) all = box.Decode(scores).values;
  std::vector<Ints> rankings(lengths.size());
  for (size_t r = 0; r < lengths.size(); ++r) rankings[r] = Ranking(&all[starts[r]], lengths[r]);

  uint64_t nans = 0;
  scores.set_strides(0, 0);
  for (const int64_t tokens : token_counts) {
    scores.set_shape(0, tokens);
    Ints padded = lengths;
    padded.resize(tokens);
    starts.resize(tokens);
    for (const int64_t top_k : top_ks) {
      const Outputs out = box.Run("select_top_k", {{"scores", scores},
                                                   {"lengths", box.Integers(kInt32, padded)},
                                                   {"starts", box.Integers(kInt32, starts)},
                                                   {"top_k", top_k}});
      const Ints got = box.Integers(out.at("indices_out"));
      for (size_t r = 0; r < lengths.size(); ++r) {
        const Ints want = BestOf(rankings[r], top_k);
        ASSERT_TRUE(std::equal(want.begin(), want.end(), &got[r * top_k]))
            << top_k << " of " << lengths[r] << ", among " << tokens << " tokens";
        if (lengths[r] <= top_k) continue;
        const double* row = &all[starts[r]];
        nans += std::count_if(row, row + lengths[r], [](double x) { return std::isnan(x); });
      }
    }
  }
  EXPECT_EQ(box.faults(), (nans > 0 ? Faults{{"non_finite", nans}} : Faults{}));
}

// The GPU changes its method at 7,168 scores, and splits a longer row by the number of tokens. The
// CPU has one method.
TEST_P(SelectTest, HardScoresGiveWhatASortGives) {
  const bool cuda = GetParam() == "cuda";
  Ints lengths = {0, 1, 2, 511, 512, 513, 2047, 2048, 2049, 4097};
  if (cuda) lengths.insert(lengths.end(), {4096, 7162, 7165, 7168, 7169, 16385, 24577, 70001});
  for (const auto& [name, pattern] : kPatterns) {
    for (const v1::DataType dtype : {kFp32, kBf16}) {
      SCOPED_TRACE(absl::StrCat(name, dtype == kBf16 ? " in bf16" : ""));
      ExpectPlainSort(GetParam(), pattern, dtype, lengths, {1, 512, 2048},
                      cuda ? Ints{18, 70, 140} : Ints{10});
    }
  }
}

TEST_P(SelectTest, AMillionScores) {
  ExpectPlainSort(GetParam(), kPatterns[0].second, kFp32, {1 << 20}, {2048}, {1, 140});
}

TEST_P(SelectTest, ARowWhoseSampleIsItsBestPart) {
  constexpr int64_t kLength = 40'001;
  const Pattern pattern = [](int64_t i, double x) {
    const kernels::Sample sample((kLength + 4) / 4);  // The row begins at column 1.
    const uint32_t group = (i + 1) / 4, near = group / sample.step();
    const bool sampled = sample.Group(near) == group || sample.Group(near - 1) == group;
    return sampled ? x + 100 : x;
  };
  ExpectPlainSort(GetParam(), pattern, kFp32, {kLength}, {512, 2048}, {1, 140});
}

TEST_P(SelectTest, ARowThatLeavesTheScoresIsCutAndCounted) {
  Sandbox box(GetParam());
  const Outputs out = box.Run("select_top_k", {{"scores", box.Scores(kFp32, {4, 4}, Reals(16, 1))},
                                               {"lengths", box.Integers(kInt32, {9, 3, 2, -5})},
                                               {"starts", box.Integers(kInt32, {0, 3, -1, 0})},
                                               {"top_k", 2}});
  EXPECT_THAT(box.Integers(out.at("indices_out")), ElementsAre(0, 1, 0, -1, -1, -1, -1, -1));
  EXPECT_EQ(box.faults(), (Faults{{"length", 3}}));
}

}  // namespace
}  // namespace attnprep::tests
