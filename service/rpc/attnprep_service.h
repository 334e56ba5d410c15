#ifndef ATTNPREP_SERVICE_RPC_ATTNPREP_SERVICE_H_
#define ATTNPREP_SERVICE_RPC_ATTNPREP_SERVICE_H_

#include <memory>

#include "grpcpp/impl/service_type.h"
#include "service/core/core.h"

namespace attnprep::service {

class SequenceStore;

// AttnPrepService. The references must outlive it.
std::unique_ptr<grpc::Service> NewAttnPrepService(Core& core, SequenceStore& sequences);

}  // namespace attnprep::service

#endif  // ATTNPREP_SERVICE_RPC_ATTNPREP_SERVICE_H_
