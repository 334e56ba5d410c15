// A row of values in fp32, with the steps that the CPU's operations are made of.
#ifndef ATTNPREP_KERNELS_CPU_ROW_H_
#define ATTNPREP_KERNELS_CPU_ROW_H_

#include <array>
#include <cstring>
#include <span>

#include "kernels/common/arguments.h"
#include "kernels/formats/pages.h"

namespace attnprep::kernels::cpu {

class Row {
 public:
  // Zeros.
  explicit Row(int width) : width_(width) {}

  static Row Load(const std::byte* from, int width, Half half = Half::kBf16);
  // A row of a KV format. `kv_scale` applies to plain FP8.
  static Row Decode(const Pages& pages, RowAddress from, float kv_scale);

  float& operator[](int i) { return values_[i]; }
  std::span<float> values() { return std::span(values_).first(width_); }
  std::span<const float> values() const { return std::span(values_).first(width_); }
  bool Finite() const;

  void Append(const Row& tail);
  void Multiply(float gain);
  void Divide(float divisor);
  void Round(Half half = Half::kBf16);
  // `weight` may be absent. Returns whether the sum of squares was finite.
  bool RmsNorm(float eps, const Floats& weight = {});
  void LayerNorm(const Norm& norm);
  // Does nothing without a table.
  void Rotate(const RopeTable& table, int64_t position,
              Rotation rotation = Rotation::kLastAdjacent);

  void Store(std::byte* to, Half half = Half::kBf16) const;
  void StoreE4m3(std::byte* to) const;
  // As a KV format. Groups are quantized from bf16, unless the encoding rounds once.
  void StoreKv(const Encoding& encoding, RowAddress to);
  // Rounds to bf16 unless the encoding rounds once, applies its Hadamard rotation, and quantizes.
  // If the row has one scale, `to.scales` may be null, and that is returned. Otherwise 1 is.
  float StoreIndex(const Encoding& encoding, RowAddress to);

 private:
  void Hadamard();
  float Amax(int first, int count) const;
  // Returns the last group's scale.
  template <typename F>
  float Encode(ScaleRule rule, RowAddress to) const;

  int width_;
  std::array<float, kKvWidth + kRopeWidth> values_ = {};
};

inline void CopyRow(const RowSize& size, RowAddress from, RowAddress to) {
  std::memcpy(to.values, from.values, size.values);
  std::memcpy(to.scales, from.scales, size.scales);
}

// These two count a fault, unless the token is padding.
inline bool CheckPosition(const RopeTable& rope, int64_t position, const Context& context,
                          bool live = true) {
  context.CountIf(live && !rope.Covers(position), Fault::kPosition);
  return rope.Covers(position);
}

inline void CheckFinite(bool finite, const Context& context, bool live = true) {
  context.CountIf(live && !finite, Fault::kNonFinite);
}

// The rotary part of a key or query of V3.2 or GLM. Zeros if `from` is null.
inline Row RotaryPart(const std::byte* from, const RopeTable& rope, int64_t position,
                      bool round_once) {
  if (!from) return Row(kRopeWidth);
  Row row = Row::Load(from, kRopeWidth);
  row.Rotate(rope, position);
  if (!round_once) row.Round();
  return row;
}

}  // namespace attnprep::kernels::cpu

#endif  // ATTNPREP_KERNELS_CPU_ROW_H_
