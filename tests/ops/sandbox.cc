#include "tests/ops/sandbox.h"

#include <algorithm>
#include <cstring>
#include <numeric>

#include "absl/log/check.h"
#include "absl/status/status_macros.h"
#include "google/protobuf/text_format.h"
#include "runtime/ops/dtype.h"
#include "runtime/ops/view.h"
#include "tests/ops/run_hook.h"

namespace attnprep::tests {
namespace {

// Larger slabs start as zeros, which costs nothing until they are touched.
constexpr uint64_t kMaxPoisoned = 1 << 30;

int64_t Count(const auto& shape) {
  return std::accumulate(shape.begin(), shape.end(), int64_t{1}, std::multiplies());
}

void ExpectNeighbours(const Decoded& a, const Decoded& b) {
  for (size_t i = 0; i < a.values.size(); ++i) {
    if (std::isnan(a.values[i]) && std::isnan(b.values[i])) continue;
    // One step in a value before a Hadamard rotation moves all the others a little.
    const double step = 2 * std::max(a.errors[i], b.errors[i]) + 0.01;
    ASSERT_LE(std::abs(a.values[i] - b.values[i]), step) << "value " << i << ": " << a.values[i];
  }
}

}  // namespace

Sandbox::Sandbox(const std::string& device, int seed, Options options)
    : cuda_(device == "cuda"),
      options_(options),
      random_(seed),
      counters_(AddBuffer(sizeof(kernels::Counters), 0)),
      abort_(AddBuffer(sizeof(uint32_t), 0)) {}

Ints Sandbox::Draw(int64_t n, int low, int high) {
  Ints values(n);
  for (int64_t& value : values) value = Between(low, high);
  return values;
}

Ints Sandbox::Distinct(int64_t n, int64_t bound) {
  Ints values(bound);
  std::iota(values.begin(), values.end(), 0);
  std::ranges::shuffle(values, random_);
  values.resize(n);
  return values;
}

Reals Sandbox::Normals(int64_t n, v1::DataType dtype) {
  // Drawing from a pool is far quicker in an unoptimized test.
  constexpr int kPool = 1 << 14;
  static std::map<v1::DataType, Reals> pools;
  Reals& pool = pools[dtype];
  if (pool.empty()) {
    std::mt19937 random;
    std::normal_distribution<double> normal;
    while (pool.size() < kPool) pool.push_back(ValueOf(dtype, CodeOf(dtype, normal(random))));
  }
  Reals values(n);
  uint32_t state = random_();
  for (double& value : values) value = pool[(state = state * 1664525 + 1013904223) >> 18];
  return values;
}

uint64_t Sandbox::AddBuffer(uint64_t bytes, uint8_t fill) {
  Buffer& buffer = buffers_.emplace_back();
  buffer.host.reset(static_cast<uint8_t*>(std::calloc(std::max<uint64_t>(bytes, 1), 1)));
  buffer.size = bytes;
  if (bytes <= kMaxPoisoned) std::memset(buffer.host.get(), fill, bytes);
  if (cuda_) buffer.device = AllocateOnCuda(bytes);
  return buffers_.size() - 1;
}

v1::Tensor Sandbox::Poisoned(v1::DataType dtype, const Shape& shape, bool dense) {
  const int size = runtime::Describe(dtype).bytes;
  const bool gaps = options_.strided && !dense,
             integer = dtype == kInt32 || dtype == kInt64 || dtype == kBool;
  const int unit = integer ? 1 : 16 / size;
  v1::Tensor tensor;
  tensor.set_dtype(dtype);
  tensor.mutable_shape()->Add(shape.begin(), shape.end());
  Shape strides(shape.size()), order(shape.size());
  std::iota(order.rbegin(), order.rend(), 0);
  if (gaps && shape.size() == 3 && Coin()) std::swap(order[1], order[2]);
  int64_t stride = gaps && integer && shape.size() == 1 ? Between(1 + options_.large, 2) : 1,
          last = 0;
  for (const int64_t axis : order) {
    strides[axis] = stride;
    last += (shape[axis] - 1) * stride;
    stride = stride * shape[axis] + (gaps ? unit * Between(0, 2) : 0);
  }
  tensor.mutable_strides()->Add(strides.begin(), strides.end());
  tensor.set_offset(gaps ? unit * size * Between(0, 2) : 0);
  tensor.set_region(AddBuffer(Count(shape) ? tensor.offset() + (last + 1) * size : 0));
  buffers_.back().dtype = dtype;
  return tensor;
}

void Sandbox::ForEachElement(const v1::Tensor& tensor,
                             const std::function<void(int64_t, uint8_t*, int)>& visit) {
  const int size = runtime::Describe(tensor.dtype()).bytes, last = tensor.shape_size() - 1;
  const bool dense = tensor.strides().empty();
  const int64_t count = Count(tensor.shape()), width = tensor.shape(last),
                step = dense ? 1 : tensor.strides(last);
  for (int64_t first = 0; first < count; first += width) {
    int64_t offset = dense ? first : 0;
    for (int64_t axis = last - 1, rest = first / width; !dense && axis >= 0;
         rest /= tensor.shape(axis--)) {
      offset += rest % tensor.shape(axis) * tensor.strides(axis);
    }
    uint8_t* row = Memory(tensor.region()).data() + tensor.offset() + offset * size;
    for (int64_t i = 0; i < width; ++i) visit(first + i, row + i * step * size, size);
  }
}

v1::Tensor Sandbox::Floats(v1::DataType dtype, const Shape& shape, const Reals& values,
                           bool dense) {
  CHECK_EQ(Count(shape), std::ssize(values));
  v1::Tensor tensor = Poisoned(dtype, shape, dense);
  ForEachElement(tensor, [&](int64_t i, uint8_t* at, int size) {
    const uint32_t code = dtype == kFp32 ? std::bit_cast<uint32_t>(static_cast<float>(values[i]))
                                         : CodeOf(dtype, values[i]);
    std::memcpy(at, &code, size);
  });
  return tensor;
}

v1::Tensor Sandbox::Scores(v1::DataType dtype, const Shape& shape, const Reals& values) {
  v1::Tensor tensor = Floats(dtype, shape, values);
  Buffer& buffer = buffers_[tensor.region()];
  if (cuda_) buffer.device = AllocateOnCuda(kernels::RoundUp(buffer.size, 16));
  return tensor;
}

v1::Tensor Sandbox::Integers(v1::DataType dtype, const Ints& values, Shape shape) {
  if (shape.empty()) shape = {std::ssize(values)};
  CHECK_EQ(Count(shape), std::ssize(values));
  v1::Tensor tensor = Poisoned(dtype, shape);
  ForEachElement(tensor, [&](int64_t i, uint8_t* at, int size) {
    int64_t value = values[i];
    if (options_.wild && Between(0, 7) == 0) {
      value =
          OneOf<int64_t>({-7, INT32_MIN, INT32_MAX, 0x7FC00000, INT64_MAX, INT64_MIN + INT32_MAX});
    }
    std::memcpy(at, &value, size);
  });
  return tensor;
}

v1::Tensor Sandbox::RopeTable(int positions, v1::DataType dtype) {
  Reals table(positions * 64);
  const Reals angles = Normals(positions * 32, kFp32);
  for (size_t i = 0; i < angles.size(); ++i) {
    table[i / 32 * 64 + i % 32] = std::cos(3 * angles[i]);
    table[i / 32 * 64 + i % 32 + 32] = std::sin(3 * angles[i]);
  }
  return Floats(dtype, {positions, 64}, table);
}

v1::ViewRef Sandbox::AddView(v1::PageFormat format, int page_rows, int64_t pages,
                             const std::string& more) {
  v1::View view;
  CHECK(google::protobuf::TextFormat::ParseFromString(more, &view));
  view.set_format(format);
  view.set_page_rows(page_rows);
  view.set_pages(pages);
  view = runtime::CompleteView(view).value();
  if (options_.strided) {
    const int gap = Locate(view, 0).scales == 0 ? 16 * Between(0, 2) : 0;
    view.set_row_stride(view.row_stride() + gap);
    view.set_page_stride((view.page_stride() + gap * page_rows) * Between(1, 2));
    view.set_offset(16 * Between(0, 40));
  }
  v1::ViewRef ref;
  ref.set_cache(AddBuffer(runtime::ViewEnd(view)));
  ref.set_name(absl::StrCat("view", ref.cache()));
  view.set_name(ref.name());
  buffers_.back().view = view;
  if (const uint64_t bytes = runtime::StampBytes(view)) {
    buffers_[ref.cache()].stamps = AddBuffer(bytes, 0);
    buffers_.back().holds_stamps = true;
  }
  return ref;
}

absl::StatusOr<std::span<std::byte>> Sandbox::Region(uint64_t id) {
  if (id >= buffers_.size()) return absl::NotFoundError(absl::StrCat("there is no region ", id));
  in_use_.insert(id);
  const Buffer& buffer = buffers_[id];
  return std::span(static_cast<std::byte*>(cuda_ ? buffer.device.get() : buffer.host.get()),
                   buffer.size);
}

absl::StatusOr<Sandbox::BoundView> Sandbox::View(const v1::ViewRef& ref) {
  ABSL_ASSIGN_OR_RETURN(const std::span<std::byte> slab, Region(ref.cache()));
  if (Geometry(ref).name() != ref.name()) return absl::NotFoundError("there is no such view");
  const uint64_t stamps = buffers_[ref.cache()].stamps;
  return BoundView{
      .view = &Geometry(ref),
      .slab = slab.data(),
      .stamps = stamps ? reinterpret_cast<uint64_t*>(Region(stamps)->data()) : nullptr};
}

absl::StatusOr<std::byte*> Sandbox::Upload(std::string_view data) {
  const uint64_t id = AddBuffer(data.size());
  std::ranges::copy(data, Memory(id).begin());
  return Region(id)->data();
}

absl::StatusOr<Sandbox::Allocation> Sandbox::Lease(uint64_t bytes) {
  if (bytes > kMaxPoisoned) return absl::ResourceExhaustedError("the sandbox is full");
  const uint64_t id = AddBuffer(bytes);
  return Allocation{Region(id)->data(), id, 0, id};
}

absl::StatusOr<Outputs> Sandbox::TryRun(const Ops& ops) {
  in_use_.clear();
  ABSL_ASSIGN_OR_RETURN(const runtime::Compiled compiled,
                        runtime::Compile({ops.begin(), ops.end()}, *this));
  const kernels::Context context = {reinterpret_cast<kernels::Counters*>(Region(counters_)->data()),
                                    reinterpret_cast<uint32_t*>(Region(abort_)->data())};
  if (cuda_) {
    RunOnCuda(compiled.program, context);
  } else {
    if (on_cpu_run) on_cpu_run(*this, ops);
    kernels::RunOnCpu(compiled.program, context);
  }
  Outputs outputs;
  for (const v1::Output& output : compiled.outputs) {
    buffers_[output.lease()].dtype = output.tensor().dtype();
    outputs[output.ref().name()] = output.tensor();
  }
  return outputs;
}

void Sandbox::Abort() { Memory(abort_)[0] = 1; }

Bytes Sandbox::Raw(const v1::Tensor& tensor) {
  Bytes bytes;
  ForEachElement(tensor,
                 [&](int64_t, uint8_t* at, int size) { bytes.insert(bytes.end(), at, at + size); });
  return bytes;
}

Ints Sandbox::Integers(const v1::Tensor& tensor) {
  Ints values(Count(tensor.shape()));
  ForEachElement(tensor, [&](int64_t i, uint8_t* at, int size) {
    values[i] = size == 4 ? *reinterpret_cast<int32_t*>(at) : *reinterpret_cast<int64_t*>(at);
  });
  return values;
}

Decoded Sandbox::Decode(const v1::Tensor& tensor) {
  Decoded decoded;
  ForEachElement(tensor, [&, dtype = tensor.dtype()](int64_t, uint8_t* at, int size) {
    uint32_t code = 0;
    std::memcpy(&code, at, size);
    decoded.Add(dtype, code);
  });
  return decoded;
}

Decoded Sandbox::Decode(const v1::ViewRef& view, int64_t slot) {
  return DecodeRow(Geometry(view), Memory(view.cache()), slot);
}

Bytes Sandbox::Raw(const v1::ViewRef& view, int64_t slot) {
  const RowBytes at = Locate(Geometry(view), slot);
  const uint8_t* slab = Memory(view.cache()).data();
  Bytes bytes(slab + at.values_at, slab + at.values_at + at.values);
  bytes.insert(bytes.end(), slab + at.scales_at, slab + at.scales_at + at.scales);
  return bytes;
}

Faults Sandbox::faults() {
  const auto& counters = *reinterpret_cast<kernels::Counters*>(Memory(counters_).data());
  Faults faults;
  for (size_t i = 0; i < kernels::kFaultNames.size(); ++i) {
    if (counters.faults[i] > 0) faults.emplace(kernels::kFaultNames[i], counters.faults[i]);
  }
  return faults;
}

void Sandbox::ExpectOnlyWritten(const v1::ViewRef& view, const Ints& slots) {
  std::string rest(reinterpret_cast<char*>(Memory(view.cache()).data()),
                   Memory(view.cache()).size());
  for (const int64_t slot : slots) {
    if (slot < 0) continue;
    const RowBytes at = Locate(Geometry(view), slot);
    std::memset(&rest[at.values_at], kPoison, at.values);
    std::memset(&rest[at.scales_at], kPoison, at.scales);
  }
  EXPECT_EQ(rest.find_first_not_of(static_cast<char>(kPoison)), std::string::npos)
      << "is a stray write";
}

void Sandbox::ExpectRoundingOnly(uint64_t id, Sandbox& other) {
  const Buffer& buffer = buffers_[id];
  const v1::View& view = buffer.view;
  const uint8_t *a = Memory(id).data(), *b = other.Memory(id).data();
  const bool fp32 = view.format() == PAGE_FORMAT_ONLINE_STATE;
  uint64_t differing = 0;
  for (uint64_t i = 0; i < buffer.size; ++i) differing += a[i] != b[i];
  // A scale that moves a step changes its whole group.
  if (!fp32) {
    ASSERT_LE(differing, buffer.size / 100 + 132) << "bytes differ, too many for rounding";
  }
  if (view.name().empty()) {
    ASSERT_THAT(buffer.dtype, testing::AnyOf(kBf16, kFp16, kFp8)) << "differs";
    v1::Tensor all;
    all.set_region(id);
    all.set_dtype(buffer.dtype);
    all.add_shape(buffer.size / runtime::Describe(buffer.dtype).bytes);
    return ExpectNeighbours(Decode(all), other.Decode(all));
  }
  v1::ViewRef ref;
  ref.set_cache(id);
  for (uint64_t slot = 0; slot < view.pages() * view.page_rows(); ++slot) {
    if (Raw(ref, slot) == other.Raw(ref, slot)) continue;
    ASSERT_NO_FATAL_FAILURE(ExpectNeighbours(Decode(ref, slot), other.Decode(ref, slot)))
        << "slot " << slot;
  }
}

void Sandbox::ExpectSameAs(Sandbox& other, bool exactly) {
  ASSERT_EQ(faults(), other.faults());
  ASSERT_EQ(buffers_.size(), other.buffers_.size());
  for (uint64_t id = 0; id < buffers_.size(); ++id) {
    if (std::memcmp(Memory(id).data(), other.Memory(id).data(), Memory(id).size()) == 0) continue;
    if (!exactly && buffers_[id].holds_stamps) continue;  // A last place changes a fingerprint.
    SCOPED_TRACE(
        absl::StrCat("buffer ", id, " of ", buffers_.size(), ", ", Memory(id).size(), " bytes"));
    ASSERT_FALSE(exactly) << "differs from byte "
                          << std::ranges::mismatch(Memory(id), other.Memory(id)).in1 -
                                 Memory(id).begin();
    ASSERT_NO_FATAL_FAILURE(ExpectRoundingOnly(id, other));
  }
}

void DeviceTest::SetUp() {
  if (GetParam() == "cuda" && !HasGpu()) GTEST_SKIP() << "There is no GPU.";
}

void DeviceTest::RunScenario(const std::function<void(Sandbox&)>& scenario, Agreement agreement,
                             int seeds) {
  const bool cuda = GetParam() == "cuda";
  // Only the GPU has kernels for each size, and for the usual settings.
  const int general = cuda ? seeds + 2 : seeds, all = cuda ? general + seeds + 2 : general;
  for (int seed = 0; seed < all && !HasFailure(); ++seed) {
    SCOPED_TRACE(absl::StrCat("seed ", seed));
    const bool usual = seed >= general;
    const Sandbox::Options options = {.strided = !usual && seed % 2 == 1,
                                      .wild = seed % 4 == 3,
                                      .large = cuda && seed >= (usual ? all : general) - 2,
                                      .usual = usual};
    Sandbox first(GetParam(), seed, options), again(GetParam(), seed, options);
    scenario(first);
    if (!options.wild) {
      EXPECT_EQ(first.faults(), Faults{});
    }
    scenario(again);
    first.ExpectSameAs(again, true);
    if (!cuda) continue;
    Sandbox plain("cpu", seed, options);
    scenario(plain);
    first.ExpectSameAs(plain, agreement == kExact);
  }
}

}  // namespace attnprep::tests
