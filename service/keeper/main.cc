// attnprep-keeper: holds the memory of durable caches while no service does.
#include <sys/signalfd.h>
#include <unistd.h>

#include <csignal>
#include <cstdio>
#include <string>
#include <string_view>

#include "absl/status/status_macros.h"
#include "absl/strings/str_format.h"
#include "absl/strings/strip.h"
#include "service/keeper/keeper.h"

namespace {

constexpr std::string_view kUsage =
    "Usage: attnprep-keeper unix:PATH [--until_stdin_closes]\n"
    "Holds the caches of `attnprep serve --keeper=unix:PATH` through that service's crashes and\n"
    "upgrades. Their memory is freed when both have ended.\n";

absl::Status Keep(const std::string& path, bool until_stdin_closes) {
  sigset_t signals;
  sigemptyset(&signals);
  sigaddset(&signals, SIGINT);
  sigaddset(&signals, SIGTERM);
  sigprocmask(SIG_BLOCK, &signals, nullptr);
  const attnprep::Descriptor signalled(signalfd(-1, &signals, SFD_CLOEXEC));
  ABSL_ASSIGN_OR_RETURN(const auto keeper, attnprep::service::Keeper::Listen(path, {}));
  absl::PrintF("attnprep-keeper at unix:%s, process %d\n", path, getpid());
  std::fflush(stdout);
  keeper->Serve(signalled.get(), until_stdin_closes ? STDIN_FILENO : -1);
  return absl::OkStatus();
}

}  // namespace

int main(int argc, char** argv) {
  std::string_view address = argc > 1 ? argv[1] : "";
  const bool until_stdin_closes = argc == 3 && std::string_view(argv[2]) == "--until_stdin_closes";
  if (!absl::ConsumePrefix(&address, "unix:") || argc != 2 + until_stdin_closes) {
    const bool asked = address == "--help";
    absl::FPrintF(asked ? stdout : stderr, "%s", kUsage);
    return asked ? 0 : 2;
  }
  const absl::Status status = Keep(std::string(address), until_stdin_closes);
  if (!status.ok()) absl::FPrintF(stderr, "attnprep-keeper: %s\n", status.message());
  return status.ok() ? 0 : 1;
}
