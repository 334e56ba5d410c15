#include "base/descriptor.h"

#include <sys/socket.h>

#include <cerrno>
#include <cstring>
#include <filesystem>

#include "absl/status/status_macros.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/strip.h"
#include "base/text.h"

namespace attnprep {
namespace {

constexpr size_t kMaxPacketBytes = 512;

absl::Status SocketError(std::string_view what) {
  return absl::UnavailableError(
      absl::StrCat(what, ": ", errno == EAGAIN ? "no answer" : std::strerror(errno)));
}

}  // namespace

absl::Status SendPacket(int socket, std::string_view text, int descriptor) {
  iovec data = {const_cast<char*>(text.data()), text.size()};
  msghdr message = {.msg_iov = &data, .msg_iovlen = 1};
  alignas(cmsghdr) char control[CMSG_SPACE(sizeof(int))] = {};
  if (descriptor >= 0) {
    message.msg_control = control;
    message.msg_controllen = sizeof(control);
    cmsghdr* rights = CMSG_FIRSTHDR(&message);
    rights->cmsg_level = SOL_SOCKET;
    rights->cmsg_type = SCM_RIGHTS;
    rights->cmsg_len = CMSG_LEN(sizeof(int));
    std::memcpy(CMSG_DATA(rights), &descriptor, sizeof(int));
  }
  if (TEMP_FAILURE_RETRY(sendmsg(socket, &message, MSG_NOSIGNAL)) >= 0) return absl::OkStatus();
  return SocketError("cannot send");
}

absl::StatusOr<Packet> ReceivePacket(int socket) {
  char text[kMaxPacketBytes];
  iovec data = {text, sizeof(text)};
  alignas(cmsghdr) char control[CMSG_SPACE(sizeof(int))] = {};
  // Without the padding, which would take a second descriptor.
  msghdr message = {.msg_iov = &data,
                    .msg_iovlen = 1,
                    .msg_control = control,
                    .msg_controllen = CMSG_LEN(sizeof(int))};
  const ssize_t bytes = TEMP_FAILURE_RETRY(recvmsg(socket, &message, MSG_CMSG_CLOEXEC));
  if (bytes < 0) return SocketError("cannot receive");
  Packet packet = {.text = std::string(text, bytes)};
  const cmsghdr* rights = CMSG_FIRSTHDR(&message);
  if (rights != nullptr && rights->cmsg_type == SCM_RIGHTS &&
      rights->cmsg_len >= CMSG_LEN(sizeof(int))) {
    int descriptor = -1;
    std::memcpy(&descriptor, CMSG_DATA(rights), sizeof(int));
    packet.descriptor = Descriptor(descriptor);
  }
  if (bytes == 0) return absl::UnavailableError("the other end has hung up");
  if ((message.msg_flags & MSG_TRUNC) != 0) return absl::UnavailableError("a message is too long");
  return packet;
}

absl::StatusOr<Packet> ExchangePackets(int socket, std::string_view text, int descriptor) {
  ABSL_RETURN_IF_ERROR(SendPacket(socket, text, descriptor));
  return ReceivePacket(socket);
}

absl::StatusOr<sockaddr_un> UnixAddress(const std::string& path) {
  sockaddr_un address = {.sun_family = AF_UNIX};
  if (path.empty() || path.size() >= sizeof(address.sun_path)) {
    return absl::InvalidArgumentError(absl::StrCat("a socket's path has 1 to ",
                                                   sizeof(address.sun_path) - 1, " bytes, unlike ",
                                                   Quoted(path)));
  }
  path.copy(address.sun_path, path.size());
  return address;
}

absl::StatusOr<Descriptor> ConnectPacketSocket(const std::string& path) {
  ABSL_ASSIGN_OR_RETURN(sockaddr_un address, UnixAddress(path));
  Descriptor peer(socket(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC, 0));
  const timeval patience = {.tv_sec = 5};
  if (!peer.valid() ||
      setsockopt(peer.get(), SOL_SOCKET, SO_RCVTIMEO, &patience, sizeof(patience)) != 0 ||
      setsockopt(peer.get(), SOL_SOCKET, SO_SNDTIMEO, &patience, sizeof(patience)) != 0 ||
      TEMP_FAILURE_RETRY(
          connect(peer.get(), reinterpret_cast<sockaddr*>(&address), sizeof(address))) != 0) {
    return SocketError("cannot connect to " + Quoted(path));
  }
  return peer;
}

absl::StatusOr<Descriptor> FetchDescriptor(std::string_view address, std::string_view name) {
  if (!absl::ConsumePrefix(&address, "unix:")) {
    return absl::FailedPreconditionError(
        "a durable cache can be mapped only through the service's Unix socket");
  }
  std::error_code missing;
  const std::filesystem::path socket = std::filesystem::is_symlink(address, missing)
                                           ? std::filesystem::canonical(address, missing)
                                           : address;
  const std::string path = absl::StrCat(socket.native(), kDescriptorSocketSuffix);
  ABSL_ASSIGN_OR_RETURN(const Descriptor service, ConnectPacketSocket(path));
  ABSL_ASSIGN_OR_RETURN(Packet reply, ExchangePackets(service.get(), absl::StrCat("get ", name)));
  if (reply.descriptor.valid()) return std::move(reply.descriptor);
  return absl::NotFoundError(absl::StrCat(Quoted(path), " gave no descriptor for ", Quoted(name)));
}

}  // namespace attnprep
