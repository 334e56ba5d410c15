#include "runtime/ops/view.h"

#include <algorithm>
#include <vector>

#include "absl/status/status_macros.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_join.h"

namespace attnprep::runtime {
namespace {

using kernels::PageFormat;

constexpr uint64_t kMaxBytes = uint64_t{1} << 47;
constexpr uint64_t kMaxPageBytes = uint64_t{1} << 30;
constexpr uint64_t kAlignment = 16;

// The kernels' enums are the messages', without UNSPECIFIED.
static_assert(v1::PAGE_FORMAT_ONLINE_STATE - 1 == static_cast<int>(PageFormat::kOnlineState));
static_assert(v1::SCALE_RULE_LINEAR_MIN - 1 == static_cast<int>(kernels::ScaleRule::kLinearMin));

PageFormat FormatOf(const v1::View& view) { return static_cast<PageFormat>(view.format() - 1); }
kernels::RowSize RowOf(const v1::View& view) { return SizeOfRow(FormatOf(view), view.width()); }

template <typename... Args>
absl::Status Invalid(const absl::FormatSpec<Args...>& format, const Args&... args) {
  return absl::InvalidArgumentError(absl::StrFormat(format, args...));
}

// The first is the default, except for state, which has none.
std::vector<uint32_t> Widths(PageFormat format) {
  using kernels::kIndexWidth, kernels::kKvWidth, kernels::kRopeWidth;
  switch (format) {
    case PageFormat::kKv584:
    case PageFormat::kOnlineState:
      return {kKvWidth};
    case PageFormat::kKv656:
      return {kKvWidth + kRopeWidth};
    case PageFormat::kBf16:
    case PageFormat::kFp8:
      return {kKvWidth, kKvWidth + kRopeWidth};
    case PageFormat::kIndexFp8:
    case PageFormat::kIndexMxfp4:
      return {kIndexWidth};
    case PageFormat::kState:
      return {4 * kKvWidth, 2 * kKvWidth, 4 * kIndexWidth, 2 * kIndexWidth};
  }
  return {};
}

absl::Status CompleteEncoding(v1::View& view) {
  const PageFormat format = FormatOf(view);
  const std::string& name = v1::PageFormat_Name(view.format());
  const std::vector<uint32_t> widths = Widths(format);
  if (view.width() == 0 && format != PageFormat::kState) view.set_width(widths[0]);
  if (std::ranges::count(widths, view.width()) == 0) {
    return Invalid("width is %d, but %s takes %s", view.width(), name,
                   absl::StrJoin(widths, " or "));
  }
  if (view.hadamard() && format != PageFormat::kIndexFp8 && format != PageFormat::kIndexMxfp4) {
    return Invalid("hadamard is set, but %s is not an index format", name);
  }
  const bool latent =
      format == PageFormat::kKv656 || format == PageFormat::kBf16 || format == PageFormat::kFp8;
  if (view.round_once() && !latent && (format != PageFormat::kIndexFp8 || view.hadamard())) {
    return Invalid("round_once is set, but %s%s has no such rounding", name,
                   view.hadamard() ? " with hadamard" : "");
  }
  if (!v1::ScaleRule_IsValid(view.scale_rule())) {
    return Invalid("scale_rule is %d, which is not a ScaleRule", view.scale_rule());
  }
  const bool scaled = format == PageFormat::kKv584 || format == PageFormat::kKv656 ||
                      format == PageFormat::kIndexFp8;
  if (view.scale_rule() == v1::SCALE_RULE_UNSPECIFIED) {
    if (!scaled) return absl::OkStatus();
    view.set_scale_rule(format == PageFormat::kKv656 ? v1::SCALE_RULE_POW2_SCALE
                                                     : v1::SCALE_RULE_POW2_AMAX);
  }
  if (!scaled || (format == PageFormat::kKv584 && view.scale_rule() >= v1::SCALE_RULE_LINEAR)) {
    return Invalid("scale_rule is %s, whose scales %s cannot hold",
                   v1::ScaleRule_Name(view.scale_rule()), name);
  }
  return absl::OkStatus();
}

absl::Status CompleteStrides(v1::View& view) {
  const kernels::RowSize row = RowOf(view);
  const uint64_t dense = row.values;
  if (view.row_stride() == 0) view.set_row_stride(dense);
  if (row.scales > 0 && view.row_stride() != dense) {
    return Invalid("row_stride is %d, but in %s it is always %d", view.row_stride(),
                   v1::PageFormat_Name(view.format()), dense);
  }
  if (view.row_stride() < dense || view.row_stride() % kAlignment != 0) {
    return Invalid("row_stride is %d, but must be a multiple of 16 and at least a row's %d bytes",
                   view.row_stride(), dense);
  }
  if (view.row_stride() > kMaxPageBytes / view.page_rows()) {
    return Invalid("page_rows is %d, which with rows %d bytes apart makes a page of over 1 GiB",
                   view.page_rows(), view.row_stride());
  }
  if (view.page_stride() == 0) {
    // FlashMLA addresses KV584 pages in units of a row.
    const uint64_t unit = view.format() == v1::PAGE_FORMAT_KV584 ? dense : kAlignment;
    view.set_page_stride(
        kernels::RoundUp(view.page_rows() * (view.row_stride() + row.scales), unit));
  }
  if (view.page_stride() < PagePayload(view) || view.page_stride() % kAlignment != 0) {
    return Invalid("page_stride is %d, but must be a multiple of 16 and at least a page's %d bytes",
                   view.page_stride(), PagePayload(view));
  }
  return absl::OkStatus();
}

}  // namespace

absl::StatusOr<v1::View> CompleteView(v1::View view) {
  if (view.format() == v1::PAGE_FORMAT_UNSPECIFIED || !v1::PageFormat_IsValid(view.format())) {
    return Invalid("format is %d, which is not a page format", view.format());
  }
  if (view.page_rows() == 0) return Invalid("page_rows is 0");
  if (view.pages() == 0 || view.pages() > INT32_MAX / view.page_rows()) {
    return Invalid("pages is %d, but with %d rows each it must be from 1 to %d, as slots are int32",
                   view.pages(), view.page_rows(), INT32_MAX / view.page_rows());
  }
  ABSL_RETURN_IF_ERROR(CompleteEncoding(view));
  ABSL_RETURN_IF_ERROR(CompleteStrides(view));
  if (view.offset() % kAlignment != 0 || view.offset() >= kMaxBytes) {
    return Invalid("offset is %d, but must be a multiple of 16 below 2^47", view.offset());
  }
  if (view.page_stride() > std::min<uint64_t>(kernels::kMaxStride, kMaxBytes / view.pages())) {
    return Invalid("page_stride is %d, but must be under 4 GiB, and all %d pages under 2^47 bytes",
                   view.page_stride(), view.pages());
  }
  return view;
}

uint64_t PagePayload(const v1::View& view) {
  const kernels::RowSize row = RowOf(view);
  return (view.page_rows() - 1) * view.row_stride() + row.values +
         uint64_t{view.page_rows()} * row.scales;
}

uint64_t ViewEnd(const v1::View& view) {
  return view.offset() + (view.pages() - 1) * view.page_stride() + PagePayload(view);
}

kernels::Pages ToPages(const v1::View& view, std::byte* slab) {
  kernels::Pages pages;
  pages.base = slab + view.offset();
  pages.page_stride = view.page_stride();
  pages.page_rows = kernels::Divisor(view.page_rows());
  pages.slots = view.pages() * view.page_rows();
  pages.row_stride = view.row_stride();
  pages.width = view.width();
  pages.row = RowOf(view);
  pages.encoding = {
      .format = FormatOf(view), .hadamard = view.hadamard(), .round_once = view.round_once()};
  if (view.scale_rule() != v1::SCALE_RULE_UNSPECIFIED) {
    pages.encoding.rule = ToScaleRule(view.scale_rule());
  }
  return pages;
}

kernels::ScaleRule ToScaleRule(v1::ScaleRule rule) {
  return static_cast<kernels::ScaleRule>(rule - 1);
}

}  // namespace attnprep::runtime
