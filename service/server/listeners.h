// Who may reach a service: its Unix socket, and TCP if that is asked for.
#ifndef ATTNPREP_SERVICE_SERVER_LISTENERS_H_
#define ATTNPREP_SERVICE_SERVER_LISTENERS_H_

#include <sys/types.h>

#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "absl/functional/function_ref.h"
#include "absl/status/statusor.h"
#include "base/files.h"
#include "grpcpp/server_builder.h"
#include "service/options.h"

namespace attnprep::service {

// Holds the socket's path against other services for as long as it lives. Not thread-safe.
class Listeners {
 public:
  // Checks the options and takes the path, but does not listen yet. `options` must outlive it.
  static absl::StatusOr<std::unique_ptr<Listeners>> Claim(const Options& options);

  // Of the Unix socket.
  const std::string& path() const { return path_; }
  // The group of --socket_group.
  std::optional<gid_t> group() const { return group_; }
  // Adds a server for each address to `servers`, even if a later one fails. They are apart because
  // gRPC sets keepalive for a whole server. `configure` gives each its services.
  absl::Status Start(absl::FunctionRef<void(grpc::ServerBuilder&)> configure,
                     std::vector<std::unique_ptr<grpc::Server>>& servers);
  // The addresses, after Start.
  std::string Describe() const;

 private:
  explicit Listeners(const Options& options) : options_(options) {}
  absl::Status ClaimSocket();

  const Options& options_;
  std::string path_;
  std::unique_ptr<File> lock_;
  std::optional<gid_t> group_;
  std::shared_ptr<grpc::ServerCredentials> tcp_credentials_;  // Null without TCP.
  int tcp_port_ = 0;
};

}  // namespace attnprep::service

#endif  // ATTNPREP_SERVICE_SERVER_LISTENERS_H_
