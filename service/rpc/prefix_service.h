#ifndef ATTNPREP_SERVICE_RPC_PREFIX_SERVICE_H_
#define ATTNPREP_SERVICE_RPC_PREFIX_SERVICE_H_

#include <memory>

#include "grpcpp/impl/service_type.h"
#include "service/core/core.h"
#include "service/sequences/sequence_store.h"

namespace attnprep::service {

// It holds the directories, so it must live for as long as the metrics are served.
std::unique_ptr<grpc::Service> NewPrefixService(Core& core, SequenceStore& sequences);

}  // namespace attnprep::service

#endif  // ATTNPREP_SERVICE_RPC_PREFIX_SERVICE_H_
