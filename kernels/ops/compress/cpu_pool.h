// What the compressors' plain versions share.
#ifndef ATTNPREP_KERNELS_OPS_COMPRESS_CPU_POOL_H_
#define ATTNPREP_KERNELS_OPS_COMPRESS_CPU_POOL_H_

#include <algorithm>
#include <vector>

#include "kernels/cpu/row.h"
#include "kernels/ops/compress/groups.h"
#include "kernels/ops/compress/softmax.h"

namespace attnprep::kernels::cpu {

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
inline float* StateOf(const Groups& groups, const Token& token, const Context& context) {
  if (groups.HasBadPosition(token)) context.Count(Fault::kPosition);
  groups.StampIfSkipped(token.t, context);
  if (!groups.Saves(token)) return nullptr;
  return reinterpret_cast<float*>(
      groups.state.ForWrite(groups.state_slots[token.t], context).values);
}

inline void Stamp(const Groups& groups, const Token& token, const float* state, bool good = true) {
  groups.Stamp(groups.state_slots[token.t], token.position, Stamped::Head(state), good);
}

}  // namespace attnprep::kernels::cpu

#endif  // ATTNPREP_KERNELS_OPS_COMPRESS_CPU_POOL_H_
