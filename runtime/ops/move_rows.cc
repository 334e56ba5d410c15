#include <vector>

#include "runtime/ops/fields.h"
#include "runtime/ops/registry.h"

namespace attnprep::runtime {
namespace {

constexpr int kMaxMovedViews = 1024;

const bool kMoveRows = RegisterCheck([](const v1::MoveRows& op, Checker& c) {
  Size pairs("slots", kMaxTokens);
  const kernels::Int64s sources = Int64sIn(c, "sources", op.sources(), pairs);
  const kernels::Int64s destinations = Int64sIn(c, "destinations", op.destinations(), pairs);
  if (!c.Require(op.views_size() <= kMaxMovedViews, "views", "has %d entries, but the limit is %d",
                 op.views_size(), kMaxMovedViews)) {
    return;
  }
  const auto scratch_bytes = [&](const kernels::Pages& pages) {
    return int64_t{*pairs} * kernels::MoveRows::ScratchBytes(pages.row);
  };
  std::vector<kernels::Pages> views;
  int64_t bytes = 0;
  for (const v1::ViewRef& ref : op.views()) {
    bytes += scratch_bytes(views.emplace_back(c.View("views", ref, Checker::kMove)));
  }
  std::byte* scratch = c.Scratch("scratch", op.scratch(), bytes);
  if (!scratch) return;

  std::vector<kernels::MoveRows> parts;
  for (const kernels::Pages& pages : views) {
    if (parts.empty() || parts.back().views == kernels::MoveRows::kMaxViews) {
      parts.push_back({.sources = sources, .destinations = destinations});
    }
    kernels::MoveRows& part = parts.back();
    part.pages[part.views] = pages;
    part.scratch[part.views++] = scratch;
    scratch += scratch_bytes(pages);
  }
  using enum kernels::MoveRows::Leg;
  const bool whole = *pairs <= kernels::MoveRows::kMaxWholePairs && !c.ViewsShareBytes();
  for (const auto leg : whole ? std::vector{kWhole} : std::vector{kToScratch, kFromScratch}) {
    for (kernels::MoveRows& part : parts) {
      part.leg = leg;
      c.Emit(part);
    }
  }
});

}  // namespace
}  // namespace attnprep::runtime
