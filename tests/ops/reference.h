// The operations' formulas in float64, and the formats' definitions. None of it uses kernels/.
#ifndef ATTNPREP_TESTS_OPS_REFERENCE_H_
#define ATTNPREP_TESTS_OPS_REFERENCE_H_

#include <cstdint>
#include <span>
#include <vector>

#include "attnprep/v1/view.pb.h"

namespace attnprep::tests {

using Reals = std::vector<double>;

// The value of a floating-point code, and the code nearest to a value, ties to even.
double ValueOf(v1::DataType dtype, uint32_t code);
uint32_t CodeOf(v1::DataType dtype, double value);
Reals Rounded(Reals x, v1::DataType dtype = v1::DATA_TYPE_BFLOAT16);
double ValueOfE2m1(int code);

Reals Slice(const Reals& x, int64_t row, int64_t width);
Reals Joined(Reals a, const Reals& b);
Reals Times(Reals x, double gain);
Reals RmsNorm(Reals x, double eps, const Reals& weight = {});
Reals LayerNorm(Reals x, double eps, const Reals& weight, const Reals& bias);
// Turns the 64 values from `first` on. `angles` is a row of a RoPE table.
Reals Rope(Reals x, const Reals& angles, int first, bool split = false);
Reals Hadamard(const Reals& x);

// Stored values, each with the most that its format can have rounded away.
struct Decoded {
  Reals values;
  Reals errors;

  void Add(v1::DataType dtype, uint32_t code, double scale = 1);
  void AddE2m1(int code, double scale);
  void AddMxfp4(const uint8_t* values, const uint8_t* scales);
};

// Where a slot's bytes are in the slab.
struct RowBytes {
  uint64_t values_at, values;
  uint64_t scales_at, scales;
};
RowBytes Locate(const v1::View& view, int64_t slot);

Decoded DecodeRow(const v1::View& view, std::span<const uint8_t> slab, int64_t slot);

// Fails the test unless `got` is `want`, rounded. `slack` allows for roundings on the way.
void ExpectNear(const Decoded& got, const Reals& want, double slack = 1e-5);

}  // namespace attnprep::tests

#endif  // ATTNPREP_TESTS_OPS_REFERENCE_H_
