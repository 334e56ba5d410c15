#include "runtime/ops/view.h"

#include <algorithm>

#include "absl/status/status_macros.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_join.h"

namespace attnprep::runtime {
namespace {

using kernels::PageFormat;

constexpr uint64_t kMaxBytes = uint64_t{1} << 47;
constexpr uint64_t kMaxPageBytes = uint64_t{1} << 30;
constexpr uint64_t kAlignment = 16;

// The kernels' enum is the message's, without UNSPECIFIED.
static_assert(v1::SCALE_RULE_LINEAR_MIN - 1 == static_cast<int>(kernels::ScaleRule::kLinearMin));

PageFormat FormatOf(const v1::View& view) { return static_cast<PageFormat>(view.format()); }
kernels::RowSize RowOf(const v1::View& view) {
  return TraitsOf(FormatOf(view)).size_of_row(view.width());
}

template <typename... Args>
absl::Status Invalid(const absl::FormatSpec<Args...>& format, const Args&... args) {
  return absl::InvalidArgumentError(absl::StrFormat(format, args...));
}

absl::Status CompleteEncoding(v1::View& view) {
  const FormatTraits format = TraitsOf(FormatOf(view));
  const std::string& name = v1::PageFormat_Name(view.format());
  if (view.width() == 0 && format.default_width) view.set_width(format.widths[0]);
  if (format.most_multiple > 1) {
    const int64_t unit = format.widths[0], most = unit * format.most_multiple;
    if (view.width() == 0 || view.width() % unit != 0 || view.width() > most) {
      return Invalid("width is %d, but %s takes a multiple of %d up to %d", view.width(), name,
                     unit, most);
    }
  } else if (std::ranges::count(format.widths, int64_t{view.width()}) == 0) {
    return Invalid("width is %d, but %s takes %s", view.width(), name,
                   absl::StrJoin(format.widths, " or "));
  }
  if (view.hadamard() && !format.takes_hadamard) {
    return Invalid("hadamard is set, but %s is not an index format", name);
  }
  if (view.round_once() && (!format.takes_round_once || view.hadamard())) {
    return Invalid("round_once is set, but %s%s has no such rounding", name,
                   view.hadamard() ? " with hadamard" : "");
  }
  if (!v1::ScaleRule_IsValid(view.scale_rule())) {
    return Invalid("scale_rule is %d, which is not a ScaleRule", view.scale_rule());
  }
  if (view.scale_rule() == v1::SCALE_RULE_UNSPECIFIED) {
    if (!format.takes_rule) return absl::OkStatus();
    view.set_scale_rule(static_cast<v1::ScaleRule>(static_cast<int>(format.default_rule) + 1));
  }
  if (!format.takes_rule ||
      (format.only_powers_of_two && view.scale_rule() >= v1::SCALE_RULE_LINEAR)) {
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
    const uint64_t unit = TraitsOf(FormatOf(view)).pages_in_rows ? dense : kAlignment;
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

FormatTraits TraitsOf(PageFormat format) {
  FormatTraits traits = {};
  kernels::AllFormats::Visit(format, [&]<typename F>(F) {
    traits = {.widths = F::kWidths,
              .most_multiple = F::kMostMultiple,
              .default_width = F::kDefaultWidth,
              .size_of_row = F::SizeOfRow,
              .e4m3 = F::IsE4m3(),
              .scales = F::kScales,
              .takes_rule = F::HasGroups() && F::IsE4m3(),
              .only_powers_of_two = F::ScaleType::kOnlyPowersOfTwo,
              .default_rule = F::kDefaultRule,
              .view_scale = F::kViewScale,
              .pages_in_rows = F::kPagesInRows,
              .takes_hadamard = F::kTakesHadamard,
              .takes_round_once = F::kTakesRoundOnce};
  });
  return traits;
}

uint64_t StampBytes(const v1::View& view) {
  const bool state = std::ranges::count(kernels::StateFormats::kIds, FormatOf(view)) > 0;
  return state ? view.pages() * view.page_rows() * sizeof(uint64_t) : 0;
}

absl::StatusOr<v1::View> CompleteView(v1::View view) {
  if (!v1::PageFormat_IsValid(view.format()) || TraitsOf(FormatOf(view)).widths.empty()) {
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
