#ifndef ATTNPREP_SERVICE_RPC_ADMIN_SERVICE_H_
#define ATTNPREP_SERVICE_RPC_ADMIN_SERVICE_H_

#include <functional>
#include <memory>

#include "grpcpp/impl/service_type.h"
#include "service/core/core.h"

namespace attnprep::service {

// `set_drained` is called on any thread.
std::unique_ptr<grpc::Service> NewAdminService(Core& core, std::function<void(bool)> set_drained);

}  // namespace attnprep::service

#endif  // ATTNPREP_SERVICE_RPC_ADMIN_SERVICE_H_
