#ifndef ATTNPREP_SERVICE_SERVER_SERVER_H_
#define ATTNPREP_SERVICE_SERVER_SERVER_H_

#include <atomic>
#include <functional>
#include <memory>
#include <string>
#include <vector>

#include "absl/functional/function_ref.h"
#include "absl/status/statusor.h"
#include "absl/synchronization/mutex.h"
#include "absl/time/time.h"
#include "service/options.h"

namespace grpc {
class Server;
class Service;
}  // namespace grpc

namespace prometheus {
class Collectable;
class Exposer;
}  // namespace prometheus

namespace attnprep::v1 {
class CreateCacheRequest;
}

namespace attnprep::runtime {
class Device;
}

namespace attnprep::service {

class Core;
class DurableStore;
class KeptCache;
class Listeners;
class SequenceStore;
class SnapshotDir;
class TransferStore;

// A running service: gRPC with health and reflection, and /metrics. Not thread-safe.
class Server {
 public:
  // What the process does for it.
  struct Host {
    // Called, on any thread, if the device becomes unusable. The server then refuses all calls, and
    // should be stopped.
    std::function<void()> on_fatal;
    // Waits for up to that long, and returns whether the service has been asked to stop.
    std::function<bool(absl::Duration)> stop_wanted;
    // Optional. Gives the device in place of Options::device.
    std::function<std::unique_ptr<runtime::Device>()> open_device;
    // Optional. Called at each point of a write to durable metadata.
    std::function<void()> on_metadata_write;
  };

  // Returns once it is ready for calls: it has its memory, its declared caches and its snapshot.
  // CANCELLED if it was asked to stop before that.
  static absl::StatusOr<std::unique_ptr<Server>> Start(const Options& options, Host host);
  // Closes all connections, and waits for the work that is on the device.
  ~Server();

  // Goes unready, lets the work in flight finish, closes the connections and saves the snapshot.
  // Call it at most once. An error means that the device has failed, or the snapshot.
  absl::Status Stop(absl::Duration drain_timeout);

  // One line: the device and the addresses.
  std::string Describe() const;

 private:
  Server(Options options, Host host);
  absl::Status Init();
  // Returns the caches that the keeper holds.
  absl::StatusOr<std::vector<std::shared_ptr<KeptCache>>> JoinKeeper();
  absl::Status CreateCache(v1::CreateCacheRequest request, bool wait);
  // Repeats `take` for as long as memory is short, up to Options::memory_wait after the start.
  absl::Status WaitForMemory(absl::FunctionRef<absl::Status()> take);
  absl::Status CheckStop(absl::Duration wait) const;
  absl::Status ServeMetrics();
  absl::Status ServeRpcs();
  void SetDrained(bool drained);
  void Drain(absl::Time deadline);
  void CloseRpcs();

  const Options options_;
  const Host host_;
  const absl::Time start_ = absl::Now();
  std::unique_ptr<Listeners> listeners_;
  std::unique_ptr<SnapshotDir> snapshots_;  // Null without --snapshot_dir.
  std::unique_ptr<DurableStore> durable_;   // Null without --keeper.
  std::unique_ptr<Core> core_;
  std::unique_ptr<SequenceStore> sequences_;
  std::unique_ptr<TransferStore> transfers_;
  std::vector<std::unique_ptr<grpc::Service>> services_;
  std::atomic<bool> serving_ = false;
  std::shared_ptr<prometheus::Collectable> metrics_;
  std::unique_ptr<prometheus::Exposer> exposer_;
  absl::Mutex
      mutex_;  // Keeps SetDrained from another of its kind, and from `grpc_` as it is filled.
  std::vector<std::unique_ptr<grpc::Server>> grpc_;
};

}  // namespace attnprep::service

#endif  // ATTNPREP_SERVICE_SERVER_SERVER_H_
