// What a service holds, for GetStatus and for the metrics.
#ifndef ATTNPREP_SERVICE_SEQUENCES_STATUS_H_
#define ATTNPREP_SERVICE_SEQUENCES_STATUS_H_

#include "absl/status/statusor.h"
#include "service/sequences/sequence_store.h"

namespace attnprep::service {

absl::StatusOr<v1::GetStatusResponse> ReportStatus(Core& core, SequenceStore& store);

// Makes each scrape of the core's metrics report it. No scrape may outlive `store`.
void ExportStatusGauges(Core& core, SequenceStore& store);

}  // namespace attnprep::service

#endif  // ATTNPREP_SERVICE_SEQUENCES_STATUS_H_
