// The compressors, over whole sequences fed in steps.
#include <numeric>

#include "tests/ops/sandbox.h"

namespace attnprep::tests {
namespace {

constexpr double kEps = 1e-6;

enum class Kind : uint8_t { kMain4, kIndex4, kRows128, kOnline128, kPooledKeys };

// One compressor and some sequences of random inputs. State and output rows are on shuffled pages.
class Compressor {
 public:
  // Tokens of one sequence in one step. A `rejected` token has other inputs.
  struct Run {
    int sequence, first, count, rejected = 0;
  };

  Compressor(Sandbox& box, Kind kind, int sequences, int length)
      : box_(box),
        keys_(kind == Kind::kPooledKeys),
        length_(length),
        ratio_(kind == Kind::kRows128 || kind == Kind::kOnline128 ? 128 : 4),
        width_(kind == Kind::kIndex4 || keys_ ? 128 : 512),
        halves_(ratio_ == 4 && !keys_ ? 2 : 1),
        state_rows_(kind == Kind::kOnline128 ? 1 : 4),
        state_width_((length + 32) / state_rows_),
        hadamard_(width_ == 128 && box.Coin()),
        format_(width_ == 128
                    ? box.UsualOr({PAGE_FORMAT_INDEX_FP8, PAGE_FORMAT_INDEX_MXFP4})
                    : box.UsualOr({PAGE_FORMAT_KV584, PAGE_FORMAT_BF16, PAGE_FORMAT_FP8})),
        inputs_(box.Normals(sequences * length * row(), keys_ ? kBf16 : kFp32)),
        ape_(box.Normals(ratio_ * halves_ * width_)),
        weight_(box.Normals(width_)),
        bias_(box.Normals(width_)),
        state_table(box.Distinct(sequences * state_width_, sequences * state_width_)),
        out_slots_(box.Distinct(sequences * groups(), sequences * groups() + 1)) {
    view = box.AddView(format_, 2, out_slots_.size() / 2 + 1,
                       absl::StrCat("hadamard: ", int{hadamard_}));
    state = kind == Kind::kOnline128 ? box.AddView(PAGE_FORMAT_ONLINE_STATE, 1, state_table.size())
                                     : box.AddView(PAGE_FORMAT_STATE, 4, state_table.size(),
                                                   absl::StrCat("width: ", row()));
    fixed_ = {{"view", view},
              {"state.view", state},
              {"eps", kEps},
              {"norm_weight", box.Floats(kBf16, {width_}, weight_)}};
    Reals ape = ape_;
    if (keys_) {
      fixed_.emplace_back("norm_bias", box.Floats(kFp32, {width_}, bias_));
    } else {
      const v1::Tensor table = box.RopeTable(length);
      angles_ = box.Decode(table).values;
      fixed_.insert(fixed_.end(), {{"ratio", ratio_}, {"rope_table", table}});
      if (format_ == PAGE_FORMAT_FP8) fixed_.emplace_back("kv_scale", 0.5);
      if (halves_ == 2 && box.Coin()) {
        ape.clear();
        for (int j = 0; j < 8; ++j) ape = Joined(ape, Slice(ape_, j % 4 * 2 + j / 4, width_));
        fixed_.emplace_back("ape_by_member", 1);
      }
    }
    fixed_.emplace_back("ape", box.Floats(kFp32, {ratio_, halves_ * width_}, ape, true));
  }

  // The `padding` tokens carry on the last run's positions, as stale buffers can, but have no
  // slots.
  void Step(const std::vector<Run>& runs, Settings settings = {}, int padding = 0) {
    Ints positions, requests, slots, state_slots;
    Reals values, scores, rows;
    for (const Run& run : runs) {
      for (int i = 0; i < run.count + (&run == &runs.back() ? padding : 0); ++i) {
        const int p = run.first + i;
        const bool live = i < run.count, ends = live && (p + 1) % ratio_ == 0 && p < length_;
        positions.push_back(p);
        requests.push_back(run.sequence);
        slots.push_back(ends ? OutSlot(run.sequence, p / ratio_) : -1);
        state_slots.push_back(live ? StateSlot(run.sequence, p) : -1);
        const Reals x = !live                          ? Reals(row(), NAN)
                        : i < run.count - run.rejected ? Input(run.sequence, p)
                                                       : box_.Normals(row());
        rows = Joined(std::move(rows), x);
        if (keys_) values = Joined(std::move(values), Slice(x, 0, 128));
        if (keys_) scores = Joined(std::move(scores), Slice(x, 1, 128));
      }
    }
    const int64_t n = positions.size();
    settings.insert(settings.end(), fixed_.begin(), fixed_.end());
    settings.insert(settings.end(),
                    {{"positions", box_.Integers(kInt64, positions)},
                     {"token_to_request", box_.Integers(kInt32, requests)},
                     {"slots", box_.Integers(kInt64, slots)},
                     {"state.slots", box_.Integers(kInt64, state_slots)},
                     {"state.block_table.table",
                      box_.Integers(kInt32, state_table,
                                    {std::ssize(state_table) / state_width_, state_width_})}});
    if (keys_) {
      settings.insert(settings.end(), {{"k", box_.Floats(kBf16, {n, 128}, values)},
                                       {"gate", box_.Floats(kBf16, {n, 128}, scores)}});
    } else {
      settings.emplace_back("kv_score", box_.Floats(kFp32, {n, row()}, rows));
    }
    box_.Run(keys_ ? "pool_index_keys" : "compress", settings);
  }

