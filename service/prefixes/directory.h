// Which of a cache's blocks holds which prefix.
#ifndef ATTNPREP_SERVICE_PREFIXES_DIRECTORY_H_
#define ATTNPREP_SERVICE_PREFIXES_DIRECTORY_H_

#include <cstdint>
#include <map>
#include <memory>
#include <span>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "attnprep/v1/prefixes.pb.h"
#include "runtime/shared_memory.h"
#include "service/durable/durable_store.h"
#include "service/scheduler/resource.h"

namespace attnprep::service {

// The shared memory is one header, then a record for each block. The engine writes both, so the
// service takes no size or address from them.
struct DirectoryHeader {
  uint64_t adopted;
  uint64_t reused;
  uint64_t unused[6];
};

struct PrefixRecord {
  uint32_t tokens;  // 0 for no prefix. It is cleared first and set last.
  uint16_t group;
  uint16_t hash_bytes;
  uint64_t last_use;
  uint8_t hash[48];
};
static_assert(sizeof(DirectoryHeader) == 64 && sizeof(PrefixRecord) == 64);

// While one lives, no other engine can join its directory.
class DirectoryHold final : public Resource {
 public:
  explicit DirectoryHold(std::string client_name) : client_name_(std::move(client_name)) {}
  const std::string& client_name() const { return client_name_; }

 private:
  const std::string client_name_;
};

// Not thread-safe.
class Directory {
 public:
  // With `kept` it outlives the service, and starts as the last service left it.
  Directory(std::string cache, const std::shared_ptr<KeptCache>& kept);
  Directory(Directory&&) = default;
  ~Directory();

  // Does what OpenDirectoryRequest says. On an error nothing has changed.
  absl::StatusOr<std::shared_ptr<DirectoryHold>> Join(const v1::OpenDirectoryRequest& request,
                                                      const std::string& client_name);
  void Clear();

  v1::DirectoryInfo Info() const;
  // A record that changes meanwhile may be torn, until the next copy.
  std::vector<PrefixRecord> Copy() const { return {records().begin(), records().end()}; }
  std::string shm_name() const { return memory_ ? memory_->name() : ""; }

 private:
  absl::Status Restore(KeptCache& kept);
  absl::Status CheckEarlierEngineGone() const;
  absl::Status Replace(uint32_t blocks);
  void Save() const;
  std::span<PrefixRecord> records() const;
  std::vector<std::string> Holders() const;

  std::string cache_;
  std::weak_ptr<KeptCache> kept_;  // Weak, since it holds the cache's memory.
  std::string engine_;
  bool engine_inherited_ = false;  // It joined under an earlier service, and may lack a hold here.
  std::vector<std::weak_ptr<DirectoryHold>> holds_;
  std::map<std::string, std::string> identity_;
  uint32_t blocks_ = 0;
  std::unique_ptr<runtime::SharedMemory> memory_;  // Null while there are no blocks.
};

}  // namespace attnprep::service

#endif  // ATTNPREP_SERVICE_PREFIXES_DIRECTORY_H_
