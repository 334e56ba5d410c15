// Gathers and moves, on pages of random bytes.
#include <algorithm>

#include "tests/ops/sandbox.h"

namespace attnprep::tests {
namespace {

// Small enough to be finite in every format, scales included.
void Scramble(Sandbox& box, const v1::ViewRef& view) {
  uint32_t state = box.Between(0, 1 << 30);
  for (uint8_t& byte : box.Memory(view.cache())) {
    state = state * 1664525 + 1013904223;
    byte = 0x30 + (state >> 26) + (state >> 10 & 0x80);
  }
}

// Requests of random lengths on random pages.
struct Requests {
  Requests(Sandbox& box, v1::PageFormat format, const std::string& view_fields = "")
      : batch(box.Between(1, 4)),
        page_rows(box.OneOf({2, 5, 64})),
        width(40 / page_rows + 1),
        lengths(box.Draw(batch, 0, 30)),
        table_row(box.Distinct(batch, batch)),
        table(box.Draw(batch * width, 0, 5)),
        view(box.AddView(format, page_rows, 6, view_fields)) {
    Scramble(box, view);
    settings = {{"view", view}, {"block_table.table", box.Integers(kInt32, table, {batch, width})}};
    if (box.Coin()) {
      settings.emplace_back("requests", box.Integers(kInt32, table_row));
    } else {
      std::ranges::sort(table_row);
    }
  }

  int64_t Slot(int b, int64_t i) const {
    return table[table_row[b] * width + i / page_rows] * page_rows + i % page_rows;
  }

