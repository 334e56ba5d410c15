// The service that a subcommand talks to, and the flags that several share.
#ifndef ATTNPREP_CLI_TARGET_H_
#define ATTNPREP_CLI_TARGET_H_

#include <memory>
#include <string>
#include <string_view>

#include "absl/flags/declare.h"
#include "absl/status/statusor.h"
#include "base/text.h"
#include "client/cpp/client.h"
#include "client/cpp/local_service.h"

ABSL_DECLARE_FLAG(std::string, out);

namespace attnprep::cli {

// This user's socket in /tmp.
std::string DefaultAddress();
// --address, or else $ATTNPREP_ADDRESS, or else that.
std::string ServiceAddress();

// Makes a call which needs no connection, and so no device.
template <typename Stub, typename Request, typename Response>
absl::StatusOr<Response> AskService(grpc::Status (Stub::*method)(grpc::ClientContext*,
                                                                 const Request&, Response*),
                                    const Request& request,
                                    absl::Duration timeout = absl::Minutes(1),
                                    const std::string& address = ServiceAddress()) {
  Stub stub(OpenChannel({.address = address}));
  grpc::ClientContext context;
  context.set_deadline(absl::ToChronoTime(absl::Now() + timeout));
  Response response;
  const absl::Status status = FromGrpc((stub.*method)(&context, request, &response));
  if (!status.ok()) return Prefixed(address + ": ", status);
  return response;
}

// For the questions that a service answers at once.
inline constexpr absl::Duration kProbeTimeout = absl::Seconds(10);

// A private service with the flags of `serve`.
absl::StatusOr<std::unique_ptr<LocalService>> StartOwnService();

struct Target {
  // The device, and for a GPU whether MPS is on.
  std::string DeviceName() const;

  std::unique_ptr<LocalService> own_service;  // Null with --address.
  std::shared_ptr<Client> client;
};

// Connects to --address. Without it, starts a private service.
absl::StatusOr<Target> OpenTarget(std::string_view client_name);

}  // namespace attnprep::cli

#endif  // ATTNPREP_CLI_TARGET_H_
