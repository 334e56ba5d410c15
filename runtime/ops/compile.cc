#include "runtime/ops/compile.h"

#include "attnprep/v1/operations.pb.h"
#include "runtime/ops/registry.h"

namespace attnprep::runtime {
namespace {

void CheckOperation(const v1::Operation& op, Checker& c) {
  const auto* kind = v1::Operation::descriptor()->FindFieldByNumber(op.kind_case());
  if (!c.Require(kind, "kind", "is not set, or is newer than this service")) return;
  const google::protobuf::Message& message = v1::Operation::GetReflection()->GetMessage(op, kind);
  const auto check = Checks().find(typeid(message));
  if (c.Require(check != Checks().end(), "kind", "has no check")) check->second(message, c);
}

}  // namespace

absl::StatusOr<Compiled> Compile(const google::protobuf::RepeatedPtrField<v1::Operation>& ops,
                                 Resolver& resolver) {
  Checker checker(resolver);
  for (const v1::Operation& op : ops) {
    CheckOperation(op, checker);
    if (!checker.ok()) break;
    checker.EndOperation();
  }
  return std::move(checker).Finish();
}

}  // namespace attnprep::runtime
