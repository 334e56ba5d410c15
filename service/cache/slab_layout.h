#ifndef ATTNPREP_SERVICE_CACHE_SLAB_LAYOUT_H_
#define ATTNPREP_SERVICE_CACHE_SLAB_LAYOUT_H_

#include <map>
#include <string>
#include <string_view>

#include "absl/status/statusor.h"
#include "attnprep/v1/cache.pb.h"

namespace attnprep::service {

// Where everything goes in a cache's slab.
struct SlabLayout {
  v1::CacheInfo info;                         // Without a name.
  std::map<std::string, v1::Tensor> tensors;  // Without a region.
  v1::ModelSpec source;                       // As it was given, if the layout came from a model.
};

// Checks `layout` and fills in its defaults. Errors start with the field's name. The state of a
// `managed` cache needs no stamps.
absl::StatusOr<SlabLayout> LayOutSlab(const v1::CacheLayout& layout, bool managed = false);

// A complete view as Cache.pages has it, without a region.
v1::Tensor PagesTensor(const v1::View& view);

// Checks the name of a cache or of one of its parts. The error starts with "name".
absl::Status CheckName(std::string_view name);

}  // namespace attnprep::service

#endif  // ATTNPREP_SERVICE_CACHE_SLAB_LAYOUT_H_
