#ifndef ATTNPREP_SERVICE_SERVER_TLS_H_
#define ATTNPREP_SERVICE_SERVER_TLS_H_

#include <memory>

#include "absl/status/statusor.h"
#include "grpcpp/security/server_credentials.h"
#include "service/options.h"

namespace attnprep::service {

// Checks the files of the three --tls flags, and then follows their changes.
absl::StatusOr<std::shared_ptr<grpc::ServerCredentials>> MutualTls(const Options& options);

}  // namespace attnprep::service

#endif  // ATTNPREP_SERVICE_SERVER_TLS_H_
