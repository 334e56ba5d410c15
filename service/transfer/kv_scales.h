// Plain FP8 rows mean nothing without the scale that wrote them, so it travels with them.
#ifndef ATTNPREP_SERVICE_TRANSFER_KV_SCALES_H_
#define ATTNPREP_SERVICE_TRANSFER_KV_SCALES_H_

#include <map>
#include <string>

#include "absl/status/statusor.h"
#include "attnprep/v1/transfer.pb.h"
#include "runtime/device.h"
#include "service/cache/cache.h"

namespace attnprep::service {

// By the view's name. Only those that are known.
using KvScales = std::map<std::string, float>;

// As the kernels have recorded them. Both return once the stream has done it.
absl::StatusOr<KvScales> ReadKvScales(const Cache& cache, runtime::Stream& stream);
absl::Status WriteKvScales(const Cache& cache, runtime::Stream& stream, const KvScales& scales);

void PutKvScales(const KvScales& scales, v1::ExportHeader& header);
// Clears them in `header`.
KvScales TakeKvScales(v1::ExportHeader& header);
// Whether rows of the `incoming` scales may join those of `own`.
absl::Status CheckKvScales(const KvScales& incoming, const KvScales& own);

}  // namespace attnprep::service

#endif  // ATTNPREP_SERVICE_TRANSFER_KV_SCALES_H_
