#include "runtime/ops/fields.h"

#include <algorithm>
#include <bit>
#include <cmath>

namespace attnprep::runtime {

kernels::Int32s Int32sIn(Checker& c, Field field, const v1::Tensor& tensor, Axis size) {
  return c.In(field, tensor, {kInt32}, {size}, Checker::kElements).vector<const int32_t>();
}

kernels::Int64s Int64sIn(Checker& c, Field field, const v1::Tensor& tensor, Axis size) {
  return c.In(field, tensor, {kInt64}, {size}, Checker::kElements).vector<const int64_t>();
}

kernels::Int32s OptionalInt32sIn(Checker& c, Field field, const v1::Tensor& tensor, Axis size) {
  return Given(tensor) ? Int32sIn(c, field, tensor, size) : kernels::Int32s{};
}

kernels::Vector<int32_t> Int32sOut(Checker& c, Field field, const v1::Tensor& tensor, Size& size) {
  return c.Out(field, tensor, {kInt32}, {size}, Checker::kElements).vector<int32_t>();
}

kernels::Int64s SlotsIn(Checker& c, Field field, const v1::Tensor& tensor, const Size& tokens) {
  Size count("slots", kMaxTokens);
  const kernels::Int64s slots = Int64sIn(c, field, tensor, count);
  c.Require(*count <= *tokens, field, "has %d slots, but there are only %d tokens", *count,
            *tokens);
  return slots;
}

kernels::Liveness ValidIn(Checker& c, const v1::Tensor& valid, Size& tokens) {
  if (!Given(valid)) return {};
  if (valid.dtype() == kInt64 || valid.has_output()) {
    return {.slots = SlotsIn(c, "valid", valid, tokens), .by_slots = true};
  }
  return {c.In("valid", valid, {v1::DATA_TYPE_BOOL, kUint8, kInt64}, {tokens}, Checker::kElements)
              .vector<const uint8_t>()};
}

kernels::BlockTable TableIn(Checker& c, const char* field, const v1::BlockTable& table,
                            const kernels::Pages& pages) {
  Size requests = Size::Requests(), width("columns", INT32_MAX), mapped("slots", INT32_MAX);
  const Bound entries =
      c.In({field, ".table"}, table.table(), {kInt32}, {requests, width}, Checker::kElements);
  kernels::BlockTable result;
  result.data = reinterpret_cast<const int32_t*>(entries.data);
  result.stride = entries.stride(0);
  result.requests = *requests;
  result.width = *width;
  if (table.wraps()) {
    c.Require(std::has_single_bit(result.width), {field, ".wraps"},
              "is set, but the table's width, %d, is not a power of two", *width);
    result.column_mask = result.width - 1;
  }
  result.page_rows = pages.page_rows;
  if (table.page_rows() != 0) {
    const uint32_t tokens = c.InRange({field, ".page_rows"}, table.page_rows(), 1, kMaxRows);
    const uint32_t ratio = c.InRange({field, ".ratio"}, std::max(table.ratio(), 1u), 1, 1 << 10);
    const auto [least, most] = std::minmax(tokens, ratio);
    c.Require(most % least == 0 && (tokens >= ratio || std::has_single_bit(ratio / tokens)),
              {field, ".page_rows"}, "is %d, which does not suit rows of %d tokens", tokens, ratio);
    c.Require(ratio == 1 || !Given(table.slot_map()), {field, ".slot_map"},
              "cannot be combined with page_rows for rows of %d tokens", ratio);
    result.page_rows = kernels::Divisor(most / ratio);
    result.shift = std::countr_zero(most / tokens);
  }
  if (Given(table.slot_map()))
    result.slot_map = Int64sIn(c, {field, ".slot_map"}, table.slot_map(), mapped);
  result.mapped_slots = pages.slots;
  const int64_t slots = mapped.decided() ? *mapped : pages.slots;
  result.pages = std::min<int64_t>((slots << result.shift) / result.page_rows.value(), INT32_MAX);
  result.page_stride_rows = result.page_rows.value();
  return result;
}

kernels::RopeTable RopeTableIn(Checker& c, const v1::Tensor& table) {
  Size positions("positions", kMaxRows);
  const Bound bound = c.In("rope_table", table, {kFp32, kBf16}, {positions, kernels::kRopeWidth});
  c.Require(*positions > 0, "rope_table", "has no rows");
  return {bound.data, bound.stride(0), static_cast<uint32_t>(*positions), bound.dtype == kBf16};
}

kernels::Floats WeightIn(Checker& c, Field field, const v1::Tensor& tensor, int width) {
  const Bound bound = c.In(field, tensor, {kFp32, kBf16}, {width});
  return {bound.data, bound.dtype == kBf16};
}

float Epsilon(Checker& c, float eps) {
  c.Require(eps > 0 && std::isnormal(eps), "eps", "is %g, but must be positive, such as 1e-6", eps);
  return eps;
}

float ScaleOr1(Checker& c, Field field, bool given, float value) {
  if (!given) return 1;
  c.Require(value > 0 && std::isnormal(value), field, "is %g, but must be positive and finite",
            value);
  return value;
}

kernels::Pages IndexView(Checker& c, const v1::ViewRef& view, Checker::Use use) {
  return c.View("view", view, use, kernels::IndexFormats::kIds);
}

}  // namespace attnprep::runtime
