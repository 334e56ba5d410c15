// Holds descriptors by name, so that the memory behind them outlives the process that made it.
//
// A request is one packet, "VERB NAME". The reply is "ok NAME" or "no". Keepers outlive upgrades,
// so none of this may change.
//
//   get NAME    The reply carries that descriptor.
//   next NAME   Likewise for the first name after NAME, which may be empty.
//   claim       Makes this connection the owner until it ends, unless there is one.
//   put NAME    The owner's. Keeps the request's descriptor, in place of any of that name.
//   drop NAME   The owner's. Closes it, if it is there.
#ifndef ATTNPREP_SERVICE_KEEPER_KEEPER_H_
#define ATTNPREP_SERVICE_KEEPER_KEEPER_H_

#include <sys/types.h>

#include <list>
#include <map>
#include <memory>
#include <optional>
#include <string>

#include "absl/status/statusor.h"
#include "absl/synchronization/mutex.h"
#include "base/descriptor.h"
#include "base/files.h"

namespace attnprep::service {

using NamedDescriptors = std::map<std::string, std::shared_ptr<const Descriptor>>;

// Thread-safe, with one Serve at a time. It never waits for a peer.
class Keeper {
 public:
  struct Access {
    bool claimable = true;       // Otherwise only this process changes what it holds.
    std::optional<gid_t> group;  // May connect, besides this user.
  };

  // ALREADY_EXISTS if another keeper has the path.
  static absl::StatusOr<std::unique_ptr<Keeper>> Listen(const std::string& path, Access access);

  // Answers requests until one of these can be read, or is hung up.
  void Serve(int stop, int other_stop = -1);

  void Put(const std::string& name, std::shared_ptr<const Descriptor> descriptor);
  void Drop(const std::string& name);

 private:
  Keeper() = default;
  void Accept();
  absl::Status Answer(const Descriptor& peer);

  bool claimable_ = false;
  std::unique_ptr<File> lock_;
  Descriptor listener_;
  std::list<Descriptor> peers_;  // Oldest first.
  const Descriptor* owner_ = nullptr;
  absl::Mutex mutex_;
  NamedDescriptors held_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace attnprep::service

#endif  // ATTNPREP_SERVICE_KEEPER_KEEPER_H_
