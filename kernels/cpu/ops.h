// The plain version of every operation.
#ifndef ATTNPREP_KERNELS_CPU_OPS_H_
#define ATTNPREP_KERNELS_CPU_OPS_H_

#include "kernels/op.h"

namespace attnprep::kernels::cpu {

void Run(const QNormRopeKvInsert& p, const Context& context);
void Run(const RmsNorm& p, const Context& context);
void Run(const MlaInsert& p, const Context& context);
void Run(const RotateQuery& p, const Context& context);
void Run(const PackQuery& p, const Context& context);
void Run(const IndexQuery& p, const Context& context);
void Run(const IndexKeyInsert& p, const Context& context);
void Run(const ClearIndices& p, const Context& context);
void Run(const Compress& p, const Context& context);
void Run(const PoolIndexKeys& p, const Context& context);
void Run(const IndexMap& p, const Context& context);
void Run(const CompressedSlots& p, const Context& context);
void Run(const MaskEmptyRows& p, const Context& context);
void Run(const GatherKv& p, const Context& context);
void Run(const GatherIndexKeys& p, const Context& context);
void Run(const MoveRows& p, const Context& context);
void Run(const BuildRopeTable& p, const Context& context);
void Run(const DropPadding& p, const Context& context);
void Run(const CheckChunk& p, const Context& context);
void Run(const BeginStep& p, const Context& context);
void Run(const EndStep& p, const Context& context);
void Run(const PackPages& p, const Context& context);

}  // namespace attnprep::kernels::cpu

#endif  // ATTNPREP_KERNELS_CPU_OPS_H_
