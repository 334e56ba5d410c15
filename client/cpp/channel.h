// How a client reaches the service.
#ifndef ATTNPREP_CLIENT_CPP_CHANNEL_H_
#define ATTNPREP_CLIENT_CPP_CHANNEL_H_

#include <memory>
#include <string>

#include "absl/status/status.h"
#include "absl/time/time.h"
#include "grpcpp/grpcpp.h"

namespace attnprep {

struct ClientOptions {
  std::string address;  // Such as "unix:/run/attnprep/gpu0.sock".
  std::string name;     // For the service's log.
  // See ConnectRequest. Zero leaves it to the service.
  absl::Duration stall_timeout = absl::ZeroDuration();
  // The deadline of every RPC.
  absl::Duration rpc_timeout = absl::InfiniteDuration();
  // How long a call waits for the successor of a service with --keeper.
  absl::Duration reconnect_timeout = absl::Seconds(30);
};

// The channel that a client with these options has.
std::shared_ptr<grpc::Channel> OpenChannel(const ClientOptions& options);

absl::Status FromGrpc(const grpc::Status& status);

}  // namespace attnprep

#endif  // ATTNPREP_CLIENT_CPP_CHANNEL_H_
