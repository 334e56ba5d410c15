#include "service/cache/slab_layout.h"

#include <algorithm>

#include "absl/container/flat_hash_set.h"
#include "absl/status/status_macros.h"
#include "absl/strings/ascii.h"
#include "absl/strings/str_format.h"
#include "base/round.h"
#include "base/text.h"
#include "runtime/ops/dtype.h"
#include "runtime/ops/view.h"
#include "runtime/slab_header.h"
#include "runtime/tensor.h"
#include "service/scheduler/arena.h"

namespace attnprep::service {
namespace {

constexpr int kMaxParts = 4096;
constexpr int64_t kRopeWidth = 64;

class SlabBuilder {
 public:
  absl::Status AddView(const v1::View& given) {
    ABSL_RETURN_IF_ERROR(Claim(view_names_, given.name()));
    ABSL_ASSIGN_OR_RETURN(v1::View view, runtime::CompleteView(given));
    // Readers map whole pages, so the last page's padding belongs to the slab too.
    end_ = std::max(end_, runtime::ViewEnd(view) - runtime::PagePayload(view) + view.page_stride());
    *layout_.info.mutable_layout()->add_views() = std::move(view);
    return absl::OkStatus();
  }

  absl::Status AddTable(const v1::RopeTable& table) {
    if (table.spec().max_positions() == 0) {
      return absl::InvalidArgumentError("spec.max_positions is 0, but must be at least 1");
    }
    *layout_.info.mutable_layout()->add_rope_tables() = table;
    return Place(table.name(), v1::DATA_TYPE_FLOAT32, {table.spec().max_positions(), kRopeWidth});
  }

  absl::Status AddWeight(const v1::Weight& weight) {
    *layout_.info.mutable_layout()->add_weights() = weight;
    return Place(weight.name(), weight.dtype(), weight.shape());
  }

  SlabLayout Finish(bool managed) && {
    const auto place = [&](std::string_view name, int64_t bytes) {
      layout_.tensors[std::string(name)] =
          runtime::DenseTensor(0, Reserve(bytes), v1::DATA_TYPE_UINT8, {bytes});
    };
    const auto& views = layout_.info.layout().views();
    place(runtime::kRecordsTensor, views.size() * sizeof(kernels::ViewRecord));
    for (const v1::View& view : views) {
      const uint64_t bytes = runtime::StampBytes(view);
      if (bytes > 0 && !managed) place(runtime::StampsTensor(view), bytes);
    }
    layout_.info.set_layout_version(runtime::kLayoutVersion);
    layout_.info.set_header_offset(Reserve(sizeof(runtime::SlabHeader)));
    layout_.info.set_bytes(end_);
    return std::move(layout_);
  }

 private:
  static absl::Status Claim(absl::flat_hash_set<std::string>& names, const std::string& name) {
    ABSL_RETURN_IF_ERROR(CheckName(name));
    if (names.insert(name).second) return absl::OkStatus();
    return absl::InvalidArgumentError(absl::StrFormat("name %s is used twice", Quoted(name)));
  }

  absl::Status Place(const std::string& name, v1::DataType dtype, absl::Span<const int64_t> shape) {
    ABSL_RETURN_IF_ERROR(Claim(tensor_names_, name));
    ABSL_ASSIGN_OR_RETURN(const uint64_t bytes, runtime::DenseBytes(dtype, shape));
    layout_.tensors[name] = runtime::DenseTensor(0, Reserve(bytes), dtype, shape);
    return absl::OkStatus();
  }

  uint64_t Reserve(uint64_t bytes) {
    const uint64_t offset = RoundUp(end_, Arena::kAlignment);
    end_ = offset + bytes;
    return offset;
  }

  SlabLayout layout_;
  uint64_t end_ = 0;  // No part reaches 2^48, so this cannot wrap.
  absl::flat_hash_set<std::string> view_names_;
  absl::flat_hash_set<std::string> tensor_names_;
};

template <typename Part>
absl::Status AddAll(SlabBuilder& builder, absl::Status (SlabBuilder::*add)(const Part&),
                    const google::protobuf::RepeatedPtrField<Part>& parts, std::string_view field) {
  if (parts.size() > kMaxParts) {
    return absl::InvalidArgumentError(
        absl::StrFormat("%s has %d entries, but the most is %d", field, parts.size(), kMaxParts));
  }
  for (int i = 0; i < parts.size(); ++i) {
    ABSL_RETURN_IF_ERROR(Prefixed(absl::StrCat(field, "[", i, "]."), (builder.*add)(parts[i])));
  }
  return absl::OkStatus();
}

}  // namespace

absl::StatusOr<SlabLayout> LayOutSlab(const v1::CacheLayout& layout, bool managed) {
  SlabBuilder builder;
  ABSL_RETURN_IF_ERROR(AddAll(builder, &SlabBuilder::AddView, layout.views(), "views"));
  ABSL_RETURN_IF_ERROR(
      AddAll(builder, &SlabBuilder::AddTable, layout.rope_tables(), "rope_tables"));
  ABSL_RETURN_IF_ERROR(AddAll(builder, &SlabBuilder::AddWeight, layout.weights(), "weights"));
  return std::move(builder).Finish(managed);
}

v1::Tensor PagesTensor(const v1::View& view) {
  const v1::DataType dtype = view.format() == v1::PAGE_FORMAT_BF16  ? v1::DATA_TYPE_BFLOAT16
                             : view.format() == v1::PAGE_FORMAT_FP8 ? v1::DATA_TYPE_FLOAT8_E4M3
                             : runtime::StampBytes(view) > 0        ? v1::DATA_TYPE_FLOAT32
                                                                    : v1::DATA_TYPE_UINT8;
  const int64_t element = runtime::Describe(dtype).bytes;
  const kernels::RowSize row = runtime::ToPages(view, nullptr).row;
  v1::Tensor tensor = runtime::DenseTensor(0, view.offset(), dtype,
                                           {static_cast<int64_t>(view.pages()), view.page_rows(), 1,
                                            (row.values + row.scales) / element});
  const auto row_stride = static_cast<int64_t>(view.row_stride() + row.scales);
  for (const int64_t stride :
       {static_cast<int64_t>(view.page_stride()), row_stride, row_stride, element})
    tensor.add_strides(stride / element);
  return tensor;
}

absl::Status CheckName(std::string_view name) {
  const auto allowed = [](char c) {
    return absl::ascii_isalnum(c) || std::string_view("._-/").find(c) != std::string_view::npos;
  };
  if (!name.empty() && name.size() <= 128 && std::ranges::all_of(name, allowed)) {
    return absl::OkStatus();
  }
  return absl::InvalidArgumentError(absl::StrFormat(
      "name is %s, but must be 1 to 128 letters, digits and \"._-/\"", Quoted(name)));
}

}  // namespace attnprep::service
