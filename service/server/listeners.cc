#include "service/server/listeners.h"

#include <fcntl.h>
#include <grp.h>
#include <sys/stat.h>
#include <unistd.h>

#include <cerrno>
#include <climits>

#include "absl/log/log.h"
#include "absl/status/status_macros.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_format.h"
#include "base/text.h"
#include "base/unix_socket.h"
#include "grpcpp/grpcpp.h"
#include "service/server/tls.h"

namespace attnprep::service {
namespace {

absl::StatusOr<gid_t> FindGroup(const std::string& name) {
  gid_t id = 0;
  if (const group* entry = getgrnam(name.c_str())) {
    id = entry->gr_gid;
  } else if (!absl::SimpleAtoi(name, &id)) {
    return absl::InvalidArgumentError(
        absl::StrFormat("--socket_group is %s, which is no group's name or number", Quoted(name)));
  }
  if (geteuid() == 0 || getegid() == id || group_member(id) != 0) return id;
  return absl::PermissionDeniedError(
      absl::StrFormat("--socket_group is %s, but this user is not in that group", Quoted(name)));
}

// Null without TCP.
absl::StatusOr<std::shared_ptr<grpc::ServerCredentials>> TcpCredentials(const Options& options) {
  const bool tls = !(options.tls_cert + options.tls_key + options.tls_client_ca).empty();
  if (options.tcp_address.empty()) {
    if (!tls && !options.insecure_tcp) return nullptr;
    return absl::InvalidArgumentError("--tls_* and --insecure_tcp need --tcp_address");
  }
  const std::string_view address = options.tcp_address;
  const size_t colon = address.rfind(':');
  if (uint32_t port = 0; colon == std::string_view::npos || colon == 0 ||
                         !absl::SimpleAtoi(address.substr(colon + 1), &port) || port > 65535) {
    return absl::InvalidArgumentError(
        absl::StrFormat("--tcp_address is %s, but must be HOST:PORT", Quoted(address)));
  }
  if (options.tcp_keepalive < absl::Milliseconds(100) || options.tcp_keepalive > absl::Hours(24)) {
    return absl::InvalidArgumentError("--tcp_keepalive must be from 100ms to 24h");
  }
  if (options.insecure_tcp) {
    if (tls) return absl::InvalidArgumentError("give --insecure_tcp or --tls_*, not both");
    LOG(WARNING) << "Whoever reaches " << address << " can read and change every cache";
    return grpc::InsecureServerCredentials();
  }
  return MutualTls(options);
}

}  // namespace

absl::StatusOr<std::unique_ptr<Listeners>> Listeners::Claim(const Options& options) {
  std::unique_ptr<Listeners> listeners(new Listeners(options));
  ABSL_ASSIGN_OR_RETURN(listeners->tcp_credentials_, TcpCredentials(options));
  if (!options.socket_group.empty()) {
    ABSL_ASSIGN_OR_RETURN(listeners->group_, FindGroup(options.socket_group));
  }
  ABSL_RETURN_IF_ERROR(listeners->ClaimSocket());
  return listeners;
}

// gRPC replaces whatever socket is at the path, even one that is in use. The lock also covers a
// service that is still starting, or is writing its snapshot.
absl::Status Listeners::ClaimSocket() {
  ABSL_ASSIGN_OR_RETURN(path_, SocketPath(options_.address));
  if (struct stat file{}; lstat(path_.c_str(), &file) == 0 && !S_ISSOCK(file.st_mode)) {
    return absl::AlreadyExistsError(absl::StrFormat(
        "%s exists and is not a socket; remove it, or pick another --address", Quoted(path_)));
  }
  auto lock = File::Open(path_ + ".lock", O_RDWR | O_CREAT | O_NOFOLLOW);
  ABSL_RETURN_IF_ERROR(Prefixed("the socket's folder must exist and be writable: ", lock.status()));
  lock_ = *std::move(lock);
  absl::Status locked = lock_->Lock();
  const int knock = KnockOn(path_).error;
  if (absl::IsUnavailable(locked) || (knock != ENOENT && knock != ECONNREFUSED)) {
    return absl::AlreadyExistsError(absl::StrFormat(
        "another service is listening on %s, or is starting or stopping there; stop it, or pick "
        "another --address",
        options_.address));
  }
  return locked;
}

absl::Status Listeners::Start(absl::FunctionRef<void(grpc::ServerBuilder&)> configure,
                              std::vector<std::unique_ptr<grpc::Server>>& servers) {
  const auto listen = [&](const std::string& address, const auto& credentials, int keepalive_ms,
                          int* port) {
    grpc::ServerBuilder builder;
    configure(builder);
    builder.AddListeningPort(address, credentials, port);
    // Otherwise two services could share a port, and each get half of the calls.
    builder.AddChannelArgument(GRPC_ARG_ALLOW_REUSEPORT, 0);
    // However often a client pings, it keeps its connection.
    builder.AddChannelArgument(GRPC_ARG_HTTP2_MAX_PING_STRIKES, 0);
    builder.AddChannelArgument(GRPC_ARG_KEEPALIVE_PERMIT_WITHOUT_CALLS, 1);
    builder.AddChannelArgument(GRPC_ARG_KEEPALIVE_TIME_MS, keepalive_ms);
    builder.AddChannelArgument(GRPC_ARG_KEEPALIVE_TIMEOUT_MS, keepalive_ms);
    builder.AddChannelArgument("grpc.http2.ping_timeout_ms", keepalive_ms);
    std::unique_ptr<grpc::Server> server = builder.BuildAndStart();
    if (server == nullptr) return absl::UnavailableError("cannot listen on " + Quoted(address));
    servers.push_back(std::move(server));
    return absl::OkStatus();
  };
  if (tcp_credentials_ != nullptr) {
    const auto keepalive_ms = static_cast<int>(absl::ToInt64Milliseconds(options_.tcp_keepalive));
    ABSL_RETURN_IF_ERROR(listen(options_.tcp_address, tcp_credentials_, keepalive_ms, &tcp_port_))
        << "the port must be free";
  }
  // INT_MAX means never. The kernel reports a local client's death, and one that is only stopped
  // must keep what it holds: its directory is what keeps a second engine out of its cache.
  const mode_t mask = umask(0177);  // The socket is its owner's alone from the start.
  const absl::Status listening =
      listen(options_.address, grpc::InsecureServerCredentials(), INT_MAX, nullptr);
  umask(mask);
  ABSL_RETURN_IF_ERROR(listening);
  if (group_ && (chown(path_.c_str(), -1, *group_) != 0 || chmod(path_.c_str(), 0660) != 0)) {
    return absl::ErrnoToStatus(errno, "cannot give the socket to --socket_group");
  }
  return absl::OkStatus();
}

std::string Listeners::Describe() const {
  if (tcp_credentials_ == nullptr) return options_.address;
  return absl::StrFormat("%s and %s:%d (%s)", options_.address,
                         options_.tcp_address.substr(0, options_.tcp_address.rfind(':')), tcp_port_,
                         options_.insecure_tcp ? "insecure" : "mutual TLS");
}

}  // namespace attnprep::service
