#include <algorithm>

#include "kernels/ops/index_map/op.h"

namespace attnprep::kernels::cpu {
namespace {

int32_t Entry(const IndexMap::Entries& entries, int32_t j) {
  if (j >= entries.listed) return IndexMap::RunEntry(entries, j);
  return IndexMap::ListedEntry(entries, j, entries.list ? entries.list[j >> entries.shift] : j);
}

int32_t Translate(const IndexMap& p, int32_t t, const IndexMap::Target& target, int32_t entry) {
  switch (target.mode) {
    case IndexMap::Target::Mode::kEmpty:
      return kNone;
    case IndexMap::Target::Mode::kAsIs:
      return entry;
    case IndexMap::Target::Mode::kGathered:
      return entry < 0 ? entry : p.GatheredRow(target, entry);
    case IndexMap::Target::Mode::kSlots:
      const int32_t row = entry < 0 ? entry : p.OwnRow(entry);
      return row < 0 ? row : p.table.Find(p.requests[t], row);
  }
  return kNone;
}

}  // namespace

void Run(const IndexMap& p, const Context& context) {
  for (int32_t t = 0; t < p.tokens; ++t) {
    const IndexMap::Entries entries = p.EntriesOf(p.kind, t);
    const IndexMap::Target target = p.TargetOf(p.kind, p.TokenAt(t, context), entries);
    CountIfFailed(target.status, context);
    int32_t* out = p.out.At<int32_t>(t);
    int32_t valid = 0, written = 0;
    for (int32_t j = 0; j < entries.size(); ++j) {
      const int32_t result = Translate(p, t, target, Entry(entries, j));
      CountIfFailed(result, context);
      valid += result >= 0;
      if (result >= 0 || !p.compact) out[written++] = std::max(result, kNone);
    }
    std::fill(out + written, out + p.columns, kNone);
    p.Finish(t, entries, target, valid);
  }
}

}  // namespace attnprep::kernels::cpu
