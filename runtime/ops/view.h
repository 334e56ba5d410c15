// The geometry of a view.
#ifndef ATTNPREP_RUNTIME_OPS_VIEW_H_
#define ATTNPREP_RUNTIME_OPS_VIEW_H_

#include <cstddef>
#include <cstdint>
#include <span>
#include <string>
#include <string_view>

#include "absl/status/statusor.h"
#include "attnprep/v1/view.pb.h"
#include "kernels/formats/pages.h"

namespace attnprep::runtime {

// A cache's tensors for what the kernels keep beside its views: a kernels::ViewRecord for each, and
// a stamp for each row of state that an engine hands out. No name that a client gives has a colon.
inline constexpr std::string_view kRecordsTensor = ":records";
inline std::string StampsTensor(const v1::View& view) { return ":stamps." + view.name(); }
// 0 unless the view holds compressor state.
uint64_t StampBytes(const v1::View& view);

// Checks `view` and fills in its defaults. Errors start with the field's name.
absl::StatusOr<v1::View> CompleteView(v1::View view);

// What a format's type states, for code that has only its id.
struct FormatTraits {
  std::span<const int> widths;
  int most_multiple;
  bool default_width;
  kernels::RowSize (*size_of_row)(int width);
  bool e4m3;
  int scales;
  bool takes_rule;
  bool only_powers_of_two;
  kernels::ScaleRule default_rule;
  bool view_scale;
  bool pages_in_rows;
  bool takes_hadamard;
  bool takes_round_once;
};
// Without widths for an unknown format.
FormatTraits TraitsOf(kernels::PageFormat format);

// The functions below take a view that CompleteView returned.

// The bytes of a page that hold rows. The rest, up to page_stride, is never touched.
uint64_t PagePayload(const v1::View& view);

// The offset in the slab just past the view's last payload byte. It is below 2^48.
uint64_t ViewEnd(const v1::View& view);

kernels::Pages ToPages(const v1::View& view, std::byte* slab);

// `rule` is a known value other than UNSPECIFIED.
kernels::ScaleRule ToScaleRule(v1::ScaleRule rule);

}  // namespace attnprep::runtime

#endif  // ATTNPREP_RUNTIME_OPS_VIEW_H_
