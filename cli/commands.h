// The subcommands. Each is a file of this folder, with its flags, and a line in main.cc's table.
#ifndef ATTNPREP_CLI_COMMANDS_H_
#define ATTNPREP_CLI_COMMANDS_H_

#include <span>
#include <string>

#include "absl/status/statusor.h"

namespace attnprep::cli {

// What follows the subcommand's name, without the flags.
using Arguments = std::span<const std::string>;

absl::Status Serve(Arguments arguments);
absl::Status Ready(Arguments arguments);
absl::Status Drain(Arguments arguments);
absl::Status Doctor(Arguments arguments);
absl::Status Demo(Arguments arguments);
absl::Status Replay(Arguments arguments);
absl::Status ShowStatus(Arguments arguments);
absl::Status Caches(Arguments arguments);
absl::Status Snapshots(Arguments arguments);
absl::Status Bench(Arguments arguments);

// Reads "list", which may be left out and gives no names, or "delete NAME...". Each name must be
// `known`, so that a mistake deletes nothing.
absl::StatusOr<Arguments> NamesToDelete(Arguments arguments, Arguments known);

}  // namespace attnprep::cli

#endif  // ATTNPREP_CLI_COMMANDS_H_
