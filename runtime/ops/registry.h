// Finds the check of an operation's message.
#ifndef ATTNPREP_RUNTIME_OPS_REGISTRY_H_
#define ATTNPREP_RUNTIME_OPS_REGISTRY_H_

#include <typeindex>

#include "absl/container/flat_hash_map.h"
#include "google/protobuf/message.h"
#include "runtime/ops/checker.h"

namespace attnprep::runtime {

using AnyCheck = void (*)(const google::protobuf::Message& op, Checker& c);

// By the type of message. It changes only before main.
inline absl::flat_hash_map<std::type_index, AnyCheck>& Checks() {
  static auto* checks = new absl::flat_hash_map<std::type_index, AnyCheck>;
  return *checks;
}

// `Check` is a lambda (const v1::Message& op, Checker& c) that checks the fields of a message, and
// emits its kernels.
template <typename Check, typename Op>
bool RegisterCheck(void (Check::*)(const Op&, Checker&) const) {
  const AnyCheck check = [](const google::protobuf::Message& op, Checker& c) {
    Check()(static_cast<const Op&>(op), c);
  };
  return Checks().emplace(typeid(Op), check).second;
}
template <typename Check>
bool RegisterCheck(Check) {
  return RegisterCheck(&Check::operator());
}

}  // namespace attnprep::runtime

#endif  // ATTNPREP_RUNTIME_OPS_REGISTRY_H_
