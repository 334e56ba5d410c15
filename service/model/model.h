// Turns a model's spec into the layout of its cache.
#ifndef ATTNPREP_SERVICE_MODEL_MODEL_H_
#define ATTNPREP_SERVICE_MODEL_MODEL_H_

#include "absl/status/statusor.h"
#include "attnprep/v1/cache.pb.h"
#include "attnprep/v1/model.pb.h"

namespace attnprep::service {

struct ModelLayout {
  v1::Model model;
  // Each view is one run of pages, so that any reader takes it, and views follow in layer order.
  v1::CacheLayout cache;
};

// Errors start with the spec's field.
absl::StatusOr<ModelLayout> LayOutModel(const v1::ModelSpec& spec);

}  // namespace attnprep::service

#endif  // ATTNPREP_SERVICE_MODEL_MODEL_H_
