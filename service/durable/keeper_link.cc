#include "service/durable/keeper_link.h"

#include <poll.h>

#include <utility>

#include "absl/log/log.h"
#include "absl/status/status_macros.h"
#include "base/text.h"

namespace attnprep::service {
namespace {

constexpr absl::Duration kKeeperPoll = absl::Milliseconds(250);
constexpr std::string_view kAgreed = "ok ";

absl::StatusOr<Descriptor> ClaimKeeper(const std::string& path) {
  ABSL_ASSIGN_OR_RETURN(Descriptor keeper, ConnectPacketSocket(path));
  ABSL_ASSIGN_OR_RETURN(const Packet reply, ExchangePackets(keeper.get(), "claim"));
  if (reply.text.starts_with(kAgreed)) return keeper;
  return absl::UnavailableError("another service has the keeper at " + Quoted(path));
}

}  // namespace

absl::StatusOr<std::unique_ptr<KeeperLink>> KeeperLink::Open(const std::string& path,
                                                             NamedDescriptors& found) {
  ABSL_ASSIGN_OR_RETURN(Descriptor keeper, ClaimKeeper(path));
  for (std::string name;;) {
    ABSL_ASSIGN_OR_RETURN(Packet reply, ExchangePackets(keeper.get(), "next " + name));
    if (!reply.text.starts_with(kAgreed)) break;
    name = reply.text.substr(kAgreed.size());
    if (!reply.descriptor.valid()) {
      return absl::ResourceExhaustedError("cannot receive the descriptor of " + Quoted(name));
    }
    found[name] = std::make_shared<Descriptor>(std::move(reply.descriptor));
  }
  return std::unique_ptr<KeeperLink>(new KeeperLink(path, std::move(keeper), found));
}

KeeperLink::KeeperLink(std::string path, Descriptor keeper, NamedDescriptors held)
    : path_(std::move(path)),
      keeper_(std::move(keeper)),
      held_(std::move(held)),
      watcher_([this] { Watch(); }) {}

KeeperLink::~KeeperLink() {
  stop_.Notify();
  watcher_.join();
}

void KeeperLink::Set(const std::string& name, std::shared_ptr<const Descriptor> descriptor) {
  const absl::MutexLock lock(mutex_);
  held_[name] = std::move(descriptor);
  if (!keeper_.valid()) return;
  if (const absl::Status told = Tell(name); !told.ok()) Lose(told);
}

absl::Status KeeperLink::Tell(const std::string& name) {
  const Descriptor* descriptor = held_.at(name).get();
  ABSL_ASSIGN_OR_RETURN(const Packet reply,
                        descriptor != nullptr
                            ? ExchangePackets(keeper_.get(), "put " + name, descriptor->get())
                            : ExchangePackets(keeper_.get(), "drop " + name));
  if (!reply.text.starts_with(kAgreed)) return absl::UnavailableError("it refused " + Quoted(name));
  if (descriptor == nullptr) held_.erase(name);
  return absl::OkStatus();
}

void KeeperLink::Lose(const absl::Status& why) {
  keeper_ = Descriptor();
  LOG_IF(WARNING, connected_.exchange(false))
      << "Lost the keeper at " << Quoted(path_) << ": " << why.message()
      << ". Until one is back, the caches would not outlive this service";
}

void KeeperLink::Watch() {
  while (!stop_.WaitForNotificationWithTimeout(kKeeperPoll)) {
    if (connected_) {
      const absl::MutexLock lock(mutex_);
      pollfd ended = {keeper_.get(), POLLIN};
      if (poll(&ended, 1, 0) > 0) Lose(absl::UnavailableError("it has ended"));
      continue;
    }
    absl::StatusOr<Descriptor> keeper = ClaimKeeper(path_);
    if (!keeper.ok()) continue;
    const absl::MutexLock lock(mutex_);
    keeper_ = *std::move(keeper);
    absl::Status status;
    for (const auto& [name, descriptor] : NamedDescriptors(held_)) {
      if (status.ok()) status = Tell(name);
    }
    if (!status.ok()) Lose(status);
    connected_ = status.ok();
    LOG_IF(INFO, status.ok()) << "A keeper holds the caches again";
  }
}

}  // namespace attnprep::service
