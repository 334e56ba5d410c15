#include <algorithm>
#include <cmath>
#include <numbers>

#include "runtime/ops/fields.h"
#include "runtime/ops/registry.h"

namespace attnprep::runtime {
namespace {

// How far YaRN moves frequency `i` from the original (0) to the stretched one (1).
double YarnRamp(const v1::RopeSpec& spec, int i) {
  const v1::Yarn& yarn = spec.yarn();
  const auto pair_that_turns = [&](double times) {
    return kernels::BuildRopeTable::kPairs *
           std::log(yarn.original_max_positions() / (2 * std::numbers::pi * times)) /
           std::log(spec.base());
  };
  const double fast = pair_that_turns(yarn.beta_fast() ? yarn.beta_fast() : 32);
  const double slow = pair_that_turns(yarn.beta_slow() ? yarn.beta_slow() : 1);
  const double low = std::max(yarn.exact_ramp() ? fast : std::floor(fast), 0.0);
  double high = std::min(yarn.exact_ramp() ? slow : std::ceil(slow), kRopeWidth - 1.0);
  if (high == low) high += 0.001;
  return std::clamp((i - low) / (high - low), 0.0, 1.0);
}

// 1 if it is not set.
double OptionalFactor(Checker& c, Field field, double value) {
  c.Require(value == 0 || (value > 1e-9 && value < 1e9), field,
            "is %g, but must be from 1e-9 to 1e9", value);
  return value != 0 ? value : 1;
}

const bool kBuildRopeTable = RegisterCheck([](const v1::BuildRopeTable& op, Checker& c) {
  const v1::RopeSpec& spec = op.spec();
  const v1::Yarn& yarn = spec.yarn();
  kernels::BuildRopeTable p = {};
  p.positions =
      c.InRange("spec.max_positions", spec.max_positions(), 1, 1 << 24);  // Exact in fp32.
  c.Require(spec.base() > 1 && std::isfinite(spec.base()), "spec.base",
            "is %g, but must be above 1", spec.base());
  if (spec.has_yarn()) {
    c.Require(yarn.factor() >= 1 && std::isfinite(yarn.factor()), "spec.yarn.factor",
              "is %g, but must be at least 1", yarn.factor());
    c.InRange("spec.yarn.original_max_positions", yarn.original_max_positions(), 1, INT32_MAX);
    OptionalFactor(c, "spec.yarn.beta_fast", yarn.beta_fast());
    OptionalFactor(c, "spec.yarn.beta_slow", yarn.beta_slow());
  }
  p.amplitude = OptionalFactor(c, "spec.amplitude", spec.amplitude());
  const double stretch = OptionalFactor(c, "spec.linear_factor", spec.linear_factor());
  p.out = c.Out("table_out", op.table_out(), {kFp32}, {p.positions, kRopeWidth}).rows();
  if (!c.ok()) return;
  for (int i = 0; i < kernels::BuildRopeTable::kPairs; ++i) {
    const double frequency = std::pow(spec.base(), -2.0 * i / kRopeWidth) / stretch;
    p.frequencies[i] = spec.has_yarn()
                           ? std::lerp(frequency, frequency / yarn.factor(), YarnRamp(spec, i))
                           : frequency;
  }
  c.Emit(p);
});

}  // namespace
}  // namespace attnprep::runtime
