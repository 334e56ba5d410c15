// What a router is told of a directory.
#ifndef ATTNPREP_SERVICE_PREFIXES_CHANGES_H_
#define ATTNPREP_SERVICE_PREFIXES_CHANGES_H_

#include <span>
#include <vector>

#include "attnprep/v1/prefixes.pb.h"
#include "service/prefixes/directory.h"

namespace attnprep::service {

// The messages that take a router from one copy of a directory's records to a later one. Each is
// small enough for any client.
std::vector<v1::WatchDirectoryResponse> Changes(std::span<const PrefixRecord> before,
                                                std::span<const PrefixRecord> after);

}  // namespace attnprep::service

#endif  // ATTNPREP_SERVICE_PREFIXES_CHANGES_H_
