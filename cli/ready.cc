// The probe for Kubernetes, whose own gRPC probes cannot reach a Unix socket.
#include "absl/flags/flag.h"
#include "attnprep/v1/admin.grpc.pb.h"
#include "cli/commands.h"
#include "cli/target.h"

ABSL_FLAG(bool, or_drained, false, "Succeed for a drained service too, as a liveness probe must.");

namespace attnprep::cli {

absl::Status Ready(Arguments) {
  if (absl::GetFlag(FLAGS_or_drained)) {
    return AskService(&v1::AdminService::Stub::GetDrained, {}).status();
  }
  return AskService(&v1::AttnPrepService::Stub::GetServerInfo, {}, kProbeTimeout).status();
}

}  // namespace attnprep::cli
