#include "runtime/ops/checker.h"

#include <algorithm>
#include <span>

#include "absl/numeric/int128.h"
#include "absl/strings/escaping.h"
#include "absl/strings/str_join.h"
#include "runtime/ops/dtype.h"
#include "runtime/ops/view.h"

namespace attnprep::runtime {
namespace {

constexpr int64_t kMaxBytes = int64_t{1} << 48;
constexpr size_t kMaxGroup = 8;  // More than any fused kernel takes.

// Lists are printed only on failure.
struct List {
  std::span<const int64_t> values;
  int64_t unit = 1;

  template <typename Sink>
  friend void AbslStringify(Sink& sink, const List& list) {
    const auto format = [&](std::string* out, int64_t v) { absl::StrAppend(out, v / list.unit); };
    absl::Format(&sink, "[%s]", absl::StrJoin(list.values, ", ", format));
  }
};

int ElementBytes(const Bound& bound) { return Describe(bound.dtype).bytes; }
List ShapeOf(const Bound& bound) { return {std::span(bound.shape).first(bound.rank)}; }
List StridesOf(const Bound& b) { return {std::span(b.strides).first(b.rank), ElementBytes(b)}; }

// From the first byte to past the last, over the axes from `first` on.
absl::int128 Extent(const Bound& bound, int first = 0) {
  absl::int128 bytes = ElementBytes(bound);
  for (int i = first; i < bound.rank; ++i) {
    if (bound.shape[i] == 0) return 0;
    bytes += absl::int128(bound.shape[i] - 1) * bound.strides[i];
  }
  return bytes;
}

// Strides stop growing at kMaxBytes, which no memory has.
void MakeDense(Bound& bound) {
  int64_t stride = ElementBytes(bound);
  for (int i = bound.rank - 1; i >= 0; --i) {
    bound.strides[i] = bound.shape[i] == 1 ? 0 : stride;
    stride = static_cast<int64_t>(
        std::min<absl::int128>(absl::int128(stride) * bound.shape[i], kMaxBytes));
  }
}

bool OverlapsItself(const Bound& bound) {
  for (int i = 0; i < bound.rank; ++i) {
    if (bound.shape[i] < 2) continue;
    // An axis must step over all the axes with smaller strides.
    int64_t inner = ElementBytes(bound);
    for (int j = 0; j < bound.rank; ++j) {
      if (j != i && bound.strides[j] <= bound.strides[i])
        inner += (bound.shape[j] - 1) * bound.strides[j];
    }
    if (bound.strides[i] < inner) return true;
  }
  return false;
}

Access AccessTo(Field field, const Bound& bound, bool writes) {
  const auto begin = reinterpret_cast<uintptr_t>(bound.data);
  return {field,
          writes,
          begin,
          begin + static_cast<uint64_t>(Extent(bound)),
          static_cast<uint64_t>(bound.strides[0]),
          static_cast<uint64_t>(Extent(bound, 1))};
}

}  // namespace

void Checker::Fail(Field field, std::string_view message) {
  status_ = absl::InvalidArgumentError(absl::StrFormat("ops[%d].%v %s", op_, field, message));
}

template <typename T>
std::optional<T> Checker::Resolve(Field field, absl::StatusOr<T> result) {
  if (result.ok()) return *std::move(result);
  status_ = {result.status().code(),
             absl::StrFormat("ops[%d].%v: %s", op_, field, result.status().message())};
  return std::nullopt;
}

int32_t Checker::InRange(Field field, int64_t value, int64_t low, int64_t high) {
  return Require(low <= value && value <= high, field, "is %d, but must be from %d to %d", value,
                 low, high)
             ? value
             : low;
}

void Checker::Decide(Size& size, Field field, int64_t value) {
  if (size.decided()) {
    Require(value == *size, field, "is %d, but ops[%d].%v has %d %s", value, op_, *size.source_,
            *size, size.noun_);
  } else {
    size.value_ = InRange(field, value, 0, size.limit_);
    size.source_ = field;
  }
}

Bound Checker::Parse(Field field, const v1::Tensor& tensor, size_t rank) {
  if (tensor.has_output()) {
    const auto named = std::ranges::find_if(outputs_, [&](const Named& n) {
      return n.op < op_ && std::cmp_equal(n.op, tensor.output().op()) &&
             n.name == tensor.output().name();
    });
    if (named == outputs_.end()) {
      Fail(field, absl::StrFormat("names \"%s\" of ops[%d], which is not an earlier output",
                                  absl::CHexEscape(tensor.output().name().substr(0, 64)),
                                  tensor.output().op()));
      return {};
    }
    return named->bound;
  }
  const size_t axes = tensor.shape_size();
  const List shape = {std::span(tensor.shape().data(), std::min<size_t>(axes, 8))};
  Require(Given(tensor), field, "is missing");
  Require(axes == rank, field, "has shape %v, but must have %d axes", shape, rank);
  Require(tensor.strides().empty() || tensor.strides_size() == tensor.shape_size(), field,
          "has %d strides for %d axes", tensor.strides_size(), axes);
  if (!ok()) return {};
  Bound bound = {.dtype = tensor.dtype(), .rank = tensor.shape_size()};
  for (int i = 0; i < bound.rank; ++i) {
    bound.shape[i] = tensor.shape(i);
    if (!Require(bound.shape[i] >= 0 && bound.shape[i] <= INT32_MAX, field,
                 "has shape %v, but sizes must be from 0 to 2^31 - 1", shape)) {
      return {};
    }
  }
  MakeDense(bound);
  for (int i = 0; i < tensor.strides_size(); ++i) {
    if (bound.shape[i] < 2) continue;  // Frameworks put anything there.
    const int64_t stride = tensor.strides(i);
    if (!Require(stride >= 0 && stride <= kMaxBytes, field,
                 "has stride %d on axis %d, but it must be from 0 to under 4 GiB", stride, i)) {
      return {};
    }
    bound.strides[i] = stride * ElementBytes(bound);
  }
  return bound;
}

void Checker::Match(Field field, const Bound& bound, Types types, Shape shape) {
  if (std::ranges::count(types, bound.dtype) == 0) {
    const auto format = [](std::string* out, v1::DataType t) { out->append(Describe(t).name); };
    return Fail(field, absl::StrFormat("has dtype %s, but must be %s", Describe(bound.dtype).name,
                                       absl::StrJoin(types, " or ", format)));
  }
  if (!Require(std::cmp_equal(bound.rank, shape.size()), field,
               "has shape %v, but must have %d axes", ShapeOf(bound), shape.size())) {
    return;
  }
  for (int i = 0; const Axis& axis : shape) {
    const int64_t size = bound.shape[i++];
    Size* shared = axis.shared;
    if (!shared) {
      Require(size == axis.fixed, field, "has shape %v, but axis %d must be %d", ShapeOf(bound),
              i - 1, axis.fixed);
    } else if (shared->decided()) {
      Require(size == **shared, field, "has shape %v, but ops[%d].%v has %d %s", ShapeOf(bound),
              op_, *shared->source_, **shared, shared->noun_);
    } else if (Require(size <= shared->limit_, field, "has shape %v, but the limit is %d %s",
                       ShapeOf(bound), shared->limit_, shared->noun_)) {
      Decide(*shared, field, size);
    }
  }
}

void Checker::Locate(Field field, const v1::Tensor& tensor, Bound& bound) {
  const absl::int128 extent = Extent(bound);
  if (tensor.has_output() || extent == 0) return;
  if (!Require(tensor.has_region() || tensor.has_data(), field, "has no region and no data"))
    return;
  std::span<std::byte> memory;
  if (tensor.has_region()) {
    memory = Resolve(field, resolver_.Region(tensor.region())).value_or(memory);
  }
  const uint64_t size = tensor.has_data() ? tensor.data().size() : memory.size();
  if (!Require(extent + tensor.offset() <= size, field,
               "spans %v bytes from offset %d, but its %s has %d", extent, tensor.offset(),
               tensor.has_data() ? "data" : "region", size)) {
    return;
  }
  std::byte* base = tensor.has_data()
                        ? Resolve(field, resolver_.Upload(tensor.data())).value_or(nullptr)
                        : memory.data();
  if (ok()) bound.data = base + tensor.offset();
}

void Checker::CheckLayout(Field field, const Bound& bound, Alignment alignment) {
  if (!bound.data) return;
  const int last = bound.rank - 1;
  const int unit = alignment == kVectors ? 16 : ElementBytes(bound);
  const bool integer_vector = bound.rank == 1 && alignment == kElements;
  Require(integer_vector || bound.shape[last] == 1 || bound.strides[last] == ElementBytes(bound),
          field, "has strides %v, but its last axis must be dense", StridesOf(bound));
  Require(std::ranges::max(bound.strides) <= kernels::kMaxStride, field,
          "has strides %v, but each must be under 4 GiB", StridesOf(bound));
  const uintptr_t misalignment = reinterpret_cast<uintptr_t>(bound.data) % unit;
  Require(misalignment == 0, field, "starts %d bytes past a multiple of %d, the alignment it needs",
          misalignment, unit);
  for (int i = 0; i < last; ++i) {
    Require(bound.strides[i] % unit == 0, field,
            "has strides %v, but its rows must be aligned to %d bytes", StridesOf(bound), unit);
  }
}

Bound Checker::Bind(Field field, const v1::Tensor& tensor, Types types, Shape shape,
                    Alignment alignment) {
  Bound bound;
  if (ok()) bound = Parse(field, tensor, shape.size());
  if (ok()) Match(field, bound, types, shape);
  if (ok()) Locate(field, tensor, bound);
  if (ok()) CheckLayout(field, bound, alignment);
  return ok() ? bound : Bound{};
}

void Checker::Touch(const Access& access, const Bound* in_place) {
  for (const Access& other : accesses_) {
    if (other.is_view && access.is_view) continue;
    if (in_place && !other.writes && other.begin == reinterpret_cast<uintptr_t>(in_place->data)) {
      in_place = nullptr;  // Only that input, and not another at the same address.
      continue;
    }
    Require(!access.ConflictsWith(other), access.field, "overlaps ops[%d].%v", op_, other.field);
  }
  accesses_.push_back(access);
}

Bound Checker::In(Field field, const v1::Tensor& tensor, Types types, Shape shape,
                  Alignment alignment) {
  const Bound bound = Bind(field, tensor, types, shape, alignment);
  if (bound.data) Touch(AccessTo(field, bound, false));
  return bound;
}

Bound Checker::Lease(Field field, v1::DataType dtype, Shape shape) {
  Bound bound = {.dtype = dtype};
  for (const Axis& axis : shape)
    bound.shape[bound.rank++] = axis.shared ? **axis.shared : axis.fixed;
  MakeDense(bound);
  const auto bytes = static_cast<uint64_t>(std::min<absl::int128>(Extent(bound), kMaxBytes));
  const std::optional<Resolver::Allocation> allocation = Resolve(field, resolver_.Lease(bytes));
  if (!allocation) return {};
  if (bytes > 0) bound.data = allocation->data;
  CheckLayout(field, bound, kElements);
  v1::Output& output = compiled_.outputs.emplace_back();
  output.mutable_ref()->set_op(op_);
  output.mutable_ref()->set_name(field.name);
  output.set_lease(allocation->lease);
  v1::Tensor& tensor = *output.mutable_tensor();
  tensor.set_region(allocation->region);
  tensor.set_offset(allocation->offset);
  tensor.set_dtype(dtype);
  tensor.mutable_shape()->Add(bound.shape.begin(), bound.shape.begin() + bound.rank);
  return bound;
}

Bound Checker::Out(Field field, const v1::Tensor& tensor, Types types, Shape shape,
                   Alignment alignment, const Bound* in_place) {
  if (!Require(!tensor.has_data(), field, "is an output, so it cannot be inline")) return {};
  const Bound bound = Given(tensor) ? Bind(field, tensor, types, shape, alignment)
                                    : Lease(field, *types.begin(), shape);
  outputs_.push_back({op_, field.name, bound});
  if (!bound.data) return bound;
  Require(!OverlapsItself(bound), field, "has shape %v and strides %v, so it overlaps itself",
          ShapeOf(bound), StridesOf(bound));
  const bool same = in_place && in_place->data == bound.data && in_place->dtype == bound.dtype &&
                    in_place->shape == bound.shape && in_place->strides == bound.strides;
  Touch(AccessTo(field, bound, true), same ? in_place : nullptr);
  return bound;
}

std::byte* Checker::Scratch(Field field, const v1::Tensor& tensor, int64_t bytes) {
  if (Given(tensor)) return Out(field, tensor, {v1::DATA_TYPE_UINT8}, {bytes}).data;
  return ok() && bytes > 0 ? Resolve(field, resolver_.Scratch(bytes)).value_or(nullptr) : nullptr;
}

kernels::Pages Checker::View(Field field, const v1::ViewRef& ref, Use use, Formats formats,
                             uint64_t** stamps) {
  if (!Require(!ref.name().empty(), field, "is missing")) return {};
  const std::optional<Resolver::BoundView> bound = Resolve(field, resolver_.View(ref));
  if (!bound) return {};
  const v1::View& view = *bound->view;
  kernels::Pages pages = ToPages(view, bound->slab);
  if (std::ranges::count(formats, pages.encoding.format) == 0) {
    const auto format = [](std::string* out, kernels::PageFormat f) {
      out->append(v1::PageFormat_Name(static_cast<int>(f)));
    };
    Fail(field, absl::StrFormat("has format %s, but must be %s", v1::PageFormat_Name(view.format()),
                                absl::StrJoin(formats, " or ", format)));
    return {};
  }
  if (use != kGeometry) {
    const auto slab = reinterpret_cast<uintptr_t>(bound->slab);
    Touch({field, use != kRead, slab + view.offset(), slab + ViewEnd(view), view.page_stride(),
           PagePayload(view), true, use == kInsert ? std::string_view(ref.name()) : ""});
  }
  if (stamps) *stamps = bound->stamps;
  if (use == kInsert && bound->counts_tokens) counts_tokens_ = true;
  if (bound->managed && (use == kInsert || use == kMove))
    pages.guard.engine = EngineOf(ref.cache());
  if (pages.guard.engine != 0 || TraitsOf(pages.encoding.format).view_scale)
    pages.guard.record = bound->record;
  return pages;
}

void Checker::Emit(const kernels::Op& op) {
  if (ok()) emitted_.push_back(op);
}

bool Checker::ViewsShareBytes() const {
  for (auto a = accesses_.begin(); a != accesses_.end(); ++a) {
    const auto meets = [&](const Access& b) { return b.is_view && a->ConflictsWith(b); };
    if (a->is_view && std::any_of(accesses_.begin(), a, meets)) return true;
  }
  return false;
}

// Moves an index map into the selection that was emitted last, if that makes its list and they have
// nothing else in common. Its rows then need not wait for each other.
bool Checker::JoinSelection() {
  if (!group_open_ || emitted_.size() != 1) return false;
  const auto* map = std::get_if<kernels::IndexMap>(emitted_.data());
  auto* selection = std::get_if<kernels::SelectTopK>(&list_.groups.back().back());
  if (!map || !selection || !selection->Feeds(*map)) return false;
  int64_t conflicts = 0;
  for (const Access& access : accesses_) {
    conflicts += std::ranges::count_if(group_accesses_,
                                       [&](const Access& a) { return a.ConflictsWith(access); });
  }
  if (conflicts != 1) return false;
  selection->maps[selection->map_count++] = *map;
  group_accesses_.insert(group_accesses_.end(), accesses_.begin(), accesses_.end());
  return true;
}

void Checker::EndOperation() {
  if (JoinSelection()) emitted_.clear();
  const auto meets_group = [&](const Access& access) {
    return std::ranges::any_of(group_accesses_,
                               [&](const Access& a) { return a.ConflictsWith(access); });
  };
  const bool joins = group_open_ && emitted_.size() == 1 &&
                     list_.groups.back().size() < kMaxGroup &&
                     std::ranges::none_of(accesses_, meets_group);
  for (const kernels::Op& op : emitted_) {
    if (!joins) list_.groups.emplace_back();
    list_.groups.back().push_back(op);
  }
  if (!emitted_.empty()) {
    if (!joins) group_accesses_.clear();
    group_accesses_.insert(group_accesses_.end(), accesses_.begin(), accesses_.end());
    group_open_ = emitted_.size() == 1;
  }
  emitted_.clear();
  accesses_.clear();
  counts_tokens_ = false;
  ++op_;
}

absl::StatusOr<Compiled> Checker::Finish() && {
  if (!ok()) return status_;
  compiled_.program = std::make_shared<const kernels::OpList>(std::move(list_));
  return std::move(compiled_);
}

}  // namespace attnprep::runtime
