#include "service/prefixes/directory.h"

#include <algorithm>

#include "absl/status/status_macros.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_join.h"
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

}  // namespace

absl::StatusOr<std::shared_ptr<DirectoryHold>> Directory::Join(
    const v1::OpenDirectoryRequest& request, const std::string& client_name) {
  ABSL_RETURN_IF_ERROR(CheckRequest(request));
  if (const auto holders = Holders(); !holders.empty() && request.engine() != engine_) {
    const auto quote = [](std::string* out, const std::string& name) { *out += Quoted(name); };
    return absl::FailedPreconditionError(
        absl::StrFormat("another engine still holds cache %s, through %s", Quoted(cache_),
                        absl::StrJoin(holders, ", ", quote)));
  }
  std::map<std::string, std::string> identity(request.identity().begin(), request.identity().end());
  if (request.blocks() != 0 && (request.blocks() != blocks_ || identity != identity_)) {
    // New memory, so that a process that still maps the old records cannot publish into these.
    ABSL_ASSIGN_OR_RETURN(auto memory,
                          runtime::SharedMemory::Create(sizeof(DirectoryHeader) +
                                                        sizeof(PrefixRecord) * request.blocks()));
    memory_ = std::move(memory);
    blocks_ = request.blocks();
    identity_ = std::move(identity);
  }
  engine_ = request.engine();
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
