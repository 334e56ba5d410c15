#include <algorithm>

#include "kernels/ops/pack_pages/op.h"

namespace attnprep::kernels::cpu {

void Run(const PackPages& p, const Context&) {
  for (uint64_t index = p.begin; index < p.end;) {
    const PackPages::Run& run = *p.Find(index);
    uint64_t sum = 0;
    for (; index < std::min(run.end, p.end); ++index) sum += p.Move(run, index);
    p.checksums[run.checksum] += sum;
  }
}

}  // namespace attnprep::kernels::cpu
