#include "runtime/ops/fields.h"
#include "runtime/ops/registry.h"

namespace attnprep::runtime {
namespace {

const bool kClearIndices = RegisterCheck([](const v1::ClearIndices& op, Checker& c) {
  Size tokens = Size::Tokens(), columns("columns", kMaxColumns);
  c.Require(Given(op.indices_out()), "indices_out", "is missing");
  const Bound out =
      c.Out("indices_out", op.indices_out(), {kInt32}, {tokens, columns}, Checker::kElements);
  if (out.data) c.Emit(kernels::ClearIndices{*tokens, *columns, out.rows()});
});

}  // namespace
}  // namespace attnprep::runtime
