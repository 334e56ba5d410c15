#include "kernels/program.h"

#include <atomic>
#include <ranges>

#include "kernels/ops/all.h"

namespace attnprep::kernels {

void RunOnCpu(const Program& program, const Context& context, const CompletionFlag& flag) {
  const auto run = [&](const auto& p) {
    cpu::Run(p, context);
    Conclude(p, context);
  };
  for (const std::vector<Op>& group : program->groups) {
    // Backwards, so that operations which must not share a group give wrong results here too.
    for (const Op& op : std::views::reverse(group)) std::visit(run, op);
  }
  if (!flag.word) return;
  const uint32_t value = flag.source ? __atomic_load_n(flag.source, __ATOMIC_ACQUIRE) : flag.value;
  std::atomic_ref(*flag.word).store(value);
}

}  // namespace attnprep::kernels
