// The decisions that all compressors share, on both devices: which tokens emit a row, which are
// saved, and where a group's earlier members are.
#ifndef ATTNPREP_KERNELS_OPS_COMPRESS_GROUPS_H_
#define ATTNPREP_KERNELS_OPS_COMPRESS_GROUPS_H_

#include "kernels/formats/pages.h"
#include "kernels/ops/compress/stamp.h"

namespace attnprep::kernels {

inline constexpr int kMaxRollbackTokens = 16;

// A step's tokens, as one compressor groups them.
struct Groups {
  int32_t tokens;
  int32_t ratio;  // 1, 2, 4 or 128.
  bool overlap;   // A row also pools the group before its own.
  int32_t rollback_tokens;
  Divisor prefix_block;  // 1 for none.
  Int64s positions;
  Int32s requests;
  Int64s slots;
  Int64s state_slots;
  Pages state;
  BlockTable state_table;
  uint64_t* stamps;  // One for each slot of `state`. Null where the service sees to the state.

  struct Token {
    int32_t t;
    int32_t request;
    int64_t position;
  };

  ATTNPREP_HD bool online() const { return state.encoding.format == OnlineState::kId; }
  ATTNPREP_HD Token At(int32_t t) const { return {t, requests[t], positions[t]}; }
  ATTNPREP_HD int32_t PlaceInGroup(const Token& token) const {
    return token.position & (ratio - 1);
  }

  // Whether this step's input holds the token of the same request `distance` positions away.
  ATTNPREP_HD bool InStep(const Token& token, int32_t distance) const {
    return Apart(token, Near(token.t, distance), distance);
  }
  // Its two halves. Outside the step this is token `t`, so that it takes no branch to load.
  ATTNPREP_HD Token Near(int32_t t, int32_t distance) const {
    return At(static_cast<uint32_t>(t + distance) < static_cast<uint32_t>(tokens) ? t + distance
                                                                                  : t);
  }
  ATTNPREP_HD static bool Apart(const Token& token, const Token& other, int32_t distance) {
    return (other.t == token.t + distance) & (other.request == token.request) &
           (other.position == token.position + distance);
  }

  ATTNPREP_HD bool Emits(const Token& token, int64_t slot) const {
    return (slot >= 0) & IsPosition(token.position) & (PlaceInGroup(token) == ratio - 1);
  }
  ATTNPREP_HD bool Emits(const Token& token) const {
    return Emits(token, slots.Or(token.t, kNone));
  }

  ATTNPREP_HD bool HasState(const Token& token, int64_t state_slot) const {
    return (state_slot >= 0) & IsPosition(token.position) &
           !(online() & (PlaceInGroup(token) == ratio - 1));
  }

  // Whether a later step, a rollback or a prefix hit can need the token's state.
  ATTNPREP_HD bool Saves(const Token& token) const {
    return Saves(token, state_slots.Or(token.t, kNone));
  }
  ATTNPREP_HD bool Saves(const Token& token, int64_t state_slot) const {
    const int32_t to_group_end = ratio - 1 - PlaceInGroup(token);
    const bool has_state = HasState(token, state_slot);
    const bool ends_block = overlap & (prefix_block.value() > 1) &
                            (prefix_block.Remainder(token.position + to_group_end + 1) == 0);
    // It is not needed once the last token that reads it is certain to be accepted. Padding may
    // hold stale positions, so only a token with a state slot proves that.
    const int32_t to_last_reader = online() ? 1 : to_group_end + (overlap ? ratio : 0);
    const int32_t distance = to_last_reader + rollback_tokens;
    const bool live = state_slots.Or(token.t + distance, kNone) >= 0;
    return has_state & (ends_block | !(live & InStep(token, distance)));
  }

  ATTNPREP_HD bool HasBadPosition(const Token& token) const {
    return !IsPosition(token.position) &&
           (slots.Or(token.t, kNone) & state_slots.Or(token.t, kNone)) >= 0;
  }

  // The slot of the state saved for the token `back` positions earlier, or a fault, which Lacks
  // counts. It is kNone before position 0, and unless it is `wanted`.
  ATTNPREP_HD int32_t Saved(const Token& token, int32_t back, bool wanted) const {
    return state_table.SlotOf(LookUpSaved(token, back, wanted));
  }
  ATTNPREP_HD BlockTable::Lookup LookUpSaved(const Token& token, int32_t back, bool wanted) const {
    const int64_t position = token.position - back;
    return state_table.LookUp(token.request, position, wanted & IsPosition(position));
  }
  // Null for a negative slot.
  ATTNPREP_HD const float* StateAt(int32_t slot) const {
    const std::byte* row = state.At(slot < 0 ? 0 : slot).values;
    return slot < 0 ? nullptr : reinterpret_cast<const float*>(row);
  }

  // Apart from Lacks, so that the GPU can load this beside the rows.
  ATTNPREP_HD Stamped Inspect(int32_t slot) const {
    if (!stamps || slot < 0) return {};
    return {stamps[slot], Stamped::Head(state.At(slot).values)};
  }
  // Whether the state of `position` was wanted from `slot`, and is not there. Nothing that is
  // pooled from it may then be written.
  ATTNPREP_HD bool Lacks(int32_t slot, const Stamped& found, uint32_t position,
                         const Context& context, bool is_leader = true) const {
    const bool stale = stamps && slot >= 0 && !found.Holds(position);
    CountIfFailed(stale ? Failed(Fault::kState) : slot, context, is_leader);
    return stale | (slot < kNone);
  }

  // One thread calls this for each row that is saved, which is `good` unless it lacks something.
  ATTNPREP_HD void Stamp(int32_t slot, uint32_t position, uint64_t head, bool good = true) const {
    if (!stamps) return;
    stamps[slot] = Stamped::Stamp(head, good ? Stamped::kSaved : Stamped::kVoid, position);
  }
  // And this for each token that may not be. Its slot can still hold the row of a rejected draft.
  ATTNPREP_HD void StampIfSkipped(int32_t t, const Context& context) const {
    if (!stamps) return;
    const Token token = At(t);
    const int64_t slot = state_slots.Or(t, kNone);
    if (Saves(token) || !HasState(token, slot) || !state.Has(slot) || context.Aborted()) return;
    Stamped found = Inspect(slot);
    const uint64_t skipped = found.Skipping(token.position);
    // A token that saves to the same slot wins.
    AtomicRef<uint64_t>(stamps[slot]).compare_exchange_strong(found.stamp, skipped, kRelaxed);
  }
};

}  // namespace attnprep::kernels

#endif  // ATTNPREP_KERNELS_OPS_COMPRESS_GROUPS_H_
