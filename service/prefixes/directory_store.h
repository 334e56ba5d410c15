// The directories of a service's caches.
#ifndef ATTNPREP_SERVICE_PREFIXES_DIRECTORY_STORE_H_
#define ATTNPREP_SERVICE_PREFIXES_DIRECTORY_STORE_H_

#include <map>
#include <memory>
#include <string>
#include <vector>

#include "absl/synchronization/mutex.h"
#include "service/core/core.h"
#include "service/prefixes/directory.h"
#include "service/sequences/sequence_store.h"

namespace attnprep::service {

// A directory is made when it is first opened, and ends with its cache. That of a managed cache is
// its prefix tree. Thread-safe.
class DirectoryStore {
 public:
  DirectoryStore(Core& core, SequenceStore& sequences);

  absl::StatusOr<v1::OpenDirectoryResponse> Open(Connection& connection,
                                                 const v1::OpenDirectoryRequest& request);
  std::vector<v1::DirectoryInfo> List();
  absl::Status Clear(const std::string& cache);
  absl::StatusOr<std::vector<PrefixRecord>> Read(const std::string& cache);

 private:
  struct Entry {
    std::weak_ptr<Cache> cache;
    Directory directory;
    uint64_t adopted = 0;  // These two are in the metrics already.
    uint64_t reused = 0;
  };

  // Adds what engines have counted to the metrics, drops the directories of deleted caches, and
  // describes the others.
  std::vector<v1::DirectoryInfo> Refresh() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);

  Core& core_;
  SequenceStore& sequences_;
  prometheus::Gauge& published_;
  prometheus::Counter& adopted_;
  prometheus::Counter& reused_;
  absl::Mutex mutex_;
  std::map<std::string, Entry> entries_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace attnprep::service

#endif  // ATTNPREP_SERVICE_PREFIXES_DIRECTORY_STORE_H_
