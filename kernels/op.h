// Every kernel's parameters. A new kernel adds its struct to Op, a Run overload in cpu/, and a
// Launch overload in cuda/.
#ifndef ATTNPREP_KERNELS_OP_H_
#define ATTNPREP_KERNELS_OP_H_

#include <variant>
#include <vector>

#include "kernels/attention_inputs.h"
#include "kernels/batch.h"
#include "kernels/compress.h"
#include "kernels/end_step.h"
#include "kernels/gather.h"
#include "kernels/index_maps.h"
#include "kernels/indexer.h"
#include "kernels/pack_pages.h"
#include "kernels/rope_table.h"
#include "kernels/step.h"

namespace attnprep::kernels {

// Never empty of work: an operation on an empty batch makes no Op.
using Op = std::variant<QNormRopeKvInsert, RmsNorm, MlaInsert, RotateQuery, PackQuery, IndexQuery,
                        IndexKeyInsert, ClearIndices, Compress, PoolIndexKeys, IndexMap,
                        CompressedSlots, MaskEmptyRows, GatherKv, GatherIndexKeys, MoveRows,
                        BuildRopeTable, DropPadding, CheckChunk, BeginStep, EndStep, PackPages>;

struct OpList {
  // Groups run in order. The operations of one group may run in any order, or at once.
  std::vector<std::vector<Op>> groups;
};

}  // namespace attnprep::kernels

#endif  // ATTNPREP_KERNELS_OP_H_
