// A private service in a child process, for tools and tests.
#ifndef ATTNPREP_CLIENT_CPP_LOCAL_SERVICE_H_
#define ATTNPREP_CLIENT_CPP_LOCAL_SERVICE_H_

#include <sys/types.h>

#include <memory>
#include <string>
#include <string_view>
#include <vector>

#include "absl/status/statusor.h"

namespace attnprep {

// A child whose standard input and output are pipes. Not thread-safe.
class ChildProcess {
 public:
  // The first argument is the program's path.
  static absl::StatusOr<std::unique_ptr<ChildProcess>> Start(std::vector<std::string> arguments);
  ChildProcess(const ChildProcess&) = delete;
  ChildProcess& operator=(const ChildProcess&) = delete;
  ~ChildProcess() { Stop(); }

  pid_t pid() const { return pid_; }
  // The next line of its output. UNAVAILABLE at the end.
  absl::StatusOr<std::string> ReadLine();
  // Sends `signal` if it is not 0, closes its input, and returns its status as waitpid gives it.
  int Stop(int signal = 0);

 private:
  ChildProcess() = default;

  pid_t pid_ = -1;
  int input_ = -1;
  int output_ = -1;
  int status_ = 0;
};

// It ends with this object, or with this process.
class LocalService {
 public:
  // Runs `binary serve` with `flags`, and returns once it is ready.
  static absl::StatusOr<std::unique_ptr<LocalService>> Start(const std::string& binary,
                                                             const std::vector<std::string>& flags);
  ~LocalService();

  const std::string& address() const { return address_; }
  ChildProcess& process() { return *process_; }

  // Of /metrics on 127.0.0.1, or 0 if that is not served.
  int metrics_port() const { return metrics_port_; }

 private:
  LocalService() = default;

  std::string folder_;
  std::string address_;
  int metrics_port_ = 0;
  std::unique_ptr<ChildProcess> process_;
};

}  // namespace attnprep

#endif  // ATTNPREP_CLIENT_CPP_LOCAL_SERVICE_H_
