// File descriptors, and passing them over Unix sockets.
#ifndef ATTNPREP_BASE_DESCRIPTOR_H_
#define ATTNPREP_BASE_DESCRIPTOR_H_

#include <sys/un.h>
#include <unistd.h>

#include <string>
#include <string_view>
#include <utility>

#include "absl/status/statusor.h"

namespace attnprep {

// Closes its descriptor, if it has one.
class Descriptor {
 public:
  Descriptor() = default;
  explicit Descriptor(int fd) : fd_(fd) {}
  Descriptor(Descriptor&& other) noexcept : fd_(std::exchange(other.fd_, -1)) {}
  Descriptor& operator=(Descriptor other) noexcept {
    std::swap(fd_, other.fd_);
    return *this;
  }
  ~Descriptor() {
    if (fd_ >= 0) close(fd_);
  }

  int get() const { return fd_; }
  bool valid() const { return fd_ >= 0; }

 private:
  int fd_ = -1;
};

// One message on a SOCK_SEQPACKET socket: up to 512 bytes, and at most one descriptor.
struct Packet {
  std::string text;
  Descriptor descriptor;
};

// These give UNAVAILABLE if the peer has gone, or would have to be waited for too long.
absl::Status SendPacket(int socket, std::string_view text, int descriptor = -1);
absl::StatusOr<Packet> ReceivePacket(int socket);
absl::StatusOr<Packet> ExchangePackets(int socket, std::string_view text, int descriptor = -1);
// The result waits for its peer for five seconds at a time.
absl::StatusOr<Descriptor> ConnectPacketSocket(const std::string& path);

absl::StatusOr<sockaddr_un> UnixAddress(const std::string& path);

// A service hands out its durable caches' descriptors at its socket's path with this added.
inline constexpr std::string_view kDescriptorSocketSuffix = ".memory";

// Asks the service at `address`, such as "unix:/run/attnprep/gpu0.sock", for one by name.
absl::StatusOr<Descriptor> FetchDescriptor(std::string_view address, std::string_view name);

}  // namespace attnprep

#endif  // ATTNPREP_BASE_DESCRIPTOR_H_
