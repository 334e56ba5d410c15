// Says which bytes of a cache an export holds, and in what order.
#ifndef ATTNPREP_SERVICE_TRANSFER_TRANSFER_LAYOUT_H_
#define ATTNPREP_SERVICE_TRANSFER_TRANSFER_LAYOUT_H_

#include <cstdint>
#include <string_view>
#include <vector>

#include "absl/status/statusor.h"
#include "attnprep/v1/transfer.pb.h"
#include "kernels/ops/pack_pages/op.h"
#include "service/cache/cache.h"
#include "service/sequences/sequence_table.h"

namespace attnprep::service {

using PageLists = google::protobuf::RepeatedPtrField<v1::Pages>;

// It points into the cache's slab.
struct TransferLayout {
  static constexpr size_t kMaxPages = 1 << 20;  // Over all pools.

  // A layer that has pages in the layout.
  struct Layer {
    uint32_t index;
    uint64_t end;  // In the payload, in vectors.
  };

  uint64_t vectors() const { return runs.empty() ? 0 : runs.back().end; }

  std::vector<kernels::PackPages::Run> runs;
  std::vector<kernels::PackPages::Page> pages;
  std::vector<Layer> layers;
  v1::ExportHeader header;  // Its config and views.
};

// Ordered by layer.
std::vector<v1::Buffer> ListBuffers(const Cache& cache);

// The live rows of a managed cache's sequence.
absl::StatusOr<TransferLayout> LayOutSequence(const Cache& cache,
                                              const SequenceTable::PageSet& held);

// Whole pages of a cache that is not managed. Those that are `written` must be distinct. Errors
// start with `field`.
absl::StatusOr<TransferLayout> LayOutPages(const Cache& cache, const PageLists& lists,
                                           std::string_view field, bool written);

// The sources, each with its destination.
absl::StatusOr<TransferLayout> LayOutCopy(const Cache& cache, const v1::CopyPagesRequest& request);

}  // namespace attnprep::service

#endif  // ATTNPREP_SERVICE_TRANSFER_TRANSFER_LAYOUT_H_