  // Feeds all sequences in mixed batches of prefill chunks and single tokens.
  void FeedInRandomSteps(int sequences, int max_chunk) {
    for (std::vector<int> done(sequences); std::ranges::count(done, length_) < sequences;) {
      std::vector<Run> runs;
      for (int s = 0; s < sequences; ++s) {
        const int count =
            std::min(box_.OneOf({1, 3, box_.Between(1, max_chunk), max_chunk}), length_ - done[s]);
        if (count > 0) runs.push_back({s, std::exchange(done[s], done[s] + count), count});
      }
      Step(runs, {}, box_.OneOf({0, 9}));
    }
  }

  void ExpectFormula(int sequence, int first_group = 0) {
    for (int g = first_group; g < groups(); ++g) {
      SCOPED_TRACE(absl::StrCat("sequence ", sequence, ", group ", g));
      ExpectNear(box_.Decode(view, OutSlot(sequence, g)), Formula(sequence, g),
                 hadamard_ || keys_ ? 0.02 : 0.004);
    }
    ExpectNoStrayWrites();
  }
  void ExpectNoStrayWrites() { box_.ExpectOnlyWritten(view, out_slots_); }

  std::vector<Bytes> Rows(int sequence) {
    std::vector<Bytes> rows(groups());
    for (int g = 0; g < groups(); ++g) rows[g] = box_.Raw(view, OutSlot(sequence, g));
    return rows;
  }

  int64_t StateSlot(int sequence, int p) const {
    return state_table[sequence * state_width_ + p / state_rows_] * state_rows_ + p % state_rows_;
  }
  int64_t OutSlot(int sequence, int g) const { return out_slots_[sequence * groups() + g]; }
  double& InputAt(int sequence, int p, int column) {
    return inputs_[(sequence * length_ + p) * row() + column];
  }
  // Gives sequence 1 the inputs of sequence 0, and its state pages, for the first `tokens`.
  void SharePrefix(int tokens) {
    std::copy_n(inputs_.begin(), tokens * row(), inputs_.begin() + length_ * row());
    std::copy_n(state_table.begin(), tokens / state_rows_, state_table.begin() + state_width_);
  }
  int ratio() const { return ratio_; }

 private:
  int row() const { return 2 * halves_ * width_; }
  int groups() const { return length_ / ratio_; }
  Reals Input(int sequence, int p) const { return Slice(inputs_, sequence * length_ + p, row()); }

  Reals Formula(int sequence, int g) const {
    Reals total(width_), sum(width_);
    for (int p = std::max((g + 1 - halves_) * ratio_, 0); p < (g + 1) * ratio_; ++p) {
      const int half = p / ratio_ - (g + 1 - halves_);
      const Reals x = Input(sequence, p), ape = Slice(ape_, p % ratio_ * halves_ + half, width_);
      const Reals value =
          keys_ ? LayerNorm(Slice(x, 0, 128), kEps, weight_, bias_) : Slice(x, half, width_);
      for (int d = 0; d < width_; ++d) {
        const double weight = std::exp(x[(halves_ + half) * width_ + d] + ape[d]);
        total[d] += weight * value[d];
        sum[d] += weight;
      }
    }
    for (int d = 0; d < width_; ++d) total[d] /= sum[d];
    if (!keys_)
      total = Rope(RmsNorm(total, kEps, weight_), Slice(angles_, g * ratio_, 64), width_ - 64);
    return hadamard_ ? Hadamard(total) : Times(total, format_ == PAGE_FORMAT_FP8 ? 2 : 1);
  }

  Sandbox& box_;
  bool keys_;
  int length_, ratio_, width_, halves_, state_rows_, state_width_;
  bool hadamard_;
  v1::PageFormat format_;
  Reals inputs_, ape_, weight_, bias_, angles_;
  Settings fixed_;

