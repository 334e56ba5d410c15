// Runs operations in this process, on either device, on memory that the test can read.
#ifndef ATTNPREP_TESTS_OPS_SANDBOX_H_
#define ATTNPREP_TESTS_OPS_SANDBOX_H_

#include <cstdlib>
#include <deque>
#include <functional>
#include <map>
#include <memory>
#include <random>
#include <set>
#include <string>

#include "bench/kernels/make_op.h"
#include "gmock/gmock.h"
#include "gtest/gtest.h"
#include "runtime/ops/compile.h"
#include "tests/ops/reference.h"

namespace attnprep::tests {

using bench::MakeOp;
using bench::Ops;
using Settings = std::vector<bench::Setting>;
using Shape = std::vector<int64_t>;
using Ints = std::vector<int64_t>;
using Bytes = std::vector<uint8_t>;
using Faults = std::map<std::string, uint64_t>;
using Outputs = std::map<std::string, v1::Tensor>;
using enum v1::PageFormat;

inline constexpr v1::DataType kBf16 = v1::DATA_TYPE_BFLOAT16, kFp16 = v1::DATA_TYPE_FLOAT16,
                              kFp32 = v1::DATA_TYPE_FLOAT32, kFp8 = v1::DATA_TYPE_FLOAT8_E4M3,
                              kInt32 = v1::DATA_TYPE_INT32, kInt64 = v1::DATA_TYPE_INT64,
                              kBool = v1::DATA_TYPE_BOOL;

// Every tensor ends where its allocation does, so that sanitizers see a read past it. Memory that
// no value was given for holds kPoison, which is NaN in every float format.
//
// On CUDA, inputs arrive only after the first kernel has started: until it has waited for the one
// before, it sees poison, and integers of which some are wrong. Results are read by a kernel that
// starts as early as it is let, and does not wait.
class Sandbox : public runtime::Resolver {
 public:
  static constexpr uint8_t kPoison = 0xFF;

  struct Options {
    bool strided = false;  // Tensors get gaps between rows, and views between pages.
    bool wild = false;     // Some integers of every input are replaced by ones far out of range.
    bool large = false;    // Scenarios choose sizes that take the kernels for prefill.
    bool usual = false;    // Scenarios choose the settings for which kernels are specialized.
  };

  explicit Sandbox(const std::string& device) : Sandbox(device, 1, {}) {}
  Sandbox(const std::string& device, int seed, Options options);

  const Options& options() const { return options_; }
  int Between(int low, int high) { return low + random_() % (high - low + 1); }
  bool Coin() { return Between(0, 1); }
  template <typename T>
  T OneOf(std::initializer_list<T> choices) {
    return choices.begin()[Between(0, choices.size() - 1)];
  }
  // The first choice is the usual one.
  template <typename T>
  T UsualOr(std::initializer_list<T> choices) {
    return options_.usual ? *choices.begin() : OneOf(choices);
  }
  // `n` numbers from `low` to `high`; or `n` distinct ones below `bound`.
  Ints Draw(int64_t n, int low, int high);
  Ints Distinct(int64_t n, int64_t bound);
  // Standard normal values that are exact in `dtype`.
  Reals Normals(int64_t n, v1::DataType dtype = kBf16);

  v1::Tensor Floats(v1::DataType dtype, const Shape& shape, const Reals& values,
                    bool dense = false);
  // A selection reads whole aligned groups of 16 bytes, so this allocation ends with one.
  v1::Tensor Scores(v1::DataType dtype, const Shape& shape, const Reals& values);
  v1::Tensor Integers(v1::DataType dtype, const Ints& values, Shape shape = {});
  v1::Tensor Poisoned(v1::DataType dtype, const Shape& shape, bool dense = false);
  // Cosines and sines of random angles.
  v1::Tensor RopeTable(int positions, v1::DataType dtype = kFp32);
  // In a slab of its own. `more` is View's fields in text format.
  v1::ViewRef AddView(v1::PageFormat format, int page_rows, int64_t pages,
                      const std::string& more = "");

