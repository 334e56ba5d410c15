#include "service/model/family.h"

#include <algorithm>
#include <utility>

#include "absl/log/check.h"

namespace attnprep::service {
namespace {

std::vector<Family>& Registry() {
  static std::vector<Family> families;
  return families;
}

}  // namespace

bool RegisterFamily(Family family) {
  Registry().push_back(std::move(family));
  return true;
}

const std::vector<Family>& Families() { return Registry(); }

const Family& FamilyOf(const v1::ModelConfig& config) {
  const auto found = std::ranges::find_if(Families(), [&](const Family& family) {
    return std::ranges::count(family.model_types, config.model_type()) > 0;
  });
  CHECK(found != Families().end()) << config.model_type();
  return *found;
}

}  // namespace attnprep::service
