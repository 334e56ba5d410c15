// V4.1's compressor against its formula, however a sequence is cut into steps.
#include <cmath>

#include "tests/ops/sandbox.h"

namespace attnprep::tests {
namespace {

using testing::Each;
using testing::ElementsAre;

using CompressLatentTest = DeviceTest;
ON_BOTH_DEVICES(CompressLatentTest);

// One sequence. Its row g lies in slot g, and the state of its position p in slot p.
class LatentSequence {
 public:
  static constexpr double kEps = 1e-20;

  LatentSequence(Sandbox& box, int ratio, int length, v1::PageFormat format)
      : box_(box),
        ratio_(ratio),
        inputs_(box.Normals(length * ratio * 512, kFp32)),
        weight_(box.Normals(512)),
        view_(box.AddView(format, 2, length)),
        gain_(format == PAGE_FORMAT_FP8 ? 2 : 1) {
    const v1::Tensor table = box.RopeTable(length, box.UsualOr({kFp32, kBf16}));
    angles_ = box.Decode(table).values;
    fixed_ = {{"view", view_},       {"ratio", ratio},
              {"eps", kEps},         {"norm_weight", box.Floats(kBf16, {512}, weight_)},
              {"rope_table", table}, {"kv_scale", 1 / gain_}};
    if (ratio == 1) return;
    Ints pages = box.Distinct(length, length);
    std::ranges::sort(pages);
    fixed_.emplace_back("state.view", box.AddView(PAGE_FORMAT_STATE, 1, length, "width: 1024"));
    fixed_.emplace_back("state.block_table.table", box.Integers(kInt32, pages, {1, length}));
  }

  // Returns the latents. A token of padding follows those from `first` to before `end`.
  Decoded Step(int first, int end) {
    Ints positions, slots;
    for (int p = first; p < end; ++p) {
      positions.push_back(p);
      slots.push_back((p + 1) % ratio_ == 0 ? p / ratio_ : -1);
    }
    const int64_t width = ratio_ * 512, tokens = end - first + 1;
    Reals rows(inputs_.begin() + first * width, inputs_.begin() + end * width);
    rows.resize(tokens * width, NAN);
    Settings settings = fixed_;
    if (ratio_ > 1) settings.emplace_back("state.slots", box_.Integers(kInt64, positions));
    positions.push_back(end);
    // One number for all. A token that took its neighbour for another request's would race with the
    // saving of that one's state.
    v1::Tensor requests = box_.Integers(kInt32, {0});
    requests.set_shape(0, tokens);
    requests.clear_strides();
    requests.add_strides(0);
    settings.insert(settings.end(), {{"kv_score", box_.Floats(kFp32, {tokens, width}, rows)},
                                     {"positions", box_.Integers(kInt64, positions)},
                                     {"token_to_request", requests},
                                     {"slots", box_.Integers(kInt64, slots)}});
    return box_.Decode(box_.Run("compress_latent", settings).at("latent_out"));
  }

  void ExpectStep(int first, int end) {
    const Decoded latents = Step(first, end);
    if (box_.options().wild) return;
    Reals want;
    for (int p = first; p <= end; ++p) {
      const bool emits = p < end && (p + 1) % ratio_ == 0;
      want = Joined(std::move(want), emits ? Latent(p) : Reals(512));
      if (!emits) continue;
      const Reals rounded = Slice(latents.values, p - first, 512);
      ExpectNear(box_.Decode(view_, p / ratio_),
                 Times(Rope(rounded, Slice(angles_, p + 1 - ratio_, 64), 448), gain_), 0.004);
    }
    ExpectNear(latents, want);
  }

  const v1::ViewRef& view() const { return view_; }

 private:
  Reals Latent(int last) const {
    Reals z = Slice(inputs_, last * ratio_, 512);
    for (int d = 0; ratio_ == 2 && d < 512; ++d) {
      const double* both = &inputs_[(last - 1) * 1024 + d];
      const double share = 1 / (1 + std::exp(both[1536] - both[512]));
      z[d] = share * both[0] + (1 - share) * both[1024];
    }
    return RmsNorm(z, kEps, weight_);
  }

  Sandbox& box_;
  int ratio_;
  Reals inputs_, weight_, angles_;
  v1::ViewRef view_;
  double gain_;
  Settings fixed_;
};

TEST_P(CompressLatentTest, FollowsItsFormulaInAnySteps) {
  for (const int ratio : {1, 2}) {
    const auto scenario = [&](Sandbox& box) {
      const int length = box.options().large ? 1200 : 24;
      LatentSequence sequence(box, ratio, length,
                              box.UsualOr({PAGE_FORMAT_KV584, PAGE_FORMAT_KV528, PAGE_FORMAT_KV288,
                                           PAGE_FORMAT_BF16, PAGE_FORMAT_FP8}));
      for (int done = 0; done < length;) {
        const int end = std::min(done + box.OneOf({1, 3, length / 2 + 1}), length);
        sequence.ExpectStep(std::exchange(done, end), end);
      }
    };
    RunScenario(scenario, kRounding, 12);
  }
}

TEST_P(CompressLatentTest, APairWithoutItsFirstTokenIsCountedAndNotWritten) {
  Sandbox box(GetParam());
  LatentSequence sequence(box, 2, 4, PAGE_FORMAT_KV584);
  EXPECT_THAT(Slice(sequence.Step(1, 4).values, 0, 512), Each(0));
  EXPECT_EQ(box.faults(), (Faults{{"state", 1}}));
  box.ExpectOnlyWritten(sequence.view(), {1});
}

// A row of ones has a norm of 1, so its latent is the weight. Its only position does not rotate.
Bytes StoredIn288(Sandbox& box, Reals weight, int64_t position = 0) {
  weight.resize(512);
  const v1::ViewRef view = box.AddView(PAGE_FORMAT_KV288, 1, 1);
  box.Run("compress_latent",
          {{"kv_score", box.Floats(kFp32, {1, 512}, Reals(512, 1))},
           {"norm_weight", box.Floats(kBf16, {512}, weight)},
           {"eps", LatentSequence::kEps},
           {"ratio", 1},
           {"positions", box.Integers(kInt64, {position})},
           {"token_to_request", box.Integers(kInt32, {0})},
           {"rope_table", box.Floats(kFp32, {1, 64}, Joined(Reals(32, 1), Reals(32)))},
           {"view", view},
           {"slots", box.Integers(kInt64, {0})}});
  return box.Raw(view, 0);
}

TEST_P(CompressLatentTest, Kv288MatchesTheWorkedExample) {
  Sandbox box(GetParam());
  Reals row = {1, -0.25};
  row.resize(49);
  row[32] = 4096;      // Its scale would pass the largest e4m3.
  row[48] = 0x1.2p-5;  // Six times three of the smallest.
  const Bytes bytes = StoredIn288(box, row);
  EXPECT_EQ(bytes[0], 0xB7);
  EXPECT_EQ(bytes[16], 0x07);
  EXPECT_THAT(std::span(bytes).subspan(256, 4), ElementsAre(0x23, 0x01, 0x7E, 0x03));
}

TEST_P(CompressLatentTest, ABadPositionIsCountedOnceAndWritesNothing) {
  for (const int64_t position : {-1, 1}) {
    Sandbox box(GetParam());
    EXPECT_THAT(StoredIn288(box, {1}, position), Each(Sandbox::kPoison));
    EXPECT_EQ(box.faults(), (Faults{{"position", 1}}));
  }
}

}  // namespace
}  // namespace attnprep::tests
