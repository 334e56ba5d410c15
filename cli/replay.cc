#include <cerrno>
#include <filesystem>
#include <fstream>

#include "absl/flags/flag.h"
#include "absl/status/status_macros.h"
#include "base/files.h"
#include "base/text.h"
#include "cli/commands.h"
#include "cli/replay/replayer.h"
#include "cli/target.h"

namespace attnprep::cli {

absl::Status Replay(Arguments arguments) {
  const std::string out = absl::GetFlag(FLAGS_out);
  if (arguments.size() != 1 || out.empty()) {
    return absl::InvalidArgumentError("the usage is: attnprep replay FILE --out RESULT");
  }
  if (std::error_code absent; std::filesystem::equivalent(arguments[0], out, absent)) {
    return absl::InvalidArgumentError("--out names the input file, which would be lost");
  }
  ABSL_ASSIGN_OR_RETURN(std::string bytes, ReadFile(arguments[0], SIZE_MAX));
  absl::StatusOr<Safetensors> inputs = ParseSafetensors(std::exchange(bytes, {}), /*skip=*/"want.");
  ABSL_RETURN_IF_ERROR(Prefixed(Quoted(arguments[0]) + ": ", inputs.status()));
  ABSL_ASSIGN_OR_RETURN(const Target target, OpenTarget("replay"));
  ABSL_ASSIGN_OR_RETURN(const Safetensors outputs, ReplayCall(*target.client, *std::move(inputs)));
  std::ofstream file(out, std::ios::binary);
  file << SerializeSafetensors(outputs) << std::flush;
  return file ? absl::OkStatus() : absl::ErrnoToStatus(errno, "cannot write " + Quoted(out));
}

}  // namespace attnprep::cli
