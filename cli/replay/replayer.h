// Runs the call that a safetensors file describes. docs/replay.md has the format.
#ifndef ATTNPREP_CLI_REPLAY_REPLAYER_H_
#define ATTNPREP_CLI_REPLAY_REPLAYER_H_

#include "absl/status/statusor.h"
#include "cli/replay/safetensors.h"
#include "client/cpp/client.h"

namespace attnprep::cli {

// Returns the outputs. It leaves nothing behind in the service.
absl::StatusOr<Safetensors> ReplayCall(Client& client, Safetensors file);

}  // namespace attnprep::cli

#endif  // ATTNPREP_CLI_REPLAY_REPLAYER_H_
