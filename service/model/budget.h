// What a model's limits take: pages of each pool, and workspace.
#ifndef ATTNPREP_SERVICE_MODEL_BUDGET_H_
#define ATTNPREP_SERVICE_MODEL_BUDGET_H_

#include <cstdint>

#include "absl/status/status.h"
#include "attnprep/v1/model.pb.h"

namespace attnprep::service {

// Sets the pages of each of the model's pools, and the spec's budget if it has none. `fixed_bytes`
// is what the slab holds besides pages.
//
// The window and state pools are sized for as many sequences of the expected context as the budget
// holds, up to max_sequences. The context pool takes the rest. The default budget also holds one
// sequence of max_context, and as many steps as may be uncommitted.
absl::Status SplitBudget(uint64_t fixed_bytes, v1::Model& model);

// The bytes that a shared pool's page takes from the others.
uint64_t PageExtent(const v1::Pool& pool);

// As SplitBudget, for pools that are shared. Each may take all that the budget leaves, and the
// default budget also has room for the gaps between pages of different sizes.
absl::Status ShareBudget(uint64_t fixed_bytes, v1::Model& model);

// Raises max_sequences to the short sequences that the spec's budget holds, as far as a hundredth
// of it pays for their block tables.
void FitMaxSequences(v1::Model& model);

// What the leased outputs of two layers take, in the longest step at the end of the longest
// context. An engine's loop often drops one layer's only once it has the next one's.
uint64_t WorkspaceBytes(const v1::Model& model);

}  // namespace attnprep::service

#endif  // ATTNPREP_SERVICE_MODEL_BUDGET_H_
