// What a Client returns. Each handle gives its ids back when it is destroyed, and keeps the
// connection open until then.
#ifndef ATTNPREP_CLIENT_CPP_HANDLES_H_
#define ATTNPREP_CLIENT_CPP_HANDLES_H_

#include <cstddef>
#include <cstdint>
#include <memory>
#include <span>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "absl/container/inlined_vector.h"
#include "absl/status/statusor.h"
#include "absl/types/span.h"
#include "attnprep/v1/service.pb.h"
#include "runtime/device.h"
#include "runtime/tensor.h"

namespace attnprep {

class Client;
class Connection;

// Memory that this process and the service both reach. Copies share it. Calls in flight keep the
// service's side alive, but this process's streams must be done with it before the last copy goes.
class Region {
 public:
  Region() = default;

  uint64_t id() const { return id_; }
  std::byte* data() const { return bytes_.data(); }
  uint64_t size() const { return bytes_.size(); }

  // A dense tensor in it. Set `strides` afterwards for another.
  v1::Tensor Tensor(v1::DataType dtype, absl::Span<const int64_t> shape,
                    uint64_t offset = 0) const {
    return runtime::DenseTensor(id_, offset, dtype, shape);
  }
  v1::Tensor TensorAt(const void* first, v1::DataType dtype,
                      absl::Span<const int64_t> shape) const {
    return Tensor(dtype, shape, static_cast<const std::byte*>(first) - data());
  }

 private:
  friend class Client;

  uint64_t id_ = 0;
  std::span<std::byte> bytes_;
  std::shared_ptr<void> owner_;
};

// An open cache, mapped into this process. Copies share it.
class Cache {
 public:
  Cache() = default;

  const Region& slab() const { return slab_; }
  const v1::CacheInfo& info() const { return cache_->info(); }
  const v1::Cache& proto() const { return *cache_; }

  // For operations.
  v1::ViewRef View(std::string_view name) const;
  // A RoPE table or a weight.
  absl::StatusOr<v1::Tensor> Tensor(std::string_view name) const;
  // All pages of a view, for attention.
  absl::StatusOr<std::span<std::byte>> Pages(std::string_view view) const;

 private:
  friend class Client;

  Region slab_;
  std::shared_ptr<const v1::Cache> cache_;
};

// A call's leased outputs. Destroy it as soon as their readers are enqueued: the memory is reused
// only after every stream given to WaitOn has come that far. Those streams must outlive it.
class Results {
 public:
  Results(Results&&) = default;
  Results& operator=(Results other) noexcept;
  ~Results();

  // Makes `stream` wait for the call, and notes that it reads the outputs.
  absl::Status WaitOn(CUstream_st* stream);

  // The output `name` of operation `op`, or null if it was not leased.
  const v1::Output* Find(uint32_t op, std::string_view name) const;
  std::byte* data(uint32_t op, std::string_view name) const;
  const v1::RunResponse& response() const { return response_; }

 private:
  friend class Client;
  Results(std::shared_ptr<Connection> connection, v1::RunResponse response)
      : connection_(std::move(connection)), response_(std::move(response)) {}

  std::shared_ptr<Connection> connection_;  // Null once moved from.
  v1::RunResponse response_;
  absl::InlinedVector<CUstream_st*, 2> readers_;
};

// The output `name` of operation `op`, or null.
const v1::Output* FindOutput(const google::protobuf::RepeatedPtrField<v1::Output>& outputs,
                             uint32_t op, std::string_view name);

// A small input that travels in the request. By default it is a vector.
template <typename T>
v1::Tensor InlineTensor(v1::DataType dtype, const std::vector<T>& values,
                        absl::Span<const int64_t> shape = {}) {
  const int64_t size = std::ssize(values);
  v1::Tensor tensor =
      runtime::DenseTensor(0, 0, dtype, shape.empty() ? absl::Span(&size, 1) : shape);
  tensor.set_data(std::string_view(reinterpret_cast<const char*>(values.data()), size * sizeof(T)));
  return tensor;
}

}  // namespace attnprep

#endif  // ATTNPREP_CLIENT_CPP_HANDLES_H_
