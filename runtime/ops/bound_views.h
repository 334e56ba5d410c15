// Finds a cache's views in a mapping of its slab.
#ifndef ATTNPREP_RUNTIME_OPS_BOUND_VIEWS_H_
#define ATTNPREP_RUNTIME_OPS_BOUND_VIEWS_H_

#include <string>
#include <string_view>

#include "absl/container/flat_hash_map.h"
#include "runtime/ops/compile.h"
#include "runtime/ops/view.h"

namespace attnprep::runtime {

// By name. It points into the views that it was made of.
using BoundViews = absl::flat_hash_map<std::string_view, Resolver::BoundView>;

// `views` are complete, and `tensors` maps names to the cache's tensors.
template <typename Tensors>
BoundViews BindViews(const google::protobuf::RepeatedPtrField<v1::View>& views,
                     const Tensors& tensors, std::span<std::byte> slab, bool managed) {
  const auto find = [&](const std::string& name, uint64_t bytes) -> std::byte* {
    const auto found = tensors.find(name);
    if (found == tensors.end() || bytes == 0 || bytes > slab.size()) return nullptr;
    const uint64_t offset = found->second.offset();
    return offset <= slab.size() - bytes ? slab.data() + offset : nullptr;
  };
  auto* record = reinterpret_cast<kernels::ViewRecord*>(
      find(std::string(kRecordsTensor), views.size() * sizeof(kernels::ViewRecord)));
  BoundViews bound;
  for (const v1::View& view : views) {
    bound[view.name()] = {&view,
                          slab.data(),
                          record,
                          reinterpret_cast<uint64_t*>(find(StampsTensor(view), StampBytes(view))),
                          managed && record != nullptr,
                          !managed && &view == &views[0]};
    if (record != nullptr) ++record;
  }
  return bound;
}

}  // namespace attnprep::runtime

#endif  // ATTNPREP_RUNTIME_OPS_BOUND_VIEWS_H_
