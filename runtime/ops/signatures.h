// Each operation's signature: checks its message and emits its kernels.
#ifndef ATTNPREP_RUNTIME_OPS_SIGNATURES_H_
#define ATTNPREP_RUNTIME_OPS_SIGNATURES_H_

#include "attnprep/v1/operations.pb.h"
#include "runtime/ops/checker.h"

namespace attnprep::runtime {

void Check(const v1::QNormRopeKvInsert& op, Checker& c);
void Check(const v1::RmsNorm& op, Checker& c);
void Check(const v1::MlaInsert& op, Checker& c);
void Check(const v1::RotateQuery& op, Checker& c);
void Check(const v1::PackQuery& op, Checker& c);
void Check(const v1::IndexQuery& op, Checker& c);
void Check(const v1::IndexKeyInsert& op, Checker& c);
void Check(const v1::ClearIndices& op, Checker& c);
void Check(const v1::GatherIndexKeys& op, Checker& c);
void Check(const v1::MoveRows& op, Checker& c);
void Check(const v1::Compress& op, Checker& c);
void Check(const v1::PoolIndexKeys& op, Checker& c);
void Check(const v1::GlobalTopK& op, Checker& c);
void Check(const v1::RemapIndices& op, Checker& c);
void Check(const v1::MaskEmptyRows& op, Checker& c);
void Check(const v1::WindowIndices& op, Checker& c);
void Check(const v1::CompressedIndices& op, Checker& c);
void Check(const v1::CombineTopKWindow& op, Checker& c);
void Check(const v1::CompressedSlots& op, Checker& c);
void Check(const v1::ExpandPools& op, Checker& c);
void Check(const v1::GatherPadded& op, Checker& c);
void Check(const v1::GatherPacked& op, Checker& c);
void Check(const v1::BuildRopeTable& op, Checker& c);
void Check(const v1::DropPadding& op, Checker& c);
void Check(const v1::CheckChunk& op, Checker& c);
void Check(const v1::BeginStep& op, Checker& c);
void Check(const v1::EndStep& op, Checker& c);

}  // namespace attnprep::runtime

#endif  // ATTNPREP_RUNTIME_OPS_SIGNATURES_H_
