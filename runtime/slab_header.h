#ifndef ATTNPREP_RUNTIME_SLAB_HEADER_H_
#define ATTNPREP_RUNTIME_SLAB_HEADER_H_

#include <cstdint>

#include "kernels/common/context.h"

namespace attnprep::runtime {

// Raise it with any change to the bytes of a page, of compressor state, of SlabHeader or of a
// plan's control block, so that an in-process library of another release refuses to attach.
inline constexpr uint32_t kLayoutVersion = 2;

// In each cache's slab, at CacheInfo.header_offset.
struct SlabHeader {
  uint32_t layout_version = kLayoutVersion;
  uint32_t reserved = 0;
  kernels::Counters counters = {};  // Those of in-process clients.
};

}  // namespace attnprep::runtime

#endif  // ATTNPREP_RUNTIME_SLAB_HEADER_H_
