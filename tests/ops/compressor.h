// Feeds whole sequences to a compressor in steps.
#ifndef ATTNPREP_TESTS_OPS_COMPRESSOR_H_
#define ATTNPREP_TESTS_OPS_COMPRESSOR_H_

#include <algorithm>
#include <cmath>
#include <utility>
#include <vector>

#include "tests/ops/sandbox.h"

namespace attnprep::tests {

enum class Kind : uint8_t { kMain4, kIndex4, kRows128, kOnline128, kPooledKeys };

// One compressor and some sequences of random inputs. State and output rows are on shuffled pages.
class Compressor {
 public:
  static constexpr double kEps = 1e-6;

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
  bool Written(int sequence, int g) {
    return box_.Raw(view, OutSlot(sequence, g))[0] != Sandbox::kPoison ||
           box_.Raw(view, OutSlot(sequence, g))[1] != Sandbox::kPoison;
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

inline constexpr Kind kKinds[] = {Kind::kMain4, Kind::kIndex4, Kind::kRows128, Kind::kOnline128,
                                  Kind::kPooledKeys};

inline bool IsRatio128(Kind kind) { return kind == Kind::kRows128 || kind == Kind::kOnline128; }

}  // namespace attnprep::tests

#endif  // ATTNPREP_TESTS_OPS_COMPRESSOR_H_
