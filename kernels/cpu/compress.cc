#include <algorithm>
#include <vector>

#include "kernels/cpu/ops.h"
#include "kernels/cpu/row.h"

namespace attnprep::kernels::cpu {
namespace {

using Token = Groups::Token;

// The running softmax of every channel of a row.
class Pool {
 public:
  explicit Pool(int width) : channels_(width, Pooling::Empty()) {}

  void Add(const float* values, const float* scores, const float* ape) {
    for (size_t d = 0; d < channels_.size(); ++d)
      channels_[d].Add({scores[d] + ape[d]}, {values[d]});
  }

  void Load(const float* state) {
    for (Pooling& channel : channels_) channel = Pooling::Load(state++);
  }

  void Save(float* state) const {
    for (const Pooling& channel : channels_) channel.Save(state++);
  }

  Row Mean() const {
    Row row(channels_.size());
    std::ranges::transform(channels_, row.values().begin(), &Pooling::Mean);
    return row;
  }

 private:
  std::vector<Pooling> channels_;
};

// Where the token's state goes, or null if it is not saved.
float* StateOf(const Groups& groups, const Token& token, const Context& context) {
  if (groups.HasBadPosition(token)) context.Count(Fault::kPosition);
  if (!groups.Saves(token)) return nullptr;
  return reinterpret_cast<float*>(
      groups.state.ForWrite(groups.state_slots[token.t], context).values);
}

// Pools the group that `token` ends, and with overlap the one before.
Pool PoolRows(const Compress& p, const Token& token, const Context& context) {
  const int width = p.pages.width, halves = p.groups.overlap ? 2 : 1;
  Pool pool(width);
  for (int j = 0; j < p.members(); ++j) {
    const float* row = p.Member(token, p.members() - 1 - j, context);
    if (!row) continue;
    const float* values = row + j / p.groups.ratio * width;
    pool.Add(values, values + halves * width, p.ape + (p.groups.overlap ? p.ApeRow(j) : j) * width);
  }
  return pool;
}

// Pools the token's group up to the token: the saved start of it, then this step's members.
Pool PoolOnline(const Compress& p, const Token& token, const Context& context) {
  const int place = p.groups.PlaceInGroup(token);
  int fresh = 1;
  while (fresh <= place && p.groups.InStep(token, -fresh)) ++fresh;
  Pool pool(kKvWidth);
  if (const float* state = fresh <= place ? p.groups.Saved(token, fresh, context) : nullptr) {
    pool.Load(state);
  }
  for (int back = fresh - 1; back >= 0; --back) {
    const float* row = p.kv_score.At<float>(token.t - back);
    pool.Add(row, row + kKvWidth, p.ape + (place - back) * kKvWidth);
  }
  return pool;
}

void Emit(const Compress& p, const Token& token, Row row, const Context& context) {
  const RowAddress to = p.pages.ForWrite(p.groups.slots[token.t], context);
  const int64_t position = token.position - (p.groups.ratio - 1);
  if (!to.values) return;
  if (!p.rope.Covers(position)) return context.Count(Fault::kPosition);
  if (!row.RmsNorm(p.norm.eps, p.norm.weight)) context.Count(Fault::kNonFinite);
  row.Rotate(p.rope, position);
  if (p.pages.width == kIndexWidth) {
    row.StoreIndex(p.pages.encoding, to);
    return;
  }
  row.Round();
  if (p.pages.encoding.format == PageFormat::kFp8) row.Multiply(p.kv_gain);
  row.StoreKv(p.pages.encoding, to);
}

// Token t's normalized key, then its gate.
Row KeyAndGate(const PoolIndexKeys& p, int32_t t) {
  Row row = Row::Load(p.k.At(t), kIndexWidth);
  if (p.norm.weight.data) row.LayerNorm(p.norm);
  row.Round();
  row.Append(Row::Load(p.gate.At(t), kIndexWidth));
  return row;
}

}  // namespace

void Run(const Compress& p, const Context& context) {
  const Groups& groups = p.groups;
  for (int32_t t = 0; t < groups.tokens; ++t) {
    const Token token = groups.At(t);
    float* state = StateOf(groups, token, context);
    if (groups.online()) {
      if (!groups.Emits(token) && !groups.Saves(token)) continue;
      const Pool pool = PoolOnline(p, token, context);
      if (state) pool.Save(state);
      if (groups.Emits(token)) Emit(p, token, pool.Mean(), context);
    } else {
      if (groups.Emits(token)) Emit(p, token, PoolRows(p, token, context).Mean(), context);
      if (state) std::memcpy(state, p.kv_score.At(t), groups.state.row.values);
    }
  }
}

void Run(const PoolIndexKeys& p, const Context& context) {
  const Groups& groups = p.groups;
  for (int32_t t = 0; t < groups.tokens; ++t) {
    const Token token = groups.At(t);
    if (float* state = StateOf(groups, token, context)) {
      std::ranges::copy(KeyAndGate(p, t).values(), state);
    }
    if (!groups.Emits(token)) continue;
    Pool pool(kIndexWidth);
    for (int j = 0; j < groups.ratio; ++j) {
      const int back = groups.ratio - 1 - j;
      const bool fresh = groups.InStep(token, -back);
      const Row input = fresh ? KeyAndGate(p, t - back) : Row(0);
      const float* row = fresh ? input.values().data() : groups.Saved(token, back, context);
      if (row) pool.Add(row, row + kIndexWidth, p.ape + j * kIndexWidth);
    }
    const RowAddress to = p.pages.ForWrite(groups.slots[t], context);
    if (!to.values) continue;
    Row row = pool.Mean();
    row.StoreIndex(p.pages.encoding, to);
    if (!row.Finite()) context.Count(Fault::kNonFinite);
  }
}

}  // namespace attnprep::kernels::cpu
