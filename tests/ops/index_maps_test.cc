// The index maps: worked examples, then random shapes against their definitions.
#include <algorithm>

#include "tests/ops/sandbox.h"

namespace attnprep::tests {
namespace {

using testing::Each;
using testing::ElementsAre;

// Expected rows of a map, with their lengths.
struct Rows {
  void Add(Ints row, size_t columns, bool compact = true) {
    lengths.push_back(std::ranges::count_if(row, [](int64_t x) { return x >= 0; }));
    if (compact) std::erase(row, -1);
    row.resize(columns, -1);
    entries.insert(entries.end(), row.begin(), row.end());
  }

  Ints entries, lengths;
};

// Tokens of some requests, a few of them padding, and a block table that covers `rows` rows.
struct Lookup {
  Lookup(Sandbox& box, int rows)
      : tokens(box.options().large ? box.Between(1025, 1040) : box.Between(1, 9)),
        requests(box.Between(1, 4)),
        page_rows(box.UsualOr({64, 2, 6})),
        width((rows + page_rows - 1) / page_rows),
        request(box.Draw(tokens, 0, requests - 1)),
        slots(box.Draw(tokens, -1, 5)),
        table(box.Draw(requests * width, 0, 9)) {
    Ints flags(tokens);
    std::ranges::transform(slots, flags.begin(), [](int64_t slot) { return slot >= 0; });
    settings = {{"token_to_request", box.Integers(kInt32, request)},
                {"block_table.table", box.Integers(kInt32, table, {requests, width})},
                {"view", box.AddView(PAGE_FORMAT_INDEX_MXFP4, page_rows, 10)},
                {"valid", box.Coin() ? box.Integers(kInt64, slots) : box.Integers(kBool, flags)}};
  }

  Settings With(Settings more) const {
    more.insert(more.end(), settings.begin(), settings.end());
    return more;
  }
  bool Live(int t) const { return slots[t] >= 0; }
  int64_t Slot(int t, int64_t i, int stride = 0) const {
    return table[request[t] * width + i / page_rows] * (stride ? stride : page_rows) +
           i % page_rows;
  }

