#include "service/server/listeners.h"

#include <fcntl.h>
#include <grp.h>
#include <sys/stat.h>
#include <unistd.h>

#include <cerrno>

#include "absl/log/log.h"
#include "absl/status/status_macros.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_format.h"
#include "base/text.h"
#include "base/unix_socket.h"
#include "grpcpp/grpcpp.h"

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

absl::StatusOr<std::string> ReadPem(std::string_view flag, const std::string& path) {
  if (path.empty()) {
    return absl::InvalidArgumentError(absl::StrFormat(
        "--%s is missing: --tcp_address needs --tls_cert, --tls_key and --tls_client_ca, or else "
        "--insecure_tcp",
        flag));
  }
  absl::StatusOr<std::string> pem = ReadFile(path, MiB(4));
  ABSL_RETURN_IF_ERROR(Prefixed(absl::StrFormat("--%s: ", flag), pem.status()));
  if (pem->find("-----BEGIN ") != std::string::npos) return pem;
  return absl::InvalidArgumentError(absl::StrFormat("--%s: %s is not PEM", flag, Quoted(path)));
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
  if (options.insecure_tcp) {
    if (tls) return absl::InvalidArgumentError("give --insecure_tcp or --tls_*, not both");
    LOG(WARNING) << "Whoever reaches " << address << " can read and change every cache";
    return grpc::InsecureServerCredentials();
  }
  grpc::SslServerCredentialsOptions ssl(GRPC_SSL_REQUEST_AND_REQUIRE_CLIENT_CERTIFICATE_AND_VERIFY);
  auto& pair = ssl.pem_key_cert_pairs.emplace_back();
  ABSL_ASSIGN_OR_RETURN(pair.cert_chain, ReadPem("tls_cert", options.tls_cert));
  ABSL_ASSIGN_OR_RETURN(pair.private_key, ReadPem("tls_key", options.tls_key));
  ABSL_ASSIGN_OR_RETURN(ssl.pem_root_certs, ReadPem("tls_client_ca", options.tls_client_ca));
  return grpc::SslServerCredentials(ssl);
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

absl::StatusOr<std::unique_ptr<grpc::Server>> Listeners::Start(grpc::ServerBuilder& builder) {
  int unix_port = 0;
  builder.AddListeningPort(options_.address, grpc::InsecureServerCredentials(), &unix_port);
  if (tcp_credentials_ != nullptr) {
    // Otherwise two services could share the port, and each get half of the calls.
    builder.AddChannelArgument(GRPC_ARG_ALLOW_REUSEPORT, 0);
    builder.AddListeningPort(options_.tcp_address, tcp_credentials_, &tcp_port_);
  }
  const mode_t mask = umask(0177);  // The socket is its owner's alone from the start.
  std::unique_ptr<grpc::Server> server = builder.BuildAndStart();
  umask(mask);
  if (server == nullptr) {
    return absl::UnavailableError(
        unix_port == 0 || tcp_credentials_ == nullptr
            ? absl::StrCat("cannot listen on ", Quoted(options_.address))
            : absl::StrFormat("cannot listen on %s; the port must be free, and --tls_key must be "
                              "the unencrypted key of --tls_cert",
                              Quoted(options_.tcp_address)));
  }
  if (group_ && (chown(path_.c_str(), -1, *group_) != 0 || chmod(path_.c_str(), 0660) != 0)) {
    return absl::ErrnoToStatus(errno, "cannot give the socket to --socket_group");
  }
  return server;
}

std::string Listeners::Describe() const {
  if (tcp_credentials_ == nullptr) return options_.address;
  return absl::StrFormat("%s and %s:%d (%s)", options_.address,
                         options_.tcp_address.substr(0, options_.tcp_address.rfind(':')), tcp_port_,
                         options_.insecure_tcp ? "insecure" : "mutual TLS");
}

}  // namespace attnprep::service