 public:
  Ints state_table;
  v1::ViewRef view, state;

 private:
  Ints out_slots_;
};

constexpr Kind kKinds[] = {Kind::kMain4, Kind::kIndex4, Kind::kRows128, Kind::kOnline128,
                           Kind::kPooledKeys};

bool IsRatio128(Kind kind) { return kind == Kind::kRows128 || kind == Kind::kOnline128; }

class CompressTest : public DeviceTest {
 protected:
  void RunRandomSteps(Kind kind) {
    RunScenario(
        [&](Sandbox& box) {
          // With scrambled positions a step may read the very rows that it saves.
          if (box.options().wild) return;
          const bool large = box.options().large;
          const int sequences = large ? 2 : box.Between(1, IsRatio128(kind) ? 2 : 3);
          const int length = large              ? 660
                             : IsRatio128(kind) ? box.Between(256, 270)
                                                : box.Between(9, 40);
          Compressor compressor(box, kind, sequences, length);
          compressor.FeedInRandomSteps(sequences, large ? 600 : length / 2);
          for (int s = 0; s < sequences; ++s) compressor.ExpectFormula(s);
        },
        kRounding, 4);
  }
};
ON_BOTH_DEVICES(CompressTest);

TEST_P(CompressTest, Ratio4) { RunRandomSteps(Kind::kMain4); }
TEST_P(CompressTest, Ratio4OfTheIndexer) { RunRandomSteps(Kind::kIndex4); }
TEST_P(CompressTest, Ratio128) { RunRandomSteps(Kind::kRows128); }
TEST_P(CompressTest, Ratio128Online) { RunRandomSteps(Kind::kOnline128); }
TEST_P(CompressTest, PooledKeys) { RunRandomSteps(Kind::kPooledKeys); }

TEST_P(CompressTest, WildInputIsCountedAndStaysInItsRows) {
  for (const Kind kind : kKinds) {
    Sandbox box(GetParam(), 1, {.strided = true, .wild = true});
    Compressor compressor(box, kind, 2, 260);
    compressor.FeedInRandomSteps(2, 200);
    EXPECT_THAT(box.faults(), testing::Contains(testing::Key("position")));
    compressor.ExpectNoStrayWrites();
  }
}

TEST_P(CompressTest, SavedRowsGiveTheSameBytesForAnyChunking) {
  for (const Kind kind : {Kind::kMain4, Kind::kIndex4, Kind::kRows128, Kind::kPooledKeys}) {
    // On the GPU the whole is long enough for a prefill's kernels, and the chunks take a decode's.
    const int length = GetParam() == "cuda" ? 520 : IsRatio128(kind) ? 130 : 30;
    Sandbox box(GetParam(), 1, {.usual = true}), other(GetParam(), 1, {.usual = true});
    Compressor whole(box, kind, 1, length), chunked(other, kind, 1, length);
    whole.Step({{0, 0, length}});
    chunked.FeedInRandomSteps(1, length / 4);
    EXPECT_EQ(whole.Rows(0), chunked.Rows(0));
  }
}

// On the GPU a step with more than 24 groups has a kernel of its own.
TEST_P(CompressTest, ALargeMixedStepOfRatio128GivesTheBytesOfSmallOnes) {
  const int sequences = GetParam() == "cuda" ? 65 : 2;
  Sandbox box(GetParam(), 1, {.usual = true}), other(GetParam(), 1, {.usual = true});
  Compressor large(box, Kind::kRows128, sequences, 256),
      small(other, Kind::kRows128, sequences, 256);
  // Each sequence ends a group with saved members and leaves one open. The first ends are evenly
  // spaced, so that some clusters pool several groups.
  std::vector<Compressor::Run> before, step, after, whole;
  for (int s = 0; s < sequences; ++s) {
    const int first = s < 40 ? 50 : 10 + s, count = s < 40 ? 117 : 128;
    before.push_back({s, 0, first});
    step.push_back({s, first, count});
    after.push_back({s, first + count, 256 - first - count});
    whole.push_back({s, 0, 256});
    if (whole.size() == 11 || s == sequences - 1) small.Step(std::exchange(whole, {}));
  }
  for (const auto& runs : {before, step, after}) large.Step(runs);
  for (int s = 0; s < sequences; ++s) EXPECT_EQ(large.Rows(s), small.Rows(s)) << "sequence " << s;
  large.ExpectFormula(sequences - 1);
  EXPECT_EQ(box.faults(), Faults{});
}

TEST_P(CompressTest, ADecodeBatchCanEndAllItsGroupsAtOnce) {
  for (const Kind kind : kKinds) {
    Sandbox box(GetParam());
    const int sequences = GetParam() == "cuda" ? 35 : 2, length = IsRatio128(kind) ? 128 : 8;
    Compressor compressor(box, kind, sequences, length);
    std::vector<Compressor::Run> prefill, decode;
    for (int s = 0; s < sequences; ++s) {
      prefill.push_back({s, 0, length - 1});
      decode.push_back({s, length - 1, 1});
    }
    compressor.Step(prefill);
    compressor.Step(decode);
    for (int s = 0; s < sequences; ++s) compressor.ExpectFormula(s);
  }
}

TEST_P(CompressTest, RejectedDraftsLeaveNoTrace) {
  constexpr int kDrafts = 6;
  for (const Kind kind : kKinds) {
    // The drafts cross the end of a group.
    const int start = IsRatio128(kind) ? 125 : 6, length = start + 10;
    Sandbox box(GetParam());
    Compressor plain(box, kind, 1, length);
    plain.Step({{0, 0, start}});
    for (int p = start; p < length; ++p) plain.Step({{0, p, 1}});
    for (int accepted = 1; accepted <= kDrafts; ++accepted) {
      Sandbox other(GetParam());
      Compressor drafted(other, kind, 1, length);
      drafted.Step({{0, 0, start}});
      drafted.Step({{0, start, kDrafts, kDrafts - accepted}}, {{"state.rollback_tokens", kDrafts}});
      drafted.Step({{0, start + accepted, length - start - accepted}});
      EXPECT_EQ(drafted.Rows(0), plain.Rows(0))
          << "kind " << static_cast<int>(kind) << ", accepted " << accepted;
    }
  }
}

TEST_P(CompressTest, ASharedPrefixOf256TokensCanBeResumed) {
  for (const Kind kind : kKinds) {
    Sandbox box(GetParam());
    Compressor compressor(box, kind, 2, IsRatio128(kind) ? 384 : 280);
    const int length = compressor.ratio() == 128 ? 384 : 280;
    compressor.SharePrefix(256);
    compressor.Step({{0, 0, length}}, {{"state.prefix_block", 256}});
    compressor.Step({{1, 256, length - 256}});
    compressor.ExpectFormula(1, 256 / compressor.ratio());
  }
}

TEST_P(CompressTest, OnlyTheStateThatCanBeNeededIsSaved) {
  const auto expect_saved = [&](Kind kind, int length, const Settings& settings,
                                const Ints& positions) {
    Sandbox box(GetParam());
    Compressor compressor(box, kind, 1, length);
    compressor.Step({{0, 0, length}}, settings);
    Ints saved;
    for (int p = 0; p < length; ++p) {
      if (!std::isnan(box.Decode(compressor.state, compressor.StateSlot(0, p)).values[0]))
        saved.push_back(p);
    }
    EXPECT_EQ(saved, positions);
  };
  expect_saved(Kind::kIndex4, 26, {{"state.prefix_block", 16}},
               {12, 13, 14, 15, 20, 21, 22, 23, 24, 25});
  expect_saved(Kind::kRows128, 131, {}, {128, 129, 130});
  expect_saved(Kind::kOnline128, 170, {{"state.rollback_tokens", 2}}, {167, 168, 169});
  expect_saved(Kind::kPooledKeys, 9, {}, {8});
}

TEST_P(CompressTest, ANanSpoilsOnlyTheRowThatPoolsIt) {
  Sandbox box(GetParam()), other(GetParam());
  Compressor clean(box, Kind::kMain4, 1, 16), spoiled(other, Kind::kMain4, 1, 16);
  spoiled.InputAt(0, 5, 3) = NAN;  // In the half that feeds the next group.
  clean.Step({{0, 0, 16}});
  spoiled.Step({{0, 0, 16}});
  for (const int g : {0, 1, 3}) EXPECT_EQ(clean.Rows(0)[g], spoiled.Rows(0)[g]);
  EXPECT_EQ(other.faults(), (Faults{{"non_finite", 1}}));
}

TEST_P(CompressTest, AnAbortedStepWritesNothing) {
  for (const Kind kind : kKinds) {
    Sandbox box(GetParam());
    Compressor compressor(box, kind, 1, 170);
    box.Abort();
    compressor.Step({{0, 0, 170}});
    box.ExpectOnlyWritten(compressor.view, {});
    box.ExpectOnlyWritten(compressor.state, {});
  }
}

}  // namespace
}  // namespace attnprep::tests
