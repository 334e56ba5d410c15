// The small types that operations' parameters are made of. They own nothing.
#ifndef ATTNPREP_KERNELS_COMMON_ARGUMENTS_H_
#define ATTNPREP_KERNELS_COMMON_ARGUMENTS_H_

#include <bit>
#include <cstddef>
#include <cstdint>
#include <type_traits>

#include "kernels/common/context.h"
#include "kernels/common/host_device.h"
#include "kernels/common/numbers.h"

namespace attnprep::kernels {

inline constexpr int kKvWidth = 512;     // A KV row, a latent or a query head.
inline constexpr int kRopeWidth = 64;    // The rotated part of one.
inline constexpr int kIndexWidth = 128;  // An index key or index query head.

ATTNPREP_HD constexpr int64_t CeilDiv(int64_t n, int64_t d) { return (n + d - 1) / d; }
ATTNPREP_HD constexpr int64_t RoundUp(int64_t n, int64_t d) { return CeilDiv(n, d) * d; }
template <typename T>
ATTNPREP_HD constexpr T Min(T a, T b) {
  return a < b ? a : b;
}

// Divides numbers below 2^31 by a constant with one multiplication.
class Divisor {
 public:
  Divisor() = default;
  explicit Divisor(uint32_t value)
      : value_(value),
        shift_(std::bit_width(value - 1)),
        multiplier_(CeilDiv(int64_t{kPowerOfTwo} << shift_, value)) {}

  bool operator==(const Divisor&) const = default;

  ATTNPREP_HD uint32_t value() const { return value_; }
  ATTNPREP_HD uint32_t Quotient(uint32_t n) const {
    return static_cast<uint32_t>(uint64_t{2 * n} * multiplier_ >> 32) >> shift_;
  }
  ATTNPREP_HD uint32_t Remainder(uint32_t n) const { return n - Quotient(n) * value_; }

  // For kernels/cuda/specialized.cuh. Such a division is a shift.
  template <typename Assumptions>
  ATTNPREP_HD void IsPowerOfTwo(Assumptions& assumptions) {
    assumptions.Is(multiplier_, kPowerOfTwo);
  }

 private:
  static constexpr uint32_t kPowerOfTwo = 1u << 31;

  uint32_t value_ = 1;
  uint32_t shift_ = 0;
  uint32_t multiplier_ = kPowerOfTwo;
};

// Strides are bytes in 32 bits and offsets have 64, which is one instruction on the GPU.
inline constexpr int64_t kMaxStride = UINT32_MAX;
template <typename T>
ATTNPREP_HD T* Advanced(T* pointer, uint32_t steps, uint32_t stride) {
  using Byte = std::conditional_t<std::is_const_v<T>, const std::byte, std::byte>;
  return reinterpret_cast<T*>(reinterpret_cast<Byte*>(pointer) + uint64_t{steps} * stride);
}

template <typename T>
struct Vector {
  T* data = nullptr;
  int32_t size = 0;
  uint32_t stride = sizeof(T);

  ATTNPREP_HD T& operator[](int32_t i) const { return *Advanced(data, i, stride); }
  // Element `i`, which is not negative, or `otherwise` if the vector is absent or too short.
  ATTNPREP_HD T Or(int32_t i, T otherwise) const { return i < size ? (*this)[i] : otherwise; }
};

using Int32s = Vector<const int32_t>;
using Int64s = Vector<const int64_t>;

// Tells tokens from padding, by a flag or by the sign of a slot. Without either, all are tokens.
struct Liveness {
  Vector<const uint8_t> flags;
  Int64s slots;
  bool by_slots = false;

  ATTNPREP_HD bool operator()(int32_t t) const {
    return (slots.Or(t, by_slots ? -1 : 0) >= 0) & (flags.Or(t, 1) != 0);
  }
};

// Dense rows along up to two strided axes.
struct Rows {
  std::byte* data = nullptr;
  uint32_t strides[2] = {};

  template <typename T = std::byte>
  ATTNPREP_HD T* At(int32_t i, int32_t j = 0) const {
    return reinterpret_cast<T*>(Advanced(Advanced(data, i, strides[0]), j, strides[1]));
  }
};

// The unit in which whole pages are moved.
struct alignas(16) PageVector {
  uint32_t words[4];
};

// A dense vector of fp32 or bf16.
struct Floats {
  const std::byte* data = nullptr;
  bool bf16 = false;

  ATTNPREP_HD float operator[](int i) const {
    return bf16 ? FromBf16(reinterpret_cast<const uint16_t*>(data)[i])
                : reinterpret_cast<const float*>(data)[i];
  }
};

struct Norm {
  Floats weight;  // Absent for no norm.
  Floats bias;    // A LayerNorm has one, and an RMSNorm none.
  float eps = 0;
};

enum class Rotation : uint8_t { kNone, kLastAdjacent, kFirstSplit, kFirstAdjacent };

struct RopeTable {
  const std::byte* data = nullptr;  // Absent for no rotation.
  uint32_t stride = 0;
  uint32_t positions = 1;  // Without a table there are no positions either, and all read as 0.
  bool bf16 = false;

  ATTNPREP_HD bool Covers(int64_t position) const {
    return static_cast<uint64_t>(position) < positions;
  }
  // 32 cosines, then 32 sines.
  ATTNPREP_HD Floats At(int64_t position) const { return {Advanced(data, position, stride), bf16}; }
};

// Turns the pair (a, b). The fused forms are the reference engine's.
ATTNPREP_HD void RotatePair(float& a, float& b, float cos, float sin) {
  const float turned = fmaf(a, cos, -(b * sin));
  b = fmaf(b, cos, a * sin);
  a = turned;
}

inline constexpr float kHadamardGain = 0x1.6a09e6p-4f;  // 128^-1/2

}  // namespace attnprep::kernels

#endif  // ATTNPREP_KERNELS_COMMON_ARGUMENTS_H_
