#include "kernels/program.h"

#include <atomic>

#include "kernels/ops/all.h"

namespace attnprep::kernels {

void RunOnCpu(const Program& program, const Context& context, const CompletionFlag& flag) {
  const auto run = [&](const auto& p) {
    cpu::Run(p, context);
    Conclude(p, context);
  };
  for (const std::vector<Op>& group : program->groups) {
    for (const Op& op : group) std::visit(run, op);
  }
  if (!flag.word) return;
  const uint32_t value = flag.source ? __atomic_load_n(flag.source, __ATOMIC_ACQUIRE) : flag.value;
  std::atomic_ref(*flag.word).store(value);
}

}  // namespace attnprep::kernels
