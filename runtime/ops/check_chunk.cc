#include "runtime/ops/fields.h"
#include "runtime/ops/registry.h"

namespace attnprep::runtime {
namespace {

const bool kCheckChunk = RegisterCheck([](const v1::CheckChunk& op, Checker& c) {
  Size tokens = Size::Tokens(), batch = Size::Requests();
  kernels::CheckChunk p = {};
  p.positions = Int64sIn(c, "positions", op.positions(), tokens);
  p.requests = Int32sIn(c, "token_to_request", op.token_to_request(), tokens);
  p.live = ValidIn(c, op.valid(), tokens);
  p.seq_lens = Int32sIn(c, "seq_lens", op.seq_lens(), batch);
  p.query_starts = Int32sIn(c, "query_starts", op.query_starts(), *batch + 1);
  p.requests_out = Int32sOut(c, "requests_out", op.requests_out(), batch);
  p.places_out = Int32sOut(c, "places_out", op.places_out(), tokens);
  p.valid_out =
      c.Out("valid_out", op.valid_out(), {kInt64}, {tokens}, Checker::kElements).vector<int64_t>();
  if (p.items() > 0) c.Emit(p);
});

}  // namespace
}  // namespace attnprep::runtime
