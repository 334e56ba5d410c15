// Random inputs on the GPU for the kernel benchmarks.
#ifndef ATTNPREP_BENCH_KERNELS_INPUTS_H_
#define ATTNPREP_BENCH_KERNELS_INPUTS_H_

#include <cuda_runtime_api.h>

#include <deque>
#include <random>
#include <span>
#include <utility>
#include <vector>

#include "runtime/ops/compile.h"

namespace attnprep::bench {

// Hands out one block of device memory from front to back; it is region 0 and every view's slab.
// It dies when the block is used up. Filling is enqueued on the legacy default stream.
class Inputs : public runtime::Resolver {
 public:
  // Tokens of context that positions and indices range over.
  static constexpr int kContext = 128 * 1024;

  explicit Inputs(std::span<std::byte> memory) : memory_(memory) {}

  std::byte* Take(uint64_t bytes);
  uint64_t used() const { return used_; }
  std::mt19937& random() { return random_; }

  // bf16 or fp32.
  v1::Tensor Normal(v1::DataType dtype, const std::vector<int64_t>& shape);
  // fp32, from 1 to 1 + 2^-6.
  v1::Tensor NearOne(const std::vector<int64_t>& shape);
  v1::Tensor Below(uint32_t bound, const std::vector<int64_t>& shape);
  // Notes that the kernel before writes `tensor`, which is dense.
  v1::Tensor Produced(v1::Tensor tensor);
  v1::Tensor Activation(v1::DataType dtype, const std::vector<int64_t>& shape) {
    return Produced(Normal(dtype, shape));
  }
  // Those noted since the last call.
  std::vector<std::span<std::byte>> TakeProduced() { return std::exchange(produced_, {}); }
  v1::Tensor Int32s(const std::vector<int32_t>& values, std::vector<int64_t> shape = {});
  v1::Tensor Int64s(const std::vector<int64_t>& values);
  // One table for all sets of inputs, as a model has one for all layers.
  v1::Tensor RopeTable();
  // State is filled with normal values, the other formats with small bytes.
  v1::ViewRef AddView(v1::PageFormat format, int page_rows, int64_t pages, int width = 0,
                      bool hadamard = false);
  // A view that no kernel reads or writes.
  v1::ViewRef AddGeometry(v1::PageFormat format, int page_rows, int64_t pages, int width = 0,
                          bool hadamard = false);

  absl::StatusOr<std::span<std::byte>> Region(uint64_t) override { return memory_; }
  absl::StatusOr<BoundView> View(const v1::ViewRef& ref) override;
  absl::StatusOr<std::byte*> Upload(std::string_view data) override;
  absl::StatusOr<Allocation> Lease(uint64_t bytes) override;
  absl::StatusOr<std::byte*> Scratch(uint64_t bytes) override { return Take(bytes); }

 private:
  v1::Tensor Describe(std::byte* data, v1::DataType dtype, const std::vector<int64_t>& shape) const;

  std::span<std::byte> memory_;
  uint64_t used_ = 0;
  std::mt19937 random_{1};
  std::deque<v1::View> views_;    // A ViewRef's `cache` is its place here.
  std::deque<uint64_t*> stamps_;  // Likewise. Null but for state.
  v1::Tensor rope_table_;
  std::vector<std::span<std::byte>> produced_;
};

}  // namespace attnprep::bench

#endif  // ATTNPREP_BENCH_KERNELS_INPUTS_H_