  absl::StatusOr<Outputs> TryRun(const Ops& ops);
  // These throw on an error, which fails the test. They return the leased outputs.
  Outputs Run(const Ops& ops) { return TryRun(ops).value(); }
  Outputs Run(std::string_view kind, const Settings& settings) {
    return Run({MakeOp(kind, settings)});
  }
  void Abort();

  Bytes Raw(const v1::Tensor& tensor);
  Ints Integers(const v1::Tensor& tensor);
  Decoded Decode(const v1::Tensor& tensor);
  Decoded Decode(const v1::ViewRef& view, int64_t slot);
  // A row's values, then its separate scales.
  Bytes Raw(const v1::ViewRef& view, int64_t slot);
  const v1::View& Geometry(const v1::ViewRef& view) const { return buffers_[view.cache()].view; }
  std::span<uint8_t> Memory(uint64_t region) { return buffers_[region].bytes(); }
  // Those that are not 0.
  Faults faults();

  // Fails the test if a byte of the view's slab outside `slots` is not poison.
  void ExpectOnlyWritten(const v1::ViewRef& view, const Ints& slots);
  // Fails the test unless all memory is the same, or if not `exactly`, the same but for rounding.
  void ExpectSameAs(Sandbox& other, bool exactly);

  absl::StatusOr<std::span<std::byte>> Region(uint64_t id) override;
  absl::StatusOr<BoundView> View(const v1::ViewRef& ref) override;
  absl::StatusOr<std::byte*> Upload(std::string_view data) override;
  absl::StatusOr<Allocation> Lease(uint64_t bytes) override;
  absl::StatusOr<std::byte*> Scratch(uint64_t bytes) override { return Lease(bytes)->data; }

 private:
  using CudaMemory = std::shared_ptr<void>;

  struct Buffer {
    std::unique_ptr<uint8_t, decltype(&std::free)> host{nullptr, std::free};
    uint64_t size = 0;
    CudaMemory device;
    v1::DataType dtype = v1::DATA_TYPE_UINT8;
    v1::View view;
    uint64_t stamps = 0;  // The buffer that holds those of a view of state.
    bool holds_stamps = false;

    std::span<uint8_t> bytes() const { return {host.get(), size}; }
  };

  static CudaMemory AllocateOnCuda(uint64_t bytes);
  void RunOnCuda(const kernels::Program& program, const kernels::Context& context);
  Bytes OutOfDate(uint64_t id, int one_in);
  uint64_t AddBuffer(uint64_t bytes, uint8_t fill = kPoison);
  void ForEachElement(const v1::Tensor& tensor,
                      const std::function<void(int64_t, uint8_t*, int)>& visit);
  void ExpectRoundingOnly(uint64_t id, Sandbox& other);

  bool cuda_;
  Options options_;
  std::mt19937 random_;
  std::deque<Buffer> buffers_;
  std::set<uint64_t> in_use_;  // By the current run.
  uint64_t counters_;
  uint64_t abort_;
};

// A suite whose tests run on both devices. Instantiate it with ON_BOTH_DEVICES.
class DeviceTest : public testing::TestWithParam<std::string> {
 protected:
  enum Agreement : uint8_t { kExact, kRounding };

  static bool HasGpu();
  void SetUp() override;

  // Runs `scenario` with several seeds, twice each: the two runs must give the same bytes, and
  // CUDA's must agree with the CPU's. A scenario checks its formula unless its inputs are wild.
  void RunScenario(const std::function<void(Sandbox&)>& scenario, Agreement agreement,
                   int seeds = 8);
};

#define ON_BOTH_DEVICES(suite)                                      \
  INSTANTIATE_TEST_SUITE_P(, suite, testing::Values("cpu", "cuda"), \
                           [](const auto& test) { return test.param; })

}  // namespace attnprep::tests

#endif  // ATTNPREP_TESTS_OPS_SANDBOX_H_
