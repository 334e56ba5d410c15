// The operations at the ends of a step, which are the same in every family.
#ifndef ATTNPREP_SERVICE_MODEL_STEP_TEMPLATES_H_
#define ATTNPREP_SERVICE_MODEL_STEP_TEMPLATES_H_

#include <cstdint>

#include "attnprep/v1/model.pb.h"

namespace attnprep::service {

// For a cache that is not managed, once it has its layers.
void AddPaddingTemplate(v1::Model& model);

// For a managed cache whose views end at `pages_bytes`.
void AddStepTemplates(const v1::StepShape& shape, uint64_t pages_bytes, v1::Model& model);

}  // namespace attnprep::service

#endif  // ATTNPREP_SERVICE_MODEL_STEP_TEMPLATES_H_
