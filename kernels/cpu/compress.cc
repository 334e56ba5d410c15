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

  // Whether all the state that it took was there.
  bool whole() const { return whole_; }

  // Checks the slot that Groups::Saved gave for the token `back` positions before `token`.
  void Check(const Groups& groups, int32_t slot, const Token& token, int32_t back,
             const Context& context) {
    whole_ &= !groups.Lacks(slot, groups.Inspect(slot), token.position - back, context);
  }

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
  bool whole_ = true;
};

// Where the token's state goes, or null if it is not saved.
float* StateOf(const Groups& groups, const Token& token, const Context& context) {
  if (groups.HasBadPosition(token)) context.Count(Fault::kPosition);
  groups.StampIfSkipped(token.t, context);
  if (!groups.Saves(token)) return nullptr;
  return reinterpret_cast<float*>(
      groups.state.ForWrite(groups.state_slots[token.t], context).values);
}

void Stamp(const Groups& groups, const Token& token, const float* state, bool good = true) {
  groups.Stamp(groups.state_slots[token.t], token.position, Stamped::Head(state), good);
}

// Pools the group that `token` ends, and with overlap the one before.
Pool PoolRows(const Compress& p, const Token& token, const Context& context) {
  const int width = p.pages.width, halves = p.groups.overlap ? 2 : 1;
  Pool pool(width);
  for (int j = 0; j < p.members(); ++j) {
    const int back = p.members() - 1 - j;
    const auto [row, slot] = p.MemberOf(token, back, context);
    pool.Check(p.groups, slot, token, back, context);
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
  const int32_t slot = p.groups.Saved(token, fresh, context, /*reporter=*/true, fresh <= place);
  pool.Check(p.groups, slot, token, fresh, context);
  if (const float* state = p.groups.StateAt(slot)) pool.Load(state);
  for (int back = fresh - 1; back >= 0; --back) {
    const float* row = p.kv_score.At<float>(token.t - back);
    pool.Add(row, row + kKvWidth, p.ape + (place - back) * kKvWidth);
  }
  return pool;
}

void Emit(const Compress& p, const Token& token, const Pool& pool, const Context& context) {
  const RowAddress to = p.pages.ForWrite(p.groups.slots[token.t], context);
  const int64_t position = token.position - (p.groups.ratio - 1);
  if (!to.values) return;
  if (!p.rope.Covers(position)) return context.Count(Fault::kPosition);
  if (!pool.whole()) return;
  Row row = pool.Mean();
  if (!row.RmsNorm(p.norm.eps, p.norm.weight) || !row.Finite()) context.Count(Fault::kNonFinite);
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
      if (groups.Emits(token)) Emit(p, token, pool, context);
      if (!state) continue;
      pool.Save(state);
      Stamp(groups, token, state, pool.whole());
    } else {
      if (groups.Emits(token)) Emit(p, token, PoolRows(p, token, context), context);
      if (!state) continue;
      std::memcpy(state, p.kv_score.At(t), groups.state.row.values);
      Stamp(groups, token, state);
    }
  }
}

void Run(const PoolIndexKeys& p, const Context& context) {
  const Groups& groups = p.groups;
  for (int32_t t = 0; t < groups.tokens; ++t) {
    const Token token = groups.At(t);
    if (float* state = StateOf(groups, token, context)) {
      std::ranges::copy(KeyAndGate(p, t).values(), state);
      Stamp(groups, token, state);
    }
    if (!groups.Emits(token)) continue;
    Pool pool(kIndexWidth);
    for (int j = 0; j < groups.ratio; ++j) {
      const int back = groups.ratio - 1 - j;
      const bool fresh = groups.InStep(token, -back);
      const Row input = fresh ? KeyAndGate(p, t - back) : Row(0);
      const int32_t slot = groups.Saved(token, back, context, /*reporter=*/true, !fresh);
      pool.Check(groups, slot, token, back, context);
      const float* row = fresh ? input.values().data() : groups.StateAt(slot);
      if (row) pool.Add(row, row + kIndexWidth, p.ape + j * kIndexWidth);
    }
    const RowAddress to = p.pages.ForWrite(groups.slots[t], context);
    if (!to.values || !pool.whole()) continue;
    Row row = pool.Mean();
    row.StoreIndex(p.pages.encoding, to);
    if (!row.Finite()) context.Count(Fault::kNonFinite);
  }
}

}  // namespace attnprep::kernels::cpu
