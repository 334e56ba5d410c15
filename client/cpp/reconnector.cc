#include "client/cpp/reconnector.h"

#include "absl/functional/overload.h"
#include "absl/status/status_macros.h"
#include "absl/strings/str_cat.h"
#include "absl/time/clock.h"

namespace attnprep {

absl::StatusOr<std::unique_ptr<Reconnector>> Reconnector::Connect(const ClientOptions& options) {
  std::unique_ptr<Reconnector> reconnector(new Reconnector(options));
  ABSL_ASSIGN_OR_RETURN(auto connection, Connection::Open(options, reconnector->channel_));
  reconnector->device_ = connection->device();
  reconnector->Use(std::move(connection));
  return reconnector;
}

void Reconnector::Use(std::shared_ptr<Connection> connection) {
  const absl::MutexLock lock(mutex_);
  hellos_.push_back(connection->hello());
  current_ = std::move(connection);
}

const v1::ConnectResponse& Reconnector::hello() const {
  const absl::MutexLock lock(mutex_);
  return hellos_.back();
}

std::shared_ptr<Connection> Reconnector::current() const {
  const absl::MutexLock lock(mutex_);
  return current_;
}

std::shared_ptr<Connection> Reconnector::Usable() {
  if (current_ == nullptr || current_->hello().server().keeper().empty()) return current_;
  absl::Status status = current_->status();
  if (!absl::IsUnavailable(status)) return current_;
  lost_ = std::move(status);
  return nullptr;
}

absl::StatusOr<std::shared_ptr<Connection>> Reconnector::Take() {
  std::shared_ptr<Connection> usable = Usable();
  uint64_t& used =
      used_.try_emplace(std::this_thread::get_id(), hellos_.back().connection()).first->second;
  const uint64_t now = usable == nullptr ? 0 : usable->id();
  if (used != 0 && used != now) {
    used = 0;
    return lost_;
  }
  used = now;
  return usable;
}

absl::StatusOr<std::shared_ptr<Connection>> Reconnector::Live() {
  const absl::Time deadline = absl::Now() + options_.reconnect_timeout;
  while (true) {
    {
      const absl::MutexLock lock(mutex_);
      if (auto taken = Take(); !taken.ok() || *taken != nullptr) return taken;
    }
    absl::Status tried = TryNextService();
    if (tried.ok()) continue;
    if (!absl::IsUnavailable(tried) || absl::Now() >= deadline) return tried;
    absl::SleepFor(absl::Milliseconds(10));
  }
}

absl::Status Reconnector::status() {
  const absl::MutexLock lock(mutex_);
  ABSL_ASSIGN_OR_RETURN(const auto connection, Take());
  return connection == nullptr ? lost_ : connection->status();
}

absl::Status Reconnector::TryNextService() {
  const absl::MutexLock attempt(attempt_mutex_);
  std::shared_ptr<Connection> connection;
  {
    const absl::MutexLock lock(mutex_);
    if (Usable() != nullptr) return absl::OkStatus();
    connection.swap(current_);
  }
  connection.reset();  // The next service may need the memory of this one's workspace.
  ABSL_ASSIGN_OR_RETURN(connection, Connection::Open(options_, channel_));
  if (const v1::DeviceInfo& next = connection->hello().server().device();
      next.gpu_uuid() != device_->info().gpu_uuid()) {
    return absl::FailedPreconditionError(absl::StrCat("the next service runs on another device, ",
                                                      next.name(), "; make a new client"));
  }
  Connection::Stub stub(channel_);
  const auto send = absl::Overload(
      [&](v1::OpenCacheRequest& request) {
        return connection->Call(stub, &Connection::Stub::OpenCache, request).status();
      },
      [&](v1::RegisterRegionRequest& request) {
        return connection->Call(stub, &Connection::Stub::RegisterRegion, request).status();
      });
  for (auto& [id, reopen] : kept_) {
    // If it is refused, so is every use of its id, as one from before the restart.
    absl::Status sent = std::visit(send, reopen);
    if (absl::IsUnavailable(sent) || absl::IsDeadlineExceeded(sent)) return sent;
  }
  Use(std::move(connection));
  return absl::OkStatus();
}

absl::Status Reconnector::Keep(const Connection& connection, uint64_t id, Reopen reopen) {
  const absl::MutexLock attempt(attempt_mutex_);
  if (current().get() != &connection) return connection.status();
  kept_[id] = std::move(reopen);
  return absl::OkStatus();
}

std::shared_ptr<Connection> Reconnector::Forget(absl::Span<const uint64_t> ids) {
  const absl::MutexLock attempt(attempt_mutex_);
  for (const uint64_t id : ids) kept_.erase(id);
  return current();
}

}  // namespace attnprep
