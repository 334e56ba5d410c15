#include "service/prefixes/directory.h"

#include <fcntl.h>

#include <algorithm>

#include "absl/log/log.h"
#include "absl/status/status_macros.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_join.h"
#include "attnprep/v1/durable.pb.h"
#include "base/text.h"
#include "runtime/words.h"

namespace attnprep::service {
namespace {

constexpr uint32_t kMaxBlocks = 1 << 24;
constexpr size_t kMaxEngineBytes = 128;
constexpr size_t kMaxIdentityBytes = 4096;

absl::Status CheckRequest(const v1::OpenDirectoryRequest& request) {
  if (request.engine().empty() || request.engine().size() > kMaxEngineBytes) {
    return absl::InvalidArgumentError(absl::StrFormat("engine has %d bytes, but must have 1 to %d",
                                                      request.engine().size(), kMaxEngineBytes));
  }
  if (request.blocks() > kMaxBlocks) {
    return absl::InvalidArgumentError(
        absl::StrFormat("blocks is %d, but the most is %d", request.blocks(), kMaxBlocks));
  }
  if ((request.blocks() == 0) != request.identity().empty()) {
    return absl::InvalidArgumentError("give both blocks and identity, or neither");
  }
  size_t bytes = 0;
  for (const auto& [name, value] : request.identity()) bytes += name.size() + value.size();
  if (bytes > kMaxIdentityBytes) {
    return absl::InvalidArgumentError(
        absl::StrFormat("identity has %d bytes, but the most is %d", bytes, kMaxIdentityBytes));
  }
  return absl::OkStatus();
}

uint64_t DirectoryBytes(uint32_t blocks) {
  return sizeof(DirectoryHeader) + sizeof(PrefixRecord) * blocks;
}

}  // namespace

Directory::Directory(std::string cache, const std::shared_ptr<KeptCache>& kept)
    : cache_(std::move(cache)), kept_(kept) {
  const absl::Status restored = kept != nullptr ? Restore(*kept) : absl::OkStatus();
  LOG_IF(WARNING, !restored.ok()) << "The prefixes of cache " << Quoted(cache_)
                                  << " are lost: " << restored.message();
}

Directory::~Directory() {
  const std::shared_ptr<KeptCache> kept = kept_.lock();
  if (memory_ != nullptr) memory_->set_owns_name(kept == nullptr || kept->deleted());
}

absl::Status Directory::Restore(KeptCache& kept) {
  ABSL_ASSIGN_OR_RETURN(const auto records, kept.journal(KeptCache::Section::kPrefixes).Read());
  if (records.empty()) return absl::OkStatus();
  v1::DurableDirectory saved;
  if (!saved.ParseFromString(records[0])) return absl::DataLossError("their record is damaged");
  ABSL_ASSIGN_OR_RETURN(
      memory_, runtime::SharedMemory::Open(saved.shm_name(), 0, DirectoryBytes(saved.blocks())));
  memory_->set_owns_name(true);
  engine_ = saved.engine();
  engine_inherited_ = true;
  identity_.insert(saved.identity().begin(), saved.identity().end());
  blocks_ = saved.blocks();
  return absl::OkStatus();
}

void Directory::Save() const {
  const std::shared_ptr<KeptCache> kept = kept_.lock();
  if (kept == nullptr || memory_ == nullptr) return;
  v1::DurableDirectory saved;
  saved.set_engine(engine_);
  saved.mutable_identity()->insert(identity_.begin(), identity_.end());
  saved.set_blocks(blocks_);
  saved.set_shm_name(memory_->name());
  kept->journal(KeptCache::Section::kPrefixes).Reset(saved.SerializeAsString());
}

// Its connections ended with the last service, but its locks last as long as its processes do.
absl::Status Directory::CheckEarlierEngineGone() const {
  ABSL_ASSIGN_OR_RETURN(const Descriptor file, memory_->LockName());
  struct flock other = {.l_type = F_WRLCK, .l_whence = SEEK_SET};
  if (fcntl(file.get(), F_OFD_GETLK, &other) != 0 || other.l_type == F_UNLCK) {
    return absl::OkStatus();
  }
  return absl::FailedPreconditionError(absl::StrFormat(
      "another engine still holds cache %s, from before the service restarted", Quoted(cache_)));
}

// New memory, so that a process that still maps the old records cannot publish into these.
absl::Status Directory::Replace(uint32_t blocks) {
  ABSL_ASSIGN_OR_RETURN(auto memory, runtime::SharedMemory::Create(DirectoryBytes(blocks)));
  if (const std::shared_ptr<KeptCache> kept = kept_.lock()) {
    ABSL_ASSIGN_OR_RETURN(Descriptor lock, memory->LockName());
    kept->journal(KeptCache::Section::kPrefixes).Clear();
    kept->KeepDirectory(std::move(lock));
  }
  memory_ = std::move(memory);
  blocks_ = blocks;
  return absl::OkStatus();
}

absl::StatusOr<std::shared_ptr<DirectoryHold>> Directory::Join(
    const v1::OpenDirectoryRequest& request, const std::string& client_name) {
  ABSL_RETURN_IF_ERROR(CheckRequest(request));
  if (const auto holders = Holders(); !holders.empty() && request.engine() != engine_) {
    const auto quote = [](std::string* out, const std::string& name) { *out += Quoted(name); };
    return absl::FailedPreconditionError(
        absl::StrFormat("another engine still holds cache %s, through %s", Quoted(cache_),
                        absl::StrJoin(holders, ", ", quote)));
  }
  if (engine_inherited_ && request.engine() != engine_) {
    ABSL_RETURN_IF_ERROR(CheckEarlierEngineGone());
  }
  std::map<std::string, std::string> identity(request.identity().begin(), request.identity().end());
  if (request.blocks() != 0 && (request.blocks() != blocks_ || identity != identity_)) {
    ABSL_RETURN_IF_ERROR(Replace(request.blocks()));
    identity_ = std::move(identity);
  }
  engine_inherited_ &= request.engine() == engine_;
  engine_ = request.engine();
  Save();
  std::erase_if(holds_, [](const auto& hold) { return hold.expired(); });
  auto hold = std::make_shared<DirectoryHold>(client_name);
  holds_.push_back(hold);
  return hold;
}

void Directory::Clear() {
  for (PrefixRecord& record : records()) runtime::Store(&record.tokens, 0);
}

v1::DirectoryInfo Directory::Info() const {
  v1::DirectoryInfo info;
  info.set_cache(cache_);
  info.mutable_identity()->insert(identity_.begin(), identity_.end());
  info.set_blocks(blocks_);
  for (std::string& name : Holders()) info.add_holders(std::move(name));
  if (memory_ == nullptr) return info;
  info.set_published(std::ranges::count_if(
      records(), [](const PrefixRecord& record) { return runtime::Load(&record.tokens) != 0; }));
  const auto* header = reinterpret_cast<const DirectoryHeader*>(memory_->bytes().data());
  info.set_adopted(runtime::Load(&header->adopted));
  info.set_reused(runtime::Load(&header->reused));
  return info;
}

std::span<PrefixRecord> Directory::records() const {
  if (memory_ == nullptr) return {};
  return {reinterpret_cast<PrefixRecord*>(memory_->bytes().data() + sizeof(DirectoryHeader)),
          blocks_};
}

std::vector<std::string> Directory::Holders() const {
  std::vector<std::string> names;
  for (const auto& weak : holds_) {
    if (const auto hold = weak.lock()) names.push_back(hold->client_name());
  }
  return names;
}

}  // namespace attnprep::service
