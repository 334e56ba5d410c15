// A managed cache's prefix tree, as a directory whose writer is the service.
#ifndef ATTNPREP_SERVICE_PREFIXES_MANAGED_DIRECTORY_H_
#define ATTNPREP_SERVICE_PREFIXES_MANAGED_DIRECTORY_H_

#include <vector>

#include "attnprep/v1/prefixes.pb.h"
#include "service/prefixes/directory.h"
#include "service/sequences/sequence_store.h"

namespace attnprep::service {

// Each takes the handle of a managed cache. A block is a page of its context pool.
std::vector<PrefixRecord> ManagedRecords(const SequenceStore::Handle& handle);
// It also adds to the metrics what the tree has counted.
v1::DirectoryInfo ManagedInfo(const SequenceStore::Handle& handle, Metrics& metrics);
void CountLookups(const PrefixTree::Counts& counts, Metrics& metrics);

}  // namespace attnprep::service

#endif  // ATTNPREP_SERVICE_PREFIXES_MANAGED_DIRECTORY_H_
