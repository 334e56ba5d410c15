#ifndef ATTNPREP_SERVICE_DURABLE_KEEPER_LINK_H_
#define ATTNPREP_SERVICE_DURABLE_KEEPER_LINK_H_

#include <atomic>
#include <memory>
#include <string>
#include <thread>

#include "absl/status/statusor.h"
#include "absl/synchronization/mutex.h"
#include "absl/synchronization/notification.h"
#include "service/keeper/keeper.h"

namespace attnprep::service {

// A service's claim on its keeper. It holds all that the keeper should, and gives that to the next
// keeper if this one dies. Thread-safe.
class KeeperLink {
 public:
  // Adds what the keeper holds to `found`. UNAVAILABLE if there is none, or it has another service.
  static absl::StatusOr<std::unique_ptr<KeeperLink>> Open(const std::string& path,
                                                          NamedDescriptors& found);
  ~KeeperLink();

  // Returns once the keeper has it, or has been given up on. Null takes the name away.
  void Set(const std::string& name, std::shared_ptr<const Descriptor> descriptor);
  // Whether a keeper holds it all.
  bool connected() const { return connected_; }

 private:
  KeeperLink(std::string path, Descriptor keeper, NamedDescriptors held);
  absl::Status Tell(const std::string& name) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  void Lose(const absl::Status& why) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  void Watch();

  const std::string path_;
  std::atomic<bool> connected_ = true;
  absl::Mutex mutex_;
  Descriptor keeper_ ABSL_GUARDED_BY(mutex_);
  NamedDescriptors held_ ABSL_GUARDED_BY(mutex_);  // Null until the keeper has dropped it too.
  absl::Notification stop_;
  std::thread watcher_;
};

}  // namespace attnprep::service

#endif  // ATTNPREP_SERVICE_DURABLE_KEEPER_LINK_H_
