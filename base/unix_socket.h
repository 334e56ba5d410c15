// What the service and its tools need to know about a Unix socket.
#ifndef ATTNPREP_BASE_UNIX_SOCKET_H_
#define ATTNPREP_BASE_UNIX_SOCKET_H_

#include <sys/socket.h>
#include <sys/un.h>
#include <unistd.h>

#include <cerrno>
#include <string>
#include <string_view>

#include "absl/status/statusor.h"
#include "absl/strings/str_format.h"
#include "absl/strings/strip.h"
#include "base/text.h"

namespace attnprep {

inline absl::StatusOr<std::string> SocketPath(std::string_view address) {
  constexpr size_t kLongest = sizeof(sockaddr_un::sun_path) - 1;
  std::string_view path = address;
  // gRPC reads an address as a URI, in which those three characters have a meaning.
  if (!absl::ConsumePrefix(&path, "unix:") || path.empty() || path.size() > kLongest ||
      path.find_first_of("%?#") != std::string_view::npos) {
    return absl::InvalidArgumentError(absl::StrFormat(
        "--address is %s, but must be unix:PATH, with a path of at most %d bytes and no %%, ? or #",
        Quoted(address), kLongest));
  }
  return std::string(path);
}

struct Knock {
  int error;       // Why nobody answered, as errno; or 0.
  pid_t listener;  // In this process's PID namespace. 0 if it is not there.
};

// Connects and hangs up. `path` is from SocketPath.
inline Knock KnockOn(const std::string& path) {
  sockaddr_un address = {.sun_family = AF_UNIX};
  path.copy(address.sun_path, sizeof(address.sun_path) - 1);
  const int fd = socket(AF_UNIX, SOCK_STREAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0);
  ucred peer = {};
  socklen_t size = sizeof(peer);
  const bool answered = connect(fd, reinterpret_cast<sockaddr*>(&address), sizeof(address)) == 0 &&
                        getsockopt(fd, SOL_SOCKET, SO_PEERCRED, &peer, &size) == 0;
  const Knock knock = {.error = answered || errno == EAGAIN ? 0 : errno, .listener = peer.pid};
  close(fd);
  return knock;
}

}  // namespace attnprep

#endif  // ATTNPREP_BASE_UNIX_SOCKET_H_
