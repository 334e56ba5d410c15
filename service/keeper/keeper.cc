#include "service/keeper/keeper.h"

#include <fcntl.h>
#include <poll.h>
#include <sys/socket.h>
#include <sys/stat.h>

#include <cerrno>
#include <iterator>
#include <utility>
#include <vector>

#include "absl/status/status_macros.h"
#include "absl/strings/str_split.h"
#include "absl/time/clock.h"
#include "base/text.h"

namespace attnprep::service {
namespace {

constexpr size_t kMaxPeers = 64;

}  // namespace

absl::StatusOr<std::unique_ptr<Keeper>> Keeper::Listen(const std::string& path, Access access) {
  ABSL_ASSIGN_OR_RETURN(sockaddr_un address, UnixAddress(path));
  if (struct stat file{}; lstat(path.c_str(), &file) == 0 && !S_ISSOCK(file.st_mode)) {
    return absl::AlreadyExistsError(Quoted(path) + " exists and is not a socket");
  }
  std::unique_ptr<Keeper> keeper(new Keeper);
  keeper->claimable_ = access.claimable;
  ABSL_ASSIGN_OR_RETURN(keeper->lock_, File::Open(path + ".lock", O_RDWR | O_CREAT | O_NOFOLLOW));
  if (!keeper->lock_->Lock().ok()) {
    return absl::AlreadyExistsError("another process is listening on " + Quoted(path));
  }
  unlink(path.c_str());
  keeper->listener_ = Descriptor(socket(AF_UNIX, SOCK_SEQPACKET | SOCK_NONBLOCK | SOCK_CLOEXEC, 0));
  const int fd = keeper->listener_.get();
  // Nobody can connect before listen(), by when the mode is set.
  if (bind(fd, reinterpret_cast<sockaddr*>(&address), sizeof(address)) != 0 ||
      (access.group && chown(path.c_str(), -1, *access.group) != 0) ||
      chmod(path.c_str(), access.group ? 0660 : 0600) != 0 || listen(fd, SOMAXCONN) != 0) {
    return absl::ErrnoToStatus(errno, "cannot listen on " + Quoted(path));
  }
  return keeper;
}

void Keeper::Serve(int stop, int other_stop) {
  while (true) {
    std::vector<pollfd> sources = {{stop, POLLIN}, {other_stop, POLLIN}, {listener_.get(), POLLIN}};
    for (const Descriptor& peer : peers_) sources.push_back({peer.get(), POLLIN});
    if (poll(sources.data(), sources.size(), -1) < 0) continue;
    if (sources[0].revents != 0 || sources[1].revents != 0) return;
    auto source = sources.begin() + 3;
    for (auto peer = peers_.begin(); peer != peers_.end(); ++source) {
      const bool stays = source->revents == 0 || Answer(*peer).ok();
      if (!stays && owner_ == &*peer) owner_ = nullptr;
      peer = stays ? std::next(peer) : peers_.erase(peer);
    }
    if (sources[2].revents != 0) Accept();
  }
}

void Keeper::Accept() {
  Descriptor peer(accept4(listener_.get(), nullptr, nullptr, SOCK_NONBLOCK | SOCK_CLOEXEC));
  if (!peer.valid()) return absl::SleepFor(absl::Milliseconds(10));  // Out of descriptors.
  // Peers that say nothing must not keep others out.
  if (peers_.size() == kMaxPeers) {
    peers_.erase(std::next(peers_.begin(), owner_ == &peers_.front() ? 1 : 0));
  }
  peers_.push_back(std::move(peer));
}

absl::Status Keeper::Answer(const Descriptor& peer) {
  ABSL_ASSIGN_OR_RETURN(Packet request, ReceivePacket(peer.get()));
  const std::pair<std::string, std::string> words =
      absl::StrSplit(request.text, absl::MaxSplits(' ', 1));
  const auto& [verb, name] = words;
  if (verb == "get" || verb == "next") {
    const absl::MutexLock lock(mutex_);
    const auto found = verb == "get" ? held_.find(name) : held_.upper_bound(name);
    if (found == held_.end()) return SendPacket(peer.get(), "no");
    return SendPacket(peer.get(), "ok " + found->first, found->second->get());
  }
  if (verb == "claim" && claimable_ && owner_ == nullptr) {
    owner_ = &peer;
  } else if (verb == "put" && owner_ == &peer && request.descriptor.valid()) {
    Put(name, std::make_shared<Descriptor>(std::move(request.descriptor)));
  } else if (verb == "drop" && owner_ == &peer) {
    Drop(name);
  } else {
    return SendPacket(peer.get(), "no");
  }
  return SendPacket(peer.get(), "ok " + name);
}

void Keeper::Put(const std::string& name, std::shared_ptr<const Descriptor> descriptor) {
  const absl::MutexLock lock(mutex_);
  held_[name] = std::move(descriptor);
}

void Keeper::Drop(const std::string& name) {
  const absl::MutexLock lock(mutex_);
  held_.erase(name);
}

}  // namespace attnprep::service
