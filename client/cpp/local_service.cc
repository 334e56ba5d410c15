#include "client/cpp/local_service.h"

#include <fcntl.h>
#include <spawn.h>
#include <sys/wait.h>
#include <unistd.h>

#include <csignal>
#include <filesystem>
#include <utility>

#include "absl/cleanup/cleanup.h"
#include "absl/status/status_macros.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/strip.h"

namespace attnprep {

absl::StatusOr<std::unique_ptr<ChildProcess>> ChildProcess::Start(
    std::vector<std::string> arguments) {
  std::unique_ptr<ChildProcess> child(new ChildProcess);
  int input[2] = {-1, -1};
  int output[2] = {-1, -1};
  const bool piped = pipe2(input, O_CLOEXEC) == 0 && pipe2(output, O_CLOEXEC) == 0;
  child->input_ = input[1];
  child->output_ = output[0];
  const absl::Cleanup close_its_ends = [&] {
    close(input[0]);
    close(output[1]);
  };
  if (!piped) return absl::ErrnoToStatus(errno, "pipe");

  std::vector<char*> argv;
  argv.reserve(arguments.size() + 1);
  for (std::string& argument : arguments) argv.push_back(argument.data());
  argv.push_back(nullptr);
  posix_spawn_file_actions_t actions;
  posix_spawn_file_actions_init(&actions);
  posix_spawn_file_actions_adddup2(&actions, input[0], STDIN_FILENO);
  posix_spawn_file_actions_adddup2(&actions, output[1], STDOUT_FILENO);
  pid_t pid = -1;
  const int error = posix_spawn(&pid, argv[0], &actions, nullptr, argv.data(), environ);
  posix_spawn_file_actions_destroy(&actions);
  if (error != 0) return absl::ErrnoToStatus(error, absl::StrCat("cannot start ", argv[0]));
  child->pid_ = pid;
  return child;
}

absl::StatusOr<std::string> ChildProcess::ReadLine() {
  std::string line;
  for (char c; TEMP_FAILURE_RETRY(read(output_, &c, 1)) == 1; line += c) {
    if (c == '\n') return line;
  }
  return absl::UnavailableError("the child process has ended");
}

int ChildProcess::Stop(int signal) {
  if (pid_ > 0 && signal != 0) kill(pid_, signal);
  if (input_ >= 0) close(std::exchange(input_, -1));
  if (pid_ > 0) TEMP_FAILURE_RETRY(waitpid(pid_, &status_, 0));
  pid_ = -1;
  if (output_ >= 0) close(std::exchange(output_, -1));
  return status_;
}

absl::StatusOr<std::unique_ptr<LocalService>> LocalService::Start(
    const std::string& binary, const std::vector<std::string>& flags) {
  std::unique_ptr<LocalService> service(new LocalService);
  // Not under TMPDIR, which can be longer than a socket's path may be.
  std::string folder = "/tmp/attnprep-XXXXXX";
  if (mkdtemp(folder.data()) == nullptr) return absl::ErrnoToStatus(errno, folder);
  service->folder_ = folder;
  service->address_ = absl::StrCat("unix:", folder, "/socket");
  std::vector<std::string> arguments = {binary,
                                        "serve",
                                        "--address=" + service->address_,
                                        "--metrics_address=127.0.0.1:0",
                                        "--until_stdin_closes",
                                        "--quiet"};
  arguments.insert(arguments.end(), flags.begin(), flags.end());
  ABSL_ASSIGN_OR_RETURN(service->process_, ChildProcess::Start(std::move(arguments)));
  const absl::StatusOr<std::string> ready = service->process_->ReadLine();
  if (!ready.ok()) return absl::UnavailableError("the service did not start");
  const std::string_view port = std::string_view(*ready).substr(ready->rfind(':') + 1);
  if (!absl::SimpleAtoi(absl::StripSuffix(port, "/metrics"), &service->metrics_port_)) {
    service->metrics_port_ = 0;
  }
  return service;
}

LocalService::~LocalService() {
  process_.reset();
  std::error_code ignored;
  if (!folder_.empty()) std::filesystem::remove_all(folder_, ignored);
}

}  // namespace attnprep
