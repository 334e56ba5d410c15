#ifndef ATTNPREP_CLIENT_CPP_RECONNECTOR_H_
#define ATTNPREP_CLIENT_CPP_RECONNECTOR_H_

#include <cstdint>
#include <deque>
#include <memory>
#include <thread>
#include <utility>
#include <variant>

#include "absl/container/flat_hash_map.h"
#include "absl/status/statusor.h"
#include "absl/synchronization/mutex.h"
#include "client/cpp/connection.h"

namespace attnprep {

// Holds a Client's connection, and replaces it when a service with a keeper has gone. Thread-safe.
class Reconnector {
 public:
  // What gives an id its meaning in the next service.
  using Reopen = std::variant<v1::OpenCacheRequest, v1::RegisterRegionRequest>;

  static absl::StatusOr<std::unique_ptr<Reconnector>> Connect(const ClientOptions& options);

  const ClientOptions& options() const { return options_; }
  const std::shared_ptr<grpc::Channel>& channel() const { return channel_; }
  runtime::Device& device() const { return *device_; }
  // Of the latest connection. The reference lasts as long as this object.
  const v1::ConnectResponse& hello() const;
  // It may have ended, and is null while the next service is awaited.
  std::shared_ptr<Connection> current() const;

  // Waits for the next service if need be. The first time that a thread comes here or to status()
  // after its connection was lost, it gets the loss, even if another thread has reconnected.
  absl::StatusOr<std::shared_ptr<Connection>> Live();
  absl::Status status();

  // Carries an id that `connection` gave over to later services, until it is forgotten.
  absl::Status Keep(const Connection& connection, uint64_t id, Reopen reopen);
  // Returns the connection on which to give the ids up, or null.
  std::shared_ptr<Connection> Forget(absl::Span<const uint64_t> ids);

 private:
  explicit Reconnector(ClientOptions options)
      : options_(std::move(options)), channel_(OpenChannel(options_)) {}
  void Use(std::shared_ptr<Connection> connection);
  // Null if it is to be replaced.
  std::shared_ptr<Connection> Usable() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  // Usable, and notes it as this thread's. An error if the thread has not heard of a loss.
  absl::StatusOr<std::shared_ptr<Connection>> Take() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  absl::Status TryNextService();

  const ClientOptions options_;
  const std::shared_ptr<grpc::Channel> channel_;
  std::shared_ptr<runtime::Device> device_;  // The first connection's. Handles' memory needs it.

  // Held through an attempt, so that no id is released between its reopening and the switch.
  absl::Mutex attempt_mutex_ ABSL_ACQUIRED_BEFORE(mutex_);
  absl::flat_hash_map<uint64_t, Reopen> kept_ ABSL_GUARDED_BY(attempt_mutex_);

  mutable absl::Mutex mutex_;
  std::shared_ptr<Connection> current_ ABSL_GUARDED_BY(mutex_);
  std::deque<v1::ConnectResponse> hellos_ ABSL_GUARDED_BY(mutex_);
  absl::Status lost_ ABSL_GUARDED_BY(mutex_);  // Why the last connection ended.
  // The connection that each thread used last, or 0 once it has heard of that one's loss.
  absl::flat_hash_map<std::thread::id, uint64_t> used_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace attnprep

#endif  // ATTNPREP_CLIENT_CPP_RECONNECTOR_H_
