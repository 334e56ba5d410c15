#ifndef ATTNPREP_SERVICE_MODEL_SPEC_H_
#define ATTNPREP_SERVICE_MODEL_SPEC_H_

#include <cstdint>

#include "absl/status/statusor.h"
#include "attnprep/v1/model.pb.h"

namespace attnprep::service {

inline constexpr uint32_t kMaxDraftTokens = 16;
inline constexpr uint32_t kMaxSequences = 1 << 16;

// A model with only its config, its heads, and the spec with every default filled in. Errors start
// with the spec's field.
absl::StatusOr<v1::Model> CompleteSpec(const v1::ModelSpec& given);

}  // namespace attnprep::service

#endif  // ATTNPREP_SERVICE_MODEL_SPEC_H_
