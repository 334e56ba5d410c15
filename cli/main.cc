#include <algorithm>
#include <cstdio>
#include <map>
#include <string>
#include <string_view>
#include <vector>

#include "absl/flags/parse.h"
#include "absl/flags/reflection.h"
#include "absl/log/globals.h"
#include "absl/log/initialize.h"
#include "absl/log/log.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_split.h"
#include "base/text.h"
#include "base/version.h"
#include "cli/commands.h"

namespace attnprep::cli {
namespace {

struct Command {
  std::string_view name;
  std::string_view arguments;
  std::string_view summary;
  absl::Status (*run)(Arguments);
  // Besides the flags of cli/<name>.cc.
  std::string_view shared_flags;
};

constexpr Command kCommands[] = {
    {"serve", "", "Run the service.", Serve, "address"},
    {"ready", "", "Succeed if the service takes new work.", Ready, "address"},
    {"drain", "", "Have the service take no new work, wait for the rest, and show what is left.",
     Drain, "address drain_timeout json"},
    {"doctor", "", "Try a round trip to the service, and say how to cure what fails.", Doctor,
     "address"},
    {"demo", "", "Run a prefill and some decode steps, and check the results.", Demo,
     "address device gpu"},
    {"replay", "FILE", "Run the call in a safetensors file, and write its outputs.", Replay,
     "address device gpu workspace_mib out"},
    {"status", "", "Show a service's caches, pools, sequences and connections.", ShowStatus,
     "address"},
    {"caches", "[list | delete NAME...]", "List a service's caches, or delete some.", Caches,
     "address"},
    {"snapshots", "[list | delete NAME...]", "List the snapshots in a folder, or delete some.",
     Snapshots, "snapshot_dir sequences"},
    {"bench", "[SUITE...]", "Measure speed.", Bench, "address device gpu out"},
};

void PrintUsage(FILE* out) {
  absl::FPrintF(out, "Usage: attnprep COMMAND [FLAG...]\n\n");
  for (const Command& command : kCommands) {
    absl::FPrintF(out, "  %-9s %s\n", command.name, command.summary);
  }
  absl::FPrintF(out,
                "\n`attnprep COMMAND --help` lists a command's flags, and `attnprep --version` "
                "gives the release.\n");
}

void PrintHelp(const Command& command) {
  absl::PrintF("Usage: attnprep %s [FLAG...] %s\n%s\n", command.name, command.arguments,
               command.summary);
  const std::vector<std::string_view> shared = absl::StrSplit(command.shared_flags, ' ');
  const auto all = absl::GetAllFlags();
  for (const auto& [name, flag] : std::map(all.begin(), all.end())) {
    if (flag->Filename().ends_with(absl::StrFormat("cli/%s.cc", command.name)) ||
        std::ranges::count(shared, name) > 0) {
      absl::PrintF("\n  --%s=%s\n      %s\n", name, flag->DefaultValue(), flag->Help());
    }
  }
}

// Lets --stall-timeout stand for --stall_timeout.
void UnderscoreFlagName(char* argument) {
  if (!std::string_view(argument).starts_with("--")) return;
  for (char* c = argument + 2; *c != '\0' && *c != '='; ++c) {
    if (*c == '-') *c = '_';
  }
}

bool IsHelp(std::string_view word) { return word == "--help" || word == "-h"; }

int Main(int argc, char** argv) {
  const std::string_view name = argc > 1 ? argv[1] : "";
  if (IsHelp(name) || name == "help") {
    PrintUsage(stdout);
    return 0;
  }
  if (name == "--version") {
    absl::PrintF("attnprep %s\n", ATTNPREP_VERSION);
    return 0;
  }
  const Command* command = std::ranges::find(kCommands, name, &Command::name);
  if (command == std::end(kCommands)) {
    if (argc > 1) absl::FPrintF(stderr, "attnprep: %s is not a command\n", Quoted(name));
    PrintUsage(stderr);
    return 2;
  }
  if (std::any_of(argv + 2, argv + argc, IsHelp)) {
    PrintHelp(*command);
    return 0;
  }
  std::for_each(argv + 2, argv + argc, UnderscoreFlagName);
  absl::SetStderrThreshold(absl::LogSeverityAtLeast::kInfo);
  const std::vector<char*> words = absl::ParseCommandLine(argc, argv);
  absl::InitializeLog();
  const std::vector<std::string> arguments(words.begin() + 2, words.end());
  const absl::Status status =
      command->arguments.empty() && !arguments.empty()
          ? absl::InvalidArgumentError("it takes only flags, but got " + Quoted(arguments[0]))
          : command->run(arguments);
  if (status.ok()) return 0;
  const std::string failure = absl::StrFormat(
      "attnprep %s: %s: %s", name, absl::StatusCodeToString(status.code()), status.message());
  if (absl::StderrThreshold() == absl::LogSeverityAtLeast::kInfinity) {
    LOG(ERROR) << failure;  // The log has taken another format.
  } else {
    absl::FPrintF(stderr, "%s\n", failure);
  }
  return 1;
}

}  // namespace

absl::StatusOr<Arguments> NamesToDelete(Arguments arguments, Arguments known) {
  if (arguments.empty() || (arguments.size() == 1 && arguments[0] == "list")) return Arguments();
  if (arguments.size() == 1 || arguments[0] != "delete") {
    return absl::InvalidArgumentError("it takes list, or delete and one or more names");
  }
  for (const std::string& name : arguments.subspan(1)) {
    if (std::ranges::count(known, name) > 0) continue;
    return absl::NotFoundError(Quoted(name) + " is not in the list, so nothing was deleted");
  }
  return arguments.subspan(1);
}

}  // namespace attnprep::cli

int main(int argc, char** argv) { return attnprep::cli::Main(argc, argv); }