  int tokens, requests, page_rows, width;
  Ints request, slots, table;
  Settings settings;
};

// Indices below `rows`: all valid, valid ones first, or with gaps anywhere.
Ints TopK(Sandbox& box, int tokens, int top_k, int rows) {
  Ints indices = box.Draw(tokens * top_k, 0, rows - 1);
  for (int t = 0; t < tokens; ++t) {
    const int style = box.Between(0, 2), length = box.Between(0, top_k);
    for (int j = 0; j < top_k; ++j) {
      if ((style == 1 && j >= length) || (style == 2 && indices[t * top_k + j] % 3 == 0))
        indices[t * top_k + j] = -1 - j % 2;
    }
  }
  return indices;
}

int Width(Sandbox& box) {
  return box.options().large   ? box.OneOf({512, 700})
         : box.options().usual ? box.OneOf({500, 512, 2048, 2176})
                               : box.OneOf({1, 192, 512, 513, 2048, 2176, 4224});
}

void GlobalTopK(Sandbox& box) {
  const Lookup l(box, 300);
  const int top_k = Width(box), pad_to = box.OneOf({1, 1, 128}),
            columns = (top_k + pad_to - 1) / pad_to * pad_to;
  const Ints indices = TopK(box, l.tokens, top_k, 300);
  const v1::Tensor in = box.Integers(kInt32, indices, {l.tokens, top_k});
  const v1::Tensor out =
      columns == top_k && box.Coin() ? in : box.Poisoned(kInt32, {l.tokens, columns});
  // Poison reads as -1, which would pass for a written entry.
  if (out.region() != in.region()) std::ranges::fill(box.Memory(out.region()), 0x55);
  const Outputs result =
      box.Run("global_topk", l.With({{"indices", in}, {"pad_to", pad_to}, {"slots_out", out}}));
  if (box.options().wild) return;

  Rows want;
  for (int t = 0; t < l.tokens; ++t) {
    Ints row;
    for (int j = 0; j < top_k && l.Live(t); ++j) {
      if (indices[t * top_k + j] >= 0) row.push_back(l.Slot(t, indices[t * top_k + j]));
    }
    want.Add(row, columns);
  }
  EXPECT_EQ(box.Integers(out), want.entries);
  EXPECT_EQ(box.Integers(result.at("lengths_out")), want.lengths);
}

void Remap(Sandbox& box) {
  const Lookup l(box, 300);
  const int top_k = Width(box), ranks = box.UsualOr({1, 1, 3}), rank = box.Between(0, ranks - 1),
            interleave = box.Between(1, 2);
  const int stride = box.OneOf({0, 100});
  const bool compact = box.Coin(), safe = box.Coin();
  const bool mixed = box.UsualOr({false, true, true});
  const Ints indices = TopK(box, l.tokens, top_k, 300 * ranks),
             prefill = box.Draw(l.tokens, -2, mixed ? 1 : -1), starts = {0, 5000};
  Settings settings = l.With({{"indices", box.Integers(kInt32, indices, {l.tokens, top_k})},
                              {"compact", int{compact}},
                              {"page_stride_rows", stride},
                              {"context_parallel.size", ranks},
                              {"context_parallel.rank", rank},
                              {"context_parallel.interleave", interleave},
                              {"context_parallel.rank_stride", 10000},
                              {"safe_lengths", int{safe}}});
  if (mixed) {
    settings.insert(settings.end(), {{"prefill_request", box.Integers(kInt32, prefill)},
                                     {"prefill_starts", box.Integers(kInt32, starts)}});
  }
  const Outputs out = box.Run("remap_indices", settings);
  if (box.options().wild) return;

  Rows want;
  Ints safe_lengths;
  for (int t = 0; t < l.tokens; ++t) {
    Ints row(top_k, -1);
    for (int j = 0; j < top_k && l.Live(t); ++j) {
      const int64_t i = indices[t * top_k + j], owner = i / interleave % ranks;
      const int64_t local = i / (ranks * interleave) * interleave + i % interleave;
      if (i < 0) continue;
      row[j] = prefill[t] >= 0 ? owner * 10000 + starts[prefill[t]] + local
               : owner == rank ? l.Slot(t, local, stride)
                               : -1;
    }
    want.Add(row, top_k, compact);
    safe_lengths.push_back(std::max<int64_t>(want.lengths[t], 1));
    if (safe && want.lengths[t] == 0) want.entries[t * top_k] = 0;
  }
  EXPECT_EQ(box.Integers(out.at("slots_out")), want.entries);
  EXPECT_EQ(box.Integers(out.at("lengths_out")), want.lengths);
  if (safe) {
    EXPECT_EQ(box.Integers(out.at("safe_lengths_out")), safe_lengths);
  }
}

// The maps that need only positions, in one list as a step makes them.
void StepMaps(Sandbox& box) {
  const Lookup l(box, 3000);
  const int window = box.OneOf({1, 128, 130}), ratio = box.OneOf({4, 128}),
            width = box.OneOf({16, 128, 768});
  const int prefill_tokens = box.Between(0, l.tokens);
  Ints position = box.Draw(l.tokens, 0, 2999);
  for (int64_t& p : position) p = box.OneOf({p, p % 200, p % 2560 | 127}) % (width * ratio);
  const bench::Setting positions("positions", box.Integers(kInt64, position));
  const Outputs windows = box.Run("window_indices", l.With({positions, {"window", window}}));
  const Outputs all = box.Run(
      "compressed_indices",
      l.With({positions, {"ratio", ratio}, {"width", width}, {"prefill_tokens", prefill_tokens}}));
  const Outputs slots = box.Run("compressed_slots", l.With({positions, {"ratio", ratio}}));
  if (box.options().wild) return;

  Rows want_windows, want_all;
  Ints want_slots;
  for (int t = 0; t < l.tokens; ++t) {
    const int64_t seen = l.Live(t) ? position[t] + 1 : 0;
    Ints in_window, compressed;
    for (int64_t p = std::max<int64_t>(seen - window, 0); p < seen; ++p)
      in_window.push_back(l.Slot(t, p));
    for (int j = 0; j < seen / ratio; ++j)
      compressed.push_back(t < l.tokens - prefill_tokens ? l.Slot(t, j) : j);
    want_windows.Add(in_window, window);
    want_all.Add(compressed, width);
    want_slots.push_back(seen > 0 && seen % ratio == 0 ? l.Slot(t, position[t] / ratio) : -1);
  }
  EXPECT_EQ(box.Integers(windows.at("slots_out")), want_windows.entries);
  EXPECT_EQ(box.Integers(windows.at("lengths_out")), want_windows.lengths);
  EXPECT_EQ(box.Integers(all.at("slots_out")), want_all.entries);
  EXPECT_EQ(box.Integers(all.at("lengths_out")), want_all.lengths);
  EXPECT_EQ(box.Integers(slots.at("slots_out")), want_slots);
}

void Combine(Sandbox& box) {
  constexpr int kWindow = 128, kRatio = 4, kOffset = 700, kRows = 2000;
  const int batch = 3, top_k = box.OneOf({0, 64, 512});
  const Ints lengths = box.options().large ? Ints{1100, 0, 3} : box.Draw(batch, 0, 9),
             earlier = {0, 100, 1500};
  Ints starts = {17}, seq_lens, gather_lens;
  for (int b = 0; b < batch; ++b) {
    starts.push_back(starts[b] + lengths[b]);
    seq_lens.push_back(earlier[b] + lengths[b]);
    gather_lens.push_back(lengths[b] + std::min<int64_t>(earlier[b], kWindow - 1));
  }
  const int tokens = starts[batch] - starts[0] + 2;  // The last two are padding.
  const bool given = box.Coin();
  Ints indices = box.Draw(tokens * top_k, -1, kOffset - 1);
  for (int b = 0, at = 0; b < batch; ++b) {
    for (int64_t seen = earlier[b] + 1; seen <= seq_lens[b]; ++seen) {
      for (int j = 0; j < top_k; ++j) indices[at++] %= std::max<int64_t>(seen / kRatio, 1);
    }
  }
  Settings settings = {{"query_starts", box.Integers(kInt32, starts)},
                       {"seq_lens", box.Integers(kInt32, seq_lens)},
                       {"gather_lens", box.Integers(kInt32, gather_lens)},
                       {"tokens", tokens},
                       {"top_k", top_k},
                       {"ratio", kRatio},
                       {"window", kWindow},
                       {"request_rows", kRows},
                       {"window_offset", kOffset}};
  if (given) settings.emplace_back("indices", box.Integers(kInt32, indices, {tokens, top_k}));
  const Outputs out = box.Run("combine_topk_window", settings);
  if (box.options().wild) return;

  Rows want;
  const int columns = (top_k + kWindow + 127) / 128 * 128;
  for (int b = 0, t = 0; b < batch; ++b) {
    for (int64_t seen = earlier[b] + 1; seen <= seq_lens[b]; ++seen, ++t) {
      Ints row;
      for (int j = 0; j < seen / kRatio && j < top_k; ++j) {
        const int64_t i = given ? indices[t * top_k + j] : j;
        row.push_back(i < 0 ? -1 : b * kRows + i);
      }
      for (int64_t p = std::max<int64_t>(seen - kWindow, 0); p < seen; ++p) {
        row.push_back(b * kRows + kOffset + p - (seq_lens[b] - gather_lens[b]));
      }
      want.Add(row, columns, false);
      want.lengths.back() = row.size();
    }
  }
  for (int padding = 0; padding < 2; ++padding) want.Add({}, columns);
  EXPECT_EQ(box.Integers(out.at("indices_out")), want.entries);
  EXPECT_EQ(box.Integers(out.at("lengths_out")), want.lengths);
}

void ExpandPools(Sandbox& box) {
  const int tokens = box.options().large ? 1030 : box.Between(1, 6),
            count = box.options().large ? 150 : box.OneOf({5, 512});
  const Ints position = box.Draw(tokens, 0, box.OneOf({9, 4000}));
  Ints pools;
  for (const int64_t p : position)
    std::ranges::copy(box.Draw(count, -1, (p + 1) / 4 - 1), std::back_inserter(pools));
  const Outputs out =
      box.Run("expand_pools", {{"pools", box.Integers(kInt32, pools, {tokens, count})},
                               {"positions", box.Integers(kInt64, position)}});
  if (box.options().wild) return;

  Rows want;
  for (int t = 0; t < tokens; ++t) {
    const int64_t full = (position[t] + 1) / 4 * 4;
    Ints row;
    for (int j = 0; j < full && j < 4 * count; ++j) {
      const int64_t pool = pools[t * count + j / 4];
      row.push_back(pool < 0 ? -1 : 4 * pool + j % 4);
    }
    for (int64_t p = full; p <= position[t]; ++p) row.push_back(p);
    want.Add(row, count == 512 ? 2176 : count == 5 ? 128 : 640, false);
  }
  EXPECT_EQ(box.Integers(out.at("indices_out")), want.entries);
}

class IndexMapsTest : public DeviceTest {
 protected:
  // Two pages of four rows, pages 9 and 2, for request 0.
  Outputs TopKOf(Sandbox& box, const Ints& indices, const Ints& requests, const Settings& more = {},
                 const Ints& table = {9, 2}) {
    Settings settings = {{"indices", box.Integers(kInt32, indices,
                                                  {std::ssize(requests),
                                                   std::ssize(indices) / std::ssize(requests)})},
                         {"token_to_request", box.Integers(kInt32, requests)},
                         {"block_table.table", box.Integers(kInt32, table, {1, 2})},
                         {"view", box.AddView(PAGE_FORMAT_KV584, 4, 10)}};
    settings.insert(settings.end(), more.begin(), more.end());
    return box.Run("global_topk", settings);
  }
};
ON_BOTH_DEVICES(IndexMapsTest);

TEST_P(IndexMapsTest, GlobalTopK) { RunScenario(GlobalTopK, kExact, 16); }
TEST_P(IndexMapsTest, Remap) { RunScenario(Remap, kExact, 16); }
TEST_P(IndexMapsTest, WindowAndCompressedRows) { RunScenario(StepMaps, kExact); }
TEST_P(IndexMapsTest, CombineTopKWindow) { RunScenario(Combine, kExact, 12); }
TEST_P(IndexMapsTest, ExpandPools) { RunScenario(ExpandPools, kExact); }

TEST_P(IndexMapsTest, GarbageIsDroppedAndCountedAndTheRestKeepsItsOrder) {
  Sandbox box(GetParam());
  Outputs out = TopKOf(box, {5, 0, -1, 0, 0x7FC00000, INT32_MAX, 8, 3, 5}, {0, 0, 0});
  EXPECT_THAT(box.Integers(out["slots_out"]), ElementsAre(9, 36, -1, 36, -1, -1, 39, 9, -1));
  EXPECT_THAT(box.Integers(out["lengths_out"]), ElementsAre(2, 1, 2));
  EXPECT_EQ(box.faults(), (Faults{{"index", 3}}));
}

// The GPU maps many rows a quicker way, up to the first entry that has no slot.
TEST_P(IndexMapsTest, OneBadEntryAnywhereInOneOfManyRowsIsDropped) {
  const int tokens = GetParam() == "cuda" ? 1030 : 6, top_k = 644;
  for (const bool in_place : {false, true}) {
    Sandbox box(GetParam());
    Ints indices = box.Draw(tokens * top_k, 0, 7);
    Rows want;
    for (int t = 0; t < tokens; ++t) {
      // None, on the page that does not exist, or past the table.
      indices[t * top_k + t * 5 % top_k] = Ints{-1, 8, 12}[t % 3];
      Ints row(top_k);
      std::transform(&indices[t * top_k], &indices[t * top_k] + top_k, row.begin(), [](int64_t i) {
        return i < 0 || i > 7 ? -1 : i < 4 ? 36 + i : 4 + i;
      });
      want.Add(row, top_k);
    }
    const v1::Tensor in = box.Integers(kInt32, indices, {tokens, top_k});
    const v1::Tensor out =
        in_place ? in : box.Integers(kInt32, Ints(indices.size()), {tokens, top_k});
    const Outputs result =
        box.Run("global_topk", {{"indices", in},
                                {"slots_out", out},
                                {"token_to_request", box.Integers(kInt32, Ints(tokens))},
                                {"block_table.table", box.Integers(kInt32, {9, 2, 10}, {1, 3})},
                                {"view", box.AddView(PAGE_FORMAT_KV584, 4, 10)}});
    EXPECT_EQ(box.Integers(out), want.entries);
    EXPECT_EQ(box.Integers(result.at("lengths_out")), want.lengths);
    EXPECT_EQ(box.faults(), (Faults{{"page", (tokens + 1) / 3}, {"index", tokens / 3}}));
  }
}

void ExpectABadPageDroppedFromRuns(const std::string& device, int tokens) {
  const int width = 600, bad_page = 140;
  Sandbox box(device);
  Ints table = box.Draw(width / 2, 0, 9), positions(tokens);
  table[bad_page] = 10;
  Rows want;
  uint64_t dropped = 0;
  for (int t = 0; t < tokens; ++t) {
    const int rows = t * 101 % (width + 1);
    positions[t] = 4 * rows;
    Ints row(rows);
    for (int j = 0; j < rows; ++j) row[j] = j / 2 == bad_page ? -1 : 2 * table[j / 2] + j % 2;
    dropped += std::ranges::count(row, -1);
    want.Add(row, width);
  }
  const v1::Tensor out = box.Integers(kInt32, Ints(tokens * width), {tokens, width});
  const Outputs result = box.Run(
      "compressed_indices", {{"positions", box.Integers(kInt64, positions)},
                             {"slots_out", out},
                             {"token_to_request", box.Integers(kInt32, Ints(tokens))},
                             {"block_table.table", box.Integers(kInt32, table, {1, width / 2})},
                             {"view", box.AddView(PAGE_FORMAT_KV584, 2, 10)},
                             {"ratio", 4},
                             {"width", width}});
  EXPECT_EQ(box.Integers(out), want.entries);
  EXPECT_EQ(box.Integers(result.at("lengths_out")), want.lengths);
  EXPECT_EQ(box.faults(), (Faults{{"page", dropped}}));
}

TEST_P(IndexMapsTest, ABadPageIsDroppedFromRunsOfRows) {
  ExpectABadPageDroppedFromRuns(GetParam(), 6);
  if (GetParam() == "cuda") ExpectABadPageDroppedFromRuns(GetParam(), 1030);
}

TEST_P(IndexMapsTest, ARequestOrPageBeyondTheTableOrViewIsCounted) {
  Sandbox box(GetParam());
  Outputs out = TopKOf(box, {0, 4, 0, 4}, {0, 1}, {}, {10, 2});
  EXPECT_THAT(box.Integers(out["slots_out"]), ElementsAre(8, -1, -1, -1));
  EXPECT_THAT(box.Integers(out["lengths_out"]), ElementsAre(1, 0));
  EXPECT_EQ(box.faults(), (Faults{{"page", 1}, {"request", 1}}));
}

TEST_P(IndexMapsTest, PaddingIgnoresItsStaleRequestAndIndices) {
  Sandbox box(GetParam());
  Outputs out = TopKOf(box, {1, 2, 3, 99}, {0, 0, 0, 3}, {{"valid", box.Integers(kInt64, {7, 8})}});
  EXPECT_THAT(box.Integers(out["slots_out"]), ElementsAre(37, 38, -1, -1));
  EXPECT_EQ(box.faults(), Faults{});
}

TEST_P(IndexMapsTest, AnAbortedStepGetsNoIndices) {
  Sandbox box(GetParam());
  box.Abort();
  Outputs out = TopKOf(box, {1, 2}, {0});
  EXPECT_THAT(box.Integers(out["slots_out"]), Each(-1));
  EXPECT_THAT(box.Integers(out["lengths_out"]), ElementsAre(0));
}

TEST_P(IndexMapsTest, CompactionGivesTheSameOrder100Times) {
  Sandbox box(GetParam());
  const Ints indices = box.Draw(4224, -3, 7);
  const Ints first = box.Integers(TopKOf(box, indices, {0}).at("slots_out"));
  for (int i = 0; i < 100; ++i)
    ASSERT_EQ(box.Integers(TopKOf(box, indices, {0}).at("slots_out")), first);
}

TEST_P(IndexMapsTest, ATableOfSlotsCanGoThroughASlotMap) {
  Sandbox box(GetParam());
  Outputs out =
      box.Run("window_indices", {{"positions", box.Integers(kInt64, {3})},
                                 {"token_to_request", box.Integers(kInt32, {0})},
                                 {"block_table.table", box.Integers(kInt32, {0, 4, 2, 1}, {1, 4})},
                                 {"block_table.page_rows", 1},
                                 {"block_table.slot_map", box.Integers(kInt64, {-1, 6, 8, -1, 3})},
                                 {"view", box.AddView(PAGE_FORMAT_KV584, 4, 2)},
                                 {"window", 3}});
  EXPECT_THAT(box.Integers(out["slots_out"]), ElementsAre(3, 6, -1));
  EXPECT_EQ(box.faults(), (Faults{{"slot", 1}}));
}

TEST_P(IndexMapsTest, ARingTableWraps) {
  Sandbox box(GetParam());
  EXPECT_THAT(box.Integers(TopKOf(box, {8, 13}, {0}, {{"block_table.wraps", 1}}).at("slots_out")),
              ElementsAre(36, 9));
}

}  // namespace
}  // namespace attnprep::tests
