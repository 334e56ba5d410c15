#include "service/core/connection.h"

#include <random>
#include <utility>

#include "absl/strings/str_format.h"
#include "base/text.h"
#include "runtime/words.h"

namespace attnprep::service {
namespace {

constexpr int kEpochShift = 48;
constexpr uint64_t kBelowEpoch = (uint64_t{1} << kEpochShift) - 1;
constexpr int kMaxFences = 16;
constexpr size_t kMaxClientName = 128;
constexpr uint64_t kBlockBytes = 64 * runtime::kTimelineBytes;

uint64_t RandomBits() {
  std::random_device random;
  return uint64_t{random()} << 32 | random();
}

}  // namespace

absl::StatusOr<uint64_t> Connection::Add(Kind kind, std::shared_ptr<Resource> resource,
                                         uint64_t id) {
  const Options& options = table_.options_;
  const auto [limit, flag] = kind == Kind::kLease  ? std::pair(options.max_leases, "max_leases")
                             : kind == Kind::kPlan ? std::pair(options.max_plans, "max_plans")
                                                   : std::pair(options.max_regions, "max_regions");
  const absl::MutexLock lock(mutex_);
  if (closed_) return absl::FailedPreconditionError("the connection is closed");
  uint32_t& count = counts_[static_cast<int>(kind)];
  if (count >= limit) {
    return absl::ResourceExhaustedError(absl::StrFormat(
        "the connection holds %d such ids, the most that --%s allows; release some", count, flag));
  }
  if (held_.contains(id)) return absl::AlreadyExistsError(absl::StrCat("id ", id, " is in use"));
  while (id == 0 || held_.contains(id)) id = table_.NewId();
  ++count;
  held_[id] = {kind, std::move(resource)};
  return id;
}

uint32_t Connection::Count(Kind kind) const {
  const absl::MutexLock lock(mutex_);
  return counts_[static_cast<int>(kind)];
}

std::vector<uint64_t> Connection::Ids(Kind kind) const {
  const absl::MutexLock lock(mutex_);
  std::vector<uint64_t> ids;
  for (const auto& [id, held] : held_) {
    if (held.kind == kind) ids.push_back(id);
  }
  return ids;
}

absl::StatusOr<std::shared_ptr<Resource>> Connection::FindAny(uint64_t id,
                                                              std::string_view what) const {
  const absl::MutexLock lock(mutex_);
  if (const auto found = held_.find(id); found != held_.end()) return found->second.resource;
  return table_.Unknown(id, what, "it was released, or belongs to another connection");
}

absl::Status Connection::WrongKind(uint64_t id, std::string_view what) {
  return absl::InvalidArgumentError(absl::StrFormat("%s %d is the id of something else", what, id));
}

absl::Status Connection::Release(absl::Span<const uint64_t> ids, Fences after) {
  Holds released;
  for (const uint64_t id : ids) {
    ABSL_ASSIGN_OR_RETURN(released.emplace_back(), FindAny(id, "id"));
  }
  if (!after.empty()) {
    ABSL_RETURN_IF_ERROR(table_.scheduler_.HoldUntil(queue_, std::move(after), released));
  }
  const absl::MutexLock lock(mutex_);
  for (const uint64_t id : ids) {
    if (const auto node = held_.extract(id)) --counts_[static_cast<int>(node.mapped().kind)];
  }
  return absl::OkStatus();
}

absl::StatusOr<Fences> Connection::ToFences(const FenceMessages& fences,
                                            std::string_view field) const {
  if (fences.size() > kMaxFences) {
    return absl::InvalidArgumentError(
        absl::StrFormat("%s has %d fences, but the most is %d", field, fences.size(), kMaxFences));
  }
  Fences checked;
  for (const v1::Fence& fence : fences) {
    const auto where = [&] { return absl::StrCat(field, "[", checked.size(), "]."); };
    const uint32_t timeline = fence.timeline();
    if (fence.event() != 0) {
      auto event = Find<SharedEvent>(fence.event(), "event");
      if (!event.ok()) return Prefixed(where(), event.status());
      checked.push_back({.event = *std::move(event)});
    } else if (timeline >= runtime::kTimelines ||
               (timeline != runtime::kDoneTimeline && timeline < runtime::kFirstClientTimeline)) {
      return absl::InvalidArgumentError(
          absl::StrFormat("%stimeline is %d, but must be 0, or from %d to %d", where(), timeline,
                          runtime::kFirstClientTimeline, runtime::kTimelines - 1));
    } else if (fence.value() >= runtime::kEndOfTime) {
      return absl::InvalidArgumentError(
          absl::StrFormat("%svalue is %d, but must be below 2^62", where(), fence.value()));
    } else {
      checked.push_back({.word = words_ + timeline, .value = fence.value()});
    }
  }
  return checked;
}

void Connection::Close() {
  table_.scheduler_.Close(queue_);
  absl::flat_hash_map<uint64_t, IdEntry> released;  // Destroyed after the lock is let go.
  const absl::MutexLock lock(mutex_);
  closed_ = true;
  counts_ = {};
  released.swap(held_);
}

absl::StatusOr<std::unique_ptr<ConnectionTable>> ConnectionTable::Create(runtime::Device& device,
                                                                         const Options& options,
                                                                         Scheduler& scheduler,
                                                                         Allocator& allocator) {
  std::unique_ptr<ConnectionTable> table(
      new ConnectionTable(device, options, scheduler, allocator));
  const absl::MutexLock lock(table->block_mutex_);
  ABSL_RETURN_IF_ERROR(table->StartBlock());
  return table;
}

absl::Status ConnectionTable::StartBlock() {
  auto block = std::make_unique<Block>();
  ABSL_ASSIGN_OR_RETURN(block->memory, runtime::SharedMemory::Create(kBlockBytes));
  ABSL_ASSIGN_OR_RETURN(block->pin, device_.Pin(block->memory->bytes()));
  block_ = allocator_.Adopt(std::move(block));
  return absl::OkStatus();
}

// The top bit stays clear, for languages without unsigned integers. Ids start at a random point,
// so that they differ from the last run's even if the epoch does not.
ConnectionTable::ConnectionTable(runtime::Device& device, const Options& options,
                                 Scheduler& scheduler, Allocator& allocator)
    : device_(device),
      options_(options),
      scheduler_(scheduler),
      allocator_(allocator),
      epoch_(1 + RandomBits() % 0x7fff),
      last_id_(RandomBits() & (kBelowEpoch >> 1)) {}

uint64_t ConnectionTable::NewId() { return uint64_t{epoch_} << kEpochShift | ++last_id_; }

absl::StatusOr<std::shared_ptr<Connection>> ConnectionTable::Open(
    std::string client_name, absl::Duration stall_timeout,
    std::function<void(const absl::Status&)> on_failure) {
  if (client_name.size() > kMaxClientName) {
    return absl::InvalidArgumentError(absl::StrFormat(
        "client_name has %d bytes, but the most is %d", client_name.size(), kMaxClientName));
  }
  absl::Status full = absl::ResourceExhaustedError(absl::StrFormat(
      "%d connections are open, the most that --max_connections allows", options_.max_connections));
  std::shared_ptr<Connection> connection(new Connection(*this));
  std::shared_ptr<Block> block;
  {
    const absl::MutexLock lock(block_mutex_);
    if (block_->used == kBlockBytes) {
      ABSL_RETURN_IF_ERROR(StartBlock());
    }
    block = block_;
    const uint64_t page = std::exchange(block->used, block->used + runtime::kTimelineBytes);
    connection->words_ = reinterpret_cast<uint64_t*>(block->memory->bytes().data() + page);
    connection->timelines_.set_shm_name(block->memory->name());
    connection->timelines_.set_offset(page);
  }
  // Random, since knowing it is all that it takes to act as this client.
  connection->id_ = uint64_t{epoch_} << kEpochShift | (RandomBits() & kBelowEpoch);
  connection->client_name_ = std::move(client_name);
  connection->stall_timeout_ = stall_timeout;
  ABSL_ASSIGN_OR_RETURN(connection->queue_,
                        scheduler_.NewQueue({.stall_timeout = stall_timeout,
                                             .timelines = connection->words_,
                                             .keep = std::move(block),
                                             .on_failure = std::move(on_failure)}));
  const absl::MutexLock lock(mutex_);
  if (open_.size() >= options_.max_connections) return full;
  open_[connection->id()] = connection;
  return connection;
}

void ConnectionTable::Close(uint64_t id) {
  mutex_.lock();
  const auto node = open_.extract(id);
  mutex_.unlock();
  if (node) node.mapped()->Close();
}

absl::StatusOr<std::shared_ptr<Connection>> ConnectionTable::Find(uint64_t id) const {
  const absl::ReaderMutexLock lock(mutex_);
  if (const auto found = open_.find(id); found != open_.end()) return found->second;
  return Unknown(id, "connection", "its Connect stream has ended; connect again and hold it open");
}

std::vector<std::shared_ptr<Connection>> ConnectionTable::List() const {
  const absl::ReaderMutexLock lock(mutex_);
  std::vector<std::shared_ptr<Connection>> connections;
  connections.reserve(open_.size());
  for (const auto& [id, connection] : open_) connections.push_back(connection);
  return connections;
}

absl::Status ConnectionTable::Unknown(uint64_t id, std::string_view what,
                                      std::string_view why) const {
  const uint64_t epoch = id >> kEpochShift;
  if (epoch == 0) {
    return absl::InvalidArgumentError(
        absl::StrFormat("%s is %d, which is no id that the service gave", what, id));
  }
  if (epoch != epoch_) {
    return absl::FailedPreconditionError(absl::StrFormat(
        "%s %d is from another service, or from before this one restarted; connect again", what,
        id));
  }
  return absl::NotFoundError(absl::StrFormat("%s %d is unknown: %s", what, id, why));
}

}  // namespace attnprep::service
