// Turns a model's spec into the layout of its cache.
#ifndef ATTNPREP_SERVICE_MODEL_MODEL_H_
#define ATTNPREP_SERVICE_MODEL_MODEL_H_

#include <string>
#include <string_view>

#include "absl/status/statusor.h"
#include "absl/strings/str_cat.h"
#include "attnprep/v1/cache.pb.h"
#include "attnprep/v1/model.pb.h"

namespace attnprep::service {

// The first pool of every model. A sequence keeps all of its pages there.
inline constexpr std::string_view kContextPoolName = "context";
// The cache's tensor that holds a managed cache's step buffers.
inline constexpr std::string_view kStepsTensor = "steps";
// And with shared pools, the one that holds a page whose new place overlaps its old one.
inline constexpr std::string_view kSpareTensor = "spare_page";

// The cache's name for a view or a weight of a layer.
inline std::string LayerName(const v1::Layer& layer, std::string_view part) {
  return absl::StrCat("layers.", layer.index(), ".", part);
}

struct ModelLayout {
  v1::Model model;
  // Its views are in layer order.
  v1::CacheLayout cache;
};

// Errors start with the spec's field.
absl::StatusOr<ModelLayout> LayOutModel(const v1::ModelSpec& spec);

}  // namespace attnprep::service

#endif  // ATTNPREP_SERVICE_MODEL_MODEL_H_