  int batch, page_rows, width;
  Ints lengths, table_row, table;
  v1::ViewRef view;
  Settings settings;
};

void GatherKvAs(Sandbox& box, bool padded, v1::PageFormat format) {
  const bool plain = format == PAGE_FORMAT_BF16 || format == PAGE_FORMAT_FP8;
  const int width = plain ? box.OneOf({512, 576}) : format == PAGE_FORMAT_KV656 ? 576 : 512;
  Requests r(box, format, absl::StrCat("width: ", width));
  // The room for a request; most of it stays untouched in a large gather.
  const int each = box.options().large ? 2100 / r.batch : 35, offset = box.Between(0, 5),
            ratio = box.OneOf({1, 4});
  const double kv_scale = format == PAGE_FORMAT_FP8 ? 0.75 : 1;
  const Ints first = box.Draw(r.batch, 0, 9);
  Ints starts, tokens;
  for (int b = 0; b < r.batch; ++b) {
    starts.push_back(b * each + offset);
    tokens.push_back((first[b] + r.lengths[b]) * ratio + ratio / 2);
  }
  const v1::Tensor out =
      box.Poisoned(kBf16, padded ? Shape{r.batch, each, width} : Shape{r.batch * each, width});
  const Settings own = padded ? Settings{{"seq_lens", box.Integers(kInt32, tokens)},
                                         {"gather_lens", box.Integers(kInt32, r.lengths)},
                                         {"ratio", ratio},
                                         {"offset", offset}}
                              : Settings{{"seq_lens", box.Integers(kInt32, r.lengths)},
                                         {"row_starts", box.Integers(kInt32, starts)},
                                         {"first_rows", box.Integers(kInt32, first)}};
  r.settings.insert(r.settings.end(), own.begin(), own.end());
  r.settings.insert(r.settings.end(), {{"out", out}, {"kv_scale", kv_scale}});
  box.Run(padded ? "gather_padded" : "gather_packed", r.settings);
  if (box.options().wild || box.options().large) return;

  const Reals got = box.Decode(out).values;
  for (int row = 0; row < r.batch * each; ++row) {
    const int b = row / each, i = row - starts[b];
    if (i < 0 || i >= r.lengths[b]) {
      ASSERT_TRUE(std::ranges::all_of(Slice(got, row, width), [](double x) {
        return std::isnan(x);
      })) << row;
      continue;
    }
    const Reals stored = Times(box.Decode(r.view, r.Slot(b, first[b] + i)).values, kv_scale);
    ASSERT_EQ(Slice(got, row, width), Rounded(Rounded(stored, kFp32))) << row;
  }
}

void GatherKv(Sandbox& box, bool padded) {
  for (const v1::PageFormat format : {PAGE_FORMAT_KV584, PAGE_FORMAT_KV656, PAGE_FORMAT_KV528,
                                      PAGE_FORMAT_KV288, PAGE_FORMAT_BF16, PAGE_FORMAT_FP8})
    GatherKvAs(box, padded, format);
}

void GatherIndexKeys(Sandbox& box) {
  Requests r(box, box.OneOf({PAGE_FORMAT_INDEX_FP8, PAGE_FORMAT_INDEX_FP8_PACKED,
                             PAGE_FORMAT_INDEX_MXFP4}));
  Ints starts = {0}, slots;
  for (int b = 0; b < r.batch; ++b) {
    starts.push_back(starts[b] + r.lengths[b]);
    for (int i = 0; i < r.lengths[b]; ++i) slots.push_back(r.Slot(b, i));
  }
  const bool by_slots = box.UsualOr({false, true});
  const int spare = by_slots ? 0 : box.options().large ? 33000 : 3;
  r.settings.insert(r.settings.end(),
                    {{"row_starts", box.Integers(kInt32, starts)}, {"rows", slots.size() + spare}});
  Outputs out = box.Run(
      "gather_index_keys",
      by_slots ? Settings{{"view", r.view}, {"slots", box.Integers(kInt64, slots)}} : r.settings);
  if (box.options().wild) return;

  Bytes values, scales;
  for (const int64_t slot : slots) {
    const Bytes row = box.Raw(r.view, slot);
    values.insert(values.end(), row.begin(), row.end() - 4);
    scales.insert(scales.end(), row.end() - 4, row.end());
  }
  values.insert(values.end(), spare * out["values_out"].shape(1), Sandbox::kPoison);
  scales.insert(scales.end(), spare * 4, Sandbox::kPoison);
  EXPECT_EQ(box.Raw(out["values_out"]), values);
  EXPECT_EQ(box.Raw(out["scales_out"]), scales);
}

void MoveRows(Sandbox& box) {
  // More than 256 pairs go through scratch.
  const int slots = box.options().large ? 270 : box.OneOf({12, 48});
  const int count = box.options().large ? box.OneOf({256, 257}) : box.Between(0, slots);
  const Ints sources = box.Draw(count, -1, slots - 1), destinations = box.Distinct(count, slots);
  Settings settings = {{"sources", box.Integers(kInt64, sources)},
                       {"destinations", box.Integers(kInt64, destinations)}};
  std::vector<std::pair<v1::ViewRef, std::vector<Bytes>>> views(box.OneOf({1, 3, 14}));
  for (auto& [view, want] : views) {
    const auto format =
        static_cast<v1::PageFormat>(box.Between(v1::PAGE_FORMAT_KV584, v1::PageFormat_MAX));
    const bool any_width = format == PAGE_FORMAT_STATE || format == PAGE_FORMAT_OPAQUE;
    view = box.AddView(format, 3, slots / 3, any_width ? "width: 1024" : "");
    Scramble(box, view);
    settings.emplace_back("views", view);
    for (int slot = 0; slot < slots; ++slot) want.push_back(box.Raw(view, slot));
    for (int i = 0; i < count; ++i) {
      if (sources[i] >= 0) want[destinations[i]] = box.Raw(view, sources[i]);
    }
  }
  // So do views that share bytes.
  if (!box.options().usual && box.Coin()) settings.emplace_back("views", views[0].first);
  box.Run("move_rows", settings);
  if (box.options().wild) return;

  for (const auto& [view, want] : views) {
    for (int slot = 0; slot < slots; ++slot) ASSERT_EQ(box.Raw(view, slot), want[slot]) << slot;
  }
}

using GatherTest = DeviceTest;
ON_BOTH_DEVICES(GatherTest);

TEST_P(GatherTest, Padded) {
  RunScenario([](Sandbox& box) { GatherKv(box, true); }, kExact, 4);
}
TEST_P(GatherTest, Packed) {
  RunScenario([](Sandbox& box) { GatherKv(box, false); }, kExact, 4);
}
TEST_P(GatherTest, IndexKeys) { RunScenario(GatherIndexKeys, kExact); }
TEST_P(GatherTest, OverlappingMoves) { RunScenario(MoveRows, kExact); }

TEST_P(GatherTest, ASplitRowMovesWithItsScalesAndNothingElse) {
  Sandbox box(GetParam());
  const v1::ViewRef view = box.AddView(PAGE_FORMAT_KV584, 64, 3);
  box.Run({MakeOp("qnorm_rope_kv_insert", {{"kv", box.Floats(kBf16, {1, 512}, box.Normals(512))},
                                           {"slots", box.Integers(kInt64, {65})},
                                           {"view", view}}),
           MakeOp("move_rows", {{"views", view},
                                {"sources", box.Integers(kInt64, {65})},
                                {"destinations", box.Integers(kInt64, {130})}})});
  EXPECT_EQ(box.Raw(view, 130), box.Raw(view, 65));
  EXPECT_EQ(box.Memory(view.cache())[2 * 37440 + 36864 + 2 * 8 + 7], 0);
  box.ExpectOnlyWritten(view, {65, 130});
}

TEST_P(GatherTest, ABadPageGivesZerosAndABadLengthStaysInItsRows) {
  Sandbox box(GetParam());
  const v1::ViewRef view = box.AddView(PAGE_FORMAT_BF16, 1, 1);
  std::ranges::fill(box.Memory(view.cache()), 0x40);
  const Outputs out = box.Run(
      "gather_padded", {{"view", view},
                        {"block_table.table", box.Integers(kInt32, {0, 1, 0, 0, 0, 0}, {2, 3})},
                        {"seq_lens", box.Integers(kInt32, {3, -1})},
                        {"out_rows", 2}});
  const Reals got = box.Decode(out.at("out")).values;
  EXPECT_THAT((Reals{got[0], got[512], got[1024]}), testing::ElementsAre(3, 0, testing::IsNan()));
  EXPECT_EQ(box.faults(), (Faults{{"length", 2}, {"page", 1}}));
}

}  // namespace
}  // namespace attnprep::tests
