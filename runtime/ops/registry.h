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

// `kCheck` checks the fields of a message, and emits its kernels.
template <typename Op, void (*kCheck)(const Op&, Checker&)>
bool RegisterCheck() {
  const AnyCheck check = [](const google::protobuf::Message& op, Checker& c) {
    kCheck(static_cast<const Op&>(op), c);
  };
  return Checks().emplace(typeid(Op), check).second;
}

}  // namespace attnprep::runtime

#endif  // ATTNPREP_RUNTIME_OPS_REGISTRY_H_
