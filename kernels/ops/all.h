// The one list of operations.
#ifndef ATTNPREP_KERNELS_OPS_ALL_H_
#define ATTNPREP_KERNELS_OPS_ALL_H_

#include <variant>
#include <vector>

#include "kernels/ops/begin_step/op.h"
#include "kernels/ops/block_window/op.h"
#include "kernels/ops/build_rope_table/op.h"
#include "kernels/ops/check_chunk/op.h"
#include "kernels/ops/clear_indices/op.h"
#include "kernels/ops/compress/op.h"
#include "kernels/ops/compress_latent/op.h"
#include "kernels/ops/compressed_slots/op.h"
#include "kernels/ops/concat_keys/op.h"
#include "kernels/ops/drop_padding/op.h"
#include "kernels/ops/end_step/op.h"
#include "kernels/ops/gather/op.h"
#include "kernels/ops/index_key_insert/op.h"
#include "kernels/ops/index_map/op.h"
#include "kernels/ops/index_query/op.h"
#include "kernels/ops/mask_empty_rows/op.h"
#include "kernels/ops/merge_top_k/op.h"
#include "kernels/ops/mla_insert/op.h"
#include "kernels/ops/move_rows/op.h"
#include "kernels/ops/pack_pages/op.h"
#include "kernels/ops/pack_query/op.h"
#include "kernels/ops/pool_index_keys/op.h"
#include "kernels/ops/qnorm_rope_kv_insert/op.h"
#include "kernels/ops/rms_norm/op.h"
#include "kernels/ops/rotate_query/op.h"
#include "kernels/ops/select_top_k/op.h"
#include "kernels/ops/share_top_k/op.h"
#include "kernels/ops/unrotate_output/op.h"

namespace attnprep::kernels {

// Never empty of work: an operation on an empty batch makes no Op.
using Op =
    std::variant<QNormRopeKvInsert, RmsNorm, MlaInsert, RotateQuery, PackQuery, IndexQuery,
                 IndexKeyInsert, ClearIndices, Compress, PoolIndexKeys, IndexMap, CompressedSlots,
                 MaskEmptyRows, GatherKv, GatherIndexKeys, MoveRows, BuildRopeTable, DropPadding,
                 CheckChunk, BeginStep, EndStep, PackPages, SelectTopK, UnrotateOutput, BlockWindow,
                 ConcatKeys, CompressLatent, ShareTopK, MergeTopK>;

struct OpList {
  // Groups run in order. The operations of one group may run in any order, or at once.
  std::vector<std::vector<Op>> groups;
};

}  // namespace attnprep::kernels

#endif  // ATTNPREP_KERNELS_OPS_ALL_H_
