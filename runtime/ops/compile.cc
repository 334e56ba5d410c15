#include "runtime/ops/compile.h"

#include "runtime/ops/signatures.h"

namespace attnprep::runtime {
namespace {

void CheckOperation(const v1::Operation& op, Checker& c) {
  switch (op.kind_case()) {
    case v1::Operation::kQnormRopeKvInsert:
      return Check(op.qnorm_rope_kv_insert(), c);
    case v1::Operation::kMlaInsert:
      return Check(op.mla_insert(), c);
    case v1::Operation::kPackQuery:
      return Check(op.pack_query(), c);
    case v1::Operation::kIndexQuery:
      return Check(op.index_query(), c);
    case v1::Operation::kIndexKeyInsert:
      return Check(op.index_key_insert(), c);
    case v1::Operation::kGatherIndexKeys:
      return Check(op.gather_index_keys(), c);
    case v1::Operation::kMoveRows:
      return Check(op.move_rows(), c);
    case v1::Operation::kCompress:
      return Check(op.compress(), c);
    case v1::Operation::kPoolIndexKeys:
      return Check(op.pool_index_keys(), c);
    case v1::Operation::kGlobalTopk:
      return Check(op.global_topk(), c);
    case v1::Operation::kRemapIndices:
      return Check(op.remap_indices(), c);
    case v1::Operation::kMaskEmptyRows:
      return Check(op.mask_empty_rows(), c);
    case v1::Operation::kWindowIndices:
      return Check(op.window_indices(), c);
    case v1::Operation::kCompressedIndices:
      return Check(op.compressed_indices(), c);
    case v1::Operation::kCombineTopkWindow:
      return Check(op.combine_topk_window(), c);
    case v1::Operation::kCompressedSlots:
      return Check(op.compressed_slots(), c);
    case v1::Operation::kExpandPools:
      return Check(op.expand_pools(), c);
    case v1::Operation::kGatherPadded:
      return Check(op.gather_padded(), c);
    case v1::Operation::kGatherPacked:
      return Check(op.gather_packed(), c);
    case v1::Operation::kBuildRopeTable:
      return Check(op.build_rope_table(), c);
    case v1::Operation::kBeginStep:
      return Check(op.begin_step(), c);
    case v1::Operation::kEndStep:
      return Check(op.end_step(), c);
    case v1::Operation::kRmsNorm:
      return Check(op.rms_norm(), c);
    case v1::Operation::kRotateQuery:
      return Check(op.rotate_query(), c);
    case v1::Operation::kClearIndices:
      return Check(op.clear_indices(), c);
    case v1::Operation::kDropPadding:
      return Check(op.drop_padding(), c);
    case v1::Operation::kCheckChunk:
      return Check(op.check_chunk(), c);
    default:
      c.Require(false, "kind", "is not set, or is newer than this service");
  }
}

}  // namespace

absl::StatusOr<Compiled> Compile(const google::protobuf::RepeatedPtrField<v1::Operation>& ops,
                                 Resolver& resolver) {
  Checker checker(resolver);
  for (const v1::Operation& op : ops) {
    CheckOperation(op, checker);
    if (!checker.ok()) break;
    checker.EndOperation();
  }
  return std::move(checker).Finish();
}

}  // namespace attnprep::runtime
