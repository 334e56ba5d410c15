// The vocabulary in which an operation states its signature.
#ifndef ATTNPREP_RUNTIME_OPS_CHECKER_H_
#define ATTNPREP_RUNTIME_OPS_CHECKER_H_

#include <array>
#include <initializer_list>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "absl/strings/str_format.h"
#include "kernels/ops/all.h"
#include "runtime/ops/access.h"
#include "runtime/ops/compile.h"

namespace attnprep::runtime {

inline constexpr int32_t kMaxTokens = 1 << 22;
inline constexpr int32_t kMaxHeads = 1 << 10;
inline constexpr int32_t kMaxRanks = 1 << 10;
inline constexpr int32_t kMaxColumns = 1 << 24;
inline constexpr int32_t kMaxRows = 1 << 30;

// A size that tensors share. The first tensor that has it decides it.
class Size {
 public:
  Size(const char* noun, int32_t limit) : noun_(noun), limit_(limit) {}
  static Size Tokens() { return {"tokens", kMaxTokens}; }
  static Size Heads() { return {"heads", kMaxHeads}; }
  static Size Requests() { return {"requests", kMaxTokens}; }

  // 0 until it is decided.
  int32_t operator*() const { return value_; }
  bool decided() const { return source_.has_value(); }

 private:
  friend class Checker;
  const char* noun_;
  int32_t limit_;
  int32_t value_ = 0;
  std::optional<Field> source_;
};

// An axis of an expected shape.
struct Axis {
  // NOLINTBEGIN(google-explicit-constructor): shapes are written as {tokens, heads, 512}.
  Axis(int64_t fixed) : fixed(fixed) {}
  Axis(Size& shared) : shared(&shared) {}
  // NOLINTEND(google-explicit-constructor)
  int64_t fixed = 0;
  Size* shared = nullptr;
};

using Shape = std::initializer_list<Axis>;
using Types = std::initializer_list<v1::DataType>;
using Formats = std::span<const kernels::PageFormat>;

// A checked tensor.
struct Bound {
  std::byte* data = nullptr;  // Null if it has no elements.
  v1::DataType dtype = v1::DATA_TYPE_UNSPECIFIED;
  int rank = 0;
  std::array<int64_t, 3> shape = {};
  std::array<int64_t, 3> strides = {};  // In bytes; 0 for an axis of size 1.

  uint32_t stride(int axis) const { return strides[axis]; }
  kernels::Rows rows() const { return {data, {stride(0), rank > 2 ? stride(1) : 0}}; }
  template <typename T>
  kernels::Vector<T> vector() const {
    return {reinterpret_cast<T*>(data), static_cast<int32_t>(shape[0]), stride(0)};
  }
};

inline bool Given(const v1::Tensor& tensor) {
  return tensor.source_case() != v1::Tensor::SOURCE_NOT_SET || tensor.shape_size() > 0 ||
         tensor.dtype() != v1::DATA_TYPE_UNSPECIFIED;
}

// The engine that has a cache open under `id`, as kernels know it. Ids count up, so engines differ.
inline uint32_t EngineOf(uint64_t id) { return 1 + id % UINT32_MAX; }

// Checks one list of operations. The first error sticks: every later call does nothing and returns
// an empty value, so a signature needs no early returns. Not thread-safe.
class Checker {
 public:
  // How a tensor's rows must be aligned.
  enum Alignment : uint8_t { kElements, kVectors /* 16 bytes */ };
  // How an operation uses a view.
  enum Use : uint8_t { kGeometry, kRead, kMove, kInsert };

  explicit Checker(Resolver& resolver) : resolver_(resolver) {}

  bool ok() const { return status_.ok(); }
  const absl::Status& status() const { return status_; }

  // Unless `condition` holds, fails with "ops[i].FIELD MESSAGE".
  template <typename... Args>
  bool Require(bool condition, Field field, const absl::FormatSpec<Args...>& message,
               const Args&... args) {
    if (!condition && ok()) Fail(field, absl::StrFormat(message, args...));
    return ok();
  }
  // A number in [low, high]; `low` after an error.
  int32_t InRange(Field field, int64_t value, int64_t low, int64_t high);
  // Decides `size` by a number, or checks that they agree.
  void Decide(Size& size, Field field, int64_t value);

  Bound In(Field field, const v1::Tensor& tensor, Types types, Shape shape,
           Alignment alignment = kVectors);
  // Leases the output if `tensor` is not given. It may be exactly the input `in_place`.
  Bound Out(Field field, const v1::Tensor& tensor, Types types, Shape shape,
            Alignment alignment = kVectors, const Bound* in_place = nullptr);
  std::byte* Scratch(Field field, const v1::Tensor& tensor, int64_t bytes);
  // `stamps` gets those of a view of state, or null.
  kernels::Pages View(Field field, const v1::ViewRef& ref, Use use,
                      Formats formats = kernels::AllFormats::kIds, uint64_t** stamps = nullptr);

  // Adds a kernel of the current operation. They run in the order of these calls.
  void Emit(const kernels::Op& op);
  void CountTokens(int64_t tokens) {
    compiled_.tokens += std::exchange(counts_tokens_, false) ? tokens : 0;
  }
  // Whether two of the views that this operation writes could overlap.
  bool ViewsShareBytes() const;

  // For Compile: ends the current operation, and the list.
  void EndOperation();
  absl::StatusOr<Compiled> Finish() &&;

 private:
  struct Named {
    int op;
    std::string_view name;
    Bound bound;
  };

  void Fail(Field field, std::string_view message);
  template <typename T>
  std::optional<T> Resolve(Field field, absl::StatusOr<T> result);
  Bound Bind(Field field, const v1::Tensor& tensor, Types types, Shape shape, Alignment alignment);
  Bound Parse(Field field, const v1::Tensor& tensor, size_t rank);
  void Locate(Field field, const v1::Tensor& tensor, Bound& bound);
  void Match(Field field, const Bound& bound, Types types, Shape shape);
  void CheckLayout(Field field, const Bound& bound, Alignment alignment);
  Bound Lease(Field field, v1::DataType dtype, Shape shape);
  void Touch(const Access& access, const Bound* in_place = nullptr);
  bool JoinSelection();

  Resolver& resolver_;
  absl::Status status_;
  int op_ = 0;
  Compiled compiled_;
  kernels::OpList list_;
  std::vector<Named> outputs_;
  std::vector<kernels::Op> emitted_;    // By the current operation.
  std::vector<Access> accesses_;        // Likewise.
  std::vector<Access> group_accesses_;  // By the last group of `list_`.
  bool counts_tokens_ = false;          // The operation inserts into a view that counts them.
  bool group_open_ = false;
};

}  // namespace attnprep::runtime

#endif  // ATTNPREP_RUNTIME_OPS_CHECKER_H_
