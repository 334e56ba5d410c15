#include "bench/kernels/inputs.h"

#include <bit>
#include <numeric>

#include "absl/log/check.h"
#include "absl/strings/str_cat.h"
#include "bench/kernels/helpers.h"
#include "runtime/ops/dtype.h"
#include "runtime/ops/view.h"

namespace attnprep::bench {
namespace {

uint64_t BytesOf(v1::DataType dtype, const std::vector<int64_t>& shape) {
  return std::accumulate(shape.begin(), shape.end(), int64_t{runtime::Describe(dtype).bytes},
                         std::multiplies());
}

template <typename T>
std::string_view Raw(const std::vector<T>& values) {
  return {reinterpret_cast<const char*>(values.data()), values.size() * sizeof(T)};
}

}  // namespace

std::byte* Inputs::Take(uint64_t bytes) {
  std::byte* data = memory_.data() + used_;
  used_ += kernels::RoundUp(bytes, 512);
  CHECK_LE(used_, memory_.size());
  return data;
}

v1::Tensor Inputs::Describe(std::byte* data, v1::DataType dtype,
                            const std::vector<int64_t>& shape) const {
  v1::Tensor tensor;
  tensor.set_region(0);
  tensor.set_offset(data - memory_.data());
  tensor.set_dtype(dtype);
  tensor.mutable_shape()->Add(shape.begin(), shape.end());
  return tensor;
}

v1::Tensor Inputs::Normal(v1::DataType dtype, const std::vector<int64_t>& shape) {
  const uint64_t bytes = BytesOf(dtype, shape);
  std::byte* data = Take(bytes);
  (dtype == v1::DATA_TYPE_FLOAT32 ? FillNormalFp32 : FillNormalBf16)(data, bytes, nullptr);
  return Describe(data, dtype, shape);
}

v1::Tensor Inputs::NearOne(const std::vector<int64_t>& shape) {
  const uint64_t bytes = BytesOf(v1::DATA_TYPE_FLOAT32, shape);
  std::byte* data = Take(bytes);
  FillBelow(data, bytes, 1 << 17, nullptr, std::bit_cast<uint32_t>(1.0F));
  return Describe(data, v1::DATA_TYPE_FLOAT32, shape);
}

v1::Tensor Inputs::Below(uint32_t bound, const std::vector<int64_t>& shape) {
  const uint64_t bytes = BytesOf(v1::DATA_TYPE_INT32, shape);
  std::byte* data = Take(bytes);
  FillBelow(data, bytes, bound, nullptr);
  return Describe(data, v1::DATA_TYPE_INT32, shape);
}

v1::Tensor Inputs::Produced(v1::Tensor tensor) {
  const uint64_t bytes = BytesOf(tensor.dtype(), {tensor.shape().begin(), tensor.shape().end()});
  produced_.push_back(memory_.subspan(tensor.offset(), bytes));
  return tensor;
}

v1::Tensor Inputs::Int32s(const std::vector<int32_t>& values, std::vector<int64_t> shape) {
  if (shape.empty()) shape = {std::ssize(values)};
  return Describe(*Upload(Raw(values)), v1::DATA_TYPE_INT32, shape);
}

v1::Tensor Inputs::Int64s(const std::vector<int64_t>& values) {
  return Describe(*Upload(Raw(values)), v1::DATA_TYPE_INT64, {std::ssize(values)});
}

v1::Tensor Inputs::RopeTable() {
  if (!rope_table_.has_region())
    rope_table_ = Normal(v1::DATA_TYPE_FLOAT32, {kContext, kernels::kRopeWidth});
  return rope_table_;
}

v1::ViewRef Inputs::AddGeometry(v1::PageFormat format, int page_rows, int64_t pages, int width,
                                bool hadamard) {
  v1::View view;
  view.set_format(format);
  view.set_page_rows(page_rows);
  view.set_pages(pages);
  view.set_width(width);
  view.set_hadamard(hadamard);
  v1::ViewRef ref;
  ref.set_cache(views_.size());
  ref.set_name(absl::StrCat(views_.size()));
  views_.push_back(runtime::CompleteView(view).value());
  stamps_.push_back(nullptr);
  return ref;
}

v1::ViewRef Inputs::AddView(v1::PageFormat format, int page_rows, int64_t pages, int width,
                            bool hadamard) {
  v1::ViewRef ref = AddGeometry(format, page_rows, pages, width, hadamard);
  const uint64_t bytes = pages * views_.back().page_stride();
  std::byte* data = Take(bytes);
  views_.back().set_offset(data - memory_.data());
  if (format == v1::PAGE_FORMAT_STATE || format == v1::PAGE_FORMAT_ONLINE_STATE) {
    FillNormalFp32(data, bytes, nullptr);
    const uint64_t stamp_bytes = runtime::StampBytes(views_.back());
    stamps_.back() = reinterpret_cast<uint64_t*>(Take(stamp_bytes));
    cudaMemsetAsync(stamps_.back(), 0, stamp_bytes, nullptr);
  } else {
    FillBelow(data, bytes, 0x3F000000, nullptr);
  }
  return ref;
}

absl::StatusOr<Inputs::BoundView> Inputs::View(const v1::ViewRef& ref) {
  return BoundView{
      .view = &views_[ref.cache()], .slab = memory_.data(), .stamps = stamps_[ref.cache()]};
}

absl::StatusOr<std::byte*> Inputs::Upload(std::string_view data) {
  std::byte* to = Take(data.size());
  // The source is pageable, so it has been read when this returns.
  cudaMemcpyAsync(to, data.data(), data.size(), cudaMemcpyHostToDevice, nullptr);
  return to;
}

absl::StatusOr<Inputs::Allocation> Inputs::Lease(uint64_t bytes) {
  std::byte* data = Take(bytes);
  return Allocation{data, 0, static_cast<uint64_t>(data - memory_.data()), 0};
}

}  // namespace attnprep::bench
