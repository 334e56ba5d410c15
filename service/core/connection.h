// A client's connection, and the ids that it holds.
#ifndef ATTNPREP_SERVICE_CORE_CONNECTION_H_
#define ATTNPREP_SERVICE_CORE_CONNECTION_H_

#include <array>
#include <atomic>
#include <cstdint>
#include <functional>
#include <memory>
#include <string>
#include <string_view>
#include <vector>

#include "absl/container/flat_hash_map.h"
#include "absl/status/status_macros.h"
#include "absl/status/statusor.h"
#include "absl/synchronization/mutex.h"
#include "attnprep/v1/sharing.pb.h"
#include "google/protobuf/repeated_field.h"
#include "runtime/shared_memory.h"
#include "service/options.h"
#include "service/scheduler/allocator.h"
#include "service/scheduler/resource.h"
#include "service/scheduler/scheduler.h"

namespace attnprep::service {

class ConnectionTable;

// Thread-safe. Once it is closed it holds no ids and takes no more.
class Connection {
 public:
  // Decides which limit an id counts against: max_leases, max_plans, or for each of the others
  // max_regions.
  enum class Kind { kRegion, kCache, kLease, kEvent, kPlan, kOther };
  using FenceMessages = google::protobuf::RepeatedPtrField<v1::Fence>;

  uint64_t id() const { return id_; }
  const std::string& client_name() const { return client_name_; }
  absl::Duration stall_timeout() const { return stall_timeout_; }
  const v1::Timelines& timelines() const { return timelines_; }
  // The queue of its calls. A number that Submit gives is a fence on timeline 0.
  const std::shared_ptr<Queue>& queue() const { return queue_; }

  // Its calls and copies whose RPCs are in progress.
  std::atomic<uint32_t>& calls() { return calls_; }

  // Returns the resource's id: a new one, unless `id` gives that of an earlier service.
  absl::StatusOr<uint64_t> Add(Kind kind, std::shared_ptr<Resource> resource, uint64_t id = 0);
  uint32_t Count(Kind kind) const;
  std::vector<uint64_t> Ids(Kind kind) const;

  // `what` names the kind of thing wanted, such as "region", and starts the error.
  template <typename T = Resource>
  absl::StatusOr<std::shared_ptr<T>> Find(uint64_t id, std::string_view what) const {
    ABSL_ASSIGN_OR_RETURN(std::shared_ptr<Resource> resource, FindAny(id, what));
    if (auto found = std::dynamic_pointer_cast<T>(std::move(resource))) return found;
    return WrongKind(id, what);
  }

  // All or none. The resources are kept until `after` is reached.
  absl::Status Release(absl::Span<const uint64_t> ids, Fences after = {});

  // Errors start with `field`.
  absl::StatusOr<Fences> ToFences(const FenceMessages& fences, std::string_view field) const;

  static absl::Status WrongKind(uint64_t id, std::string_view what);

 private:
  friend class ConnectionTable;
  struct IdEntry {
    Kind kind;
    std::shared_ptr<Resource> resource;
  };

  explicit Connection(ConnectionTable& table) : table_(table) {}
  absl::StatusOr<std::shared_ptr<Resource>> FindAny(uint64_t id, std::string_view what) const;
  void Close();

  ConnectionTable& table_;
  uint64_t id_ = 0;
  std::string client_name_;
  absl::Duration stall_timeout_;
  v1::Timelines timelines_;
  uint64_t* words_ = nullptr;
  std::shared_ptr<Queue> queue_;
  std::atomic<uint32_t> calls_ = 0;

  mutable absl::Mutex mutex_;
  absl::flat_hash_map<uint64_t, IdEntry> held_ ABSL_GUARDED_BY(mutex_);
  std::array<uint32_t, static_cast<int>(Kind::kOther) + 1> counts_ ABSL_GUARDED_BY(mutex_) = {};
  bool closed_ ABSL_GUARDED_BY(mutex_) = false;
};

// Thread-safe. It must outlive its connections and their work.
class ConnectionTable {
 public:
  static absl::StatusOr<std::unique_ptr<ConnectionTable>> Create(runtime::Device& device,
                                                                 const Options& options,
                                                                 Scheduler& scheduler,
                                                                 Allocator& allocator);

  // `on_failure` is called, once, if the connection fails. It should then be closed.
  absl::StatusOr<std::shared_ptr<Connection>> Open(
      std::string client_name, absl::Duration stall_timeout,
      std::function<void(const absl::Status&)> on_failure);
  void Close(uint64_t id);

  absl::StatusOr<std::shared_ptr<Connection>> Find(uint64_t id) const;
  std::vector<std::shared_ptr<Connection>> List() const;

  uint32_t epoch() const { return epoch_; }
  // Unique within this run of the service, and marked with its epoch.
  uint64_t NewId();

 private:
  friend class Connection;

  // Pages of timelines. Each is handed out only once, since a stalled client's stream may write it
  // at any later time. The block goes with the last of its connections.
  struct Block {
    std::unique_ptr<runtime::SharedMemory> memory;
    std::unique_ptr<runtime::Memory> pin;
    uint64_t used = 0;  // Bytes.
  };

  ConnectionTable(runtime::Device& device, const Options& options, Scheduler& scheduler,
                  Allocator& allocator);
  absl::Status StartBlock() ABSL_EXCLUSIVE_LOCKS_REQUIRED(block_mutex_);
  // Says why `id` was not found.
  absl::Status Unknown(uint64_t id, std::string_view what, std::string_view why) const;

  runtime::Device& device_;
  const Options& options_;
  Scheduler& scheduler_;
  Allocator& allocator_;
  const uint32_t epoch_;
  std::atomic<uint64_t> last_id_;
  absl::Mutex block_mutex_;
  std::shared_ptr<Block> block_ ABSL_GUARDED_BY(block_mutex_);
  mutable absl::Mutex mutex_;
  absl::flat_hash_map<uint64_t, std::shared_ptr<Connection>> open_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace attnprep::service

#endif  // ATTNPREP_SERVICE_CORE_CONNECTION_H_
