#ifndef ATTNPREP_SERVICE_RPC_SEQUENCE_SERVICE_H_
#define ATTNPREP_SERVICE_RPC_SEQUENCE_SERVICE_H_

#include <memory>

namespace grpc {
class Service;
}

namespace attnprep::service {

class Core;
class TransferStore;

// Implements SequenceService. The references must outlive it.
std::unique_ptr<grpc::Service> NewSequenceService(Core& core, TransferStore& transfers);

}  // namespace attnprep::service

#endif  // ATTNPREP_SERVICE_RPC_SEQUENCE_SERVICE_H_
