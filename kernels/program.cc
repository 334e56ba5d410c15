#include "kernels/program.h"

#include <atomic>

#include "kernels/ops/all.h"

namespace attnprep::kernels {

void RunOnCpu(const Program& program, const Context& context, const Signal& signal) {
  const auto run = [&](const auto& p) {
    cpu::Run(p, context);
    Conclude(p, context);
  };
  for (const std::vector<Op>& group : program->groups) {
    for (const Op& op : group) std::visit(run, op);
  }
  if (!signal.word) return;
  const uint32_t value =
      signal.source ? __atomic_load_n(signal.source, __ATOMIC_ACQUIRE) : signal.value;
  std::atomic_ref(*signal.word).store(value);
}

}  // namespace attnprep::kernels
