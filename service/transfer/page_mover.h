// Moves pages between a cache and a contiguous payload.
#ifndef ATTNPREP_SERVICE_TRANSFER_PAGE_MOVER_H_
#define ATTNPREP_SERVICE_TRANSFER_PAGE_MOVER_H_

#include <cstddef>
#include <cstdint>
#include <memory>
#include <span>

#include "absl/status/statusor.h"
#include "absl/synchronization/mutex.h"
#include "kernels/common/context.h"
#include "runtime/device.h"
#include "service/core/core.h"
#include "service/transfer/transfer_layout.h"

namespace attnprep::service {

// A kernel packs pages into a buffer on the device and takes their checksums, and one large copy
// moves the buffer, so the GPU's cores are busy for a small part of a transfer.
//
// Methods return when the work is done. [begin, end) are vectors of the payload, and their terms
// are added to `checksums`, which has one for each of the layout's layers. Thread-safe.
class PageMover {
 public:
  static absl::StatusOr<std::unique_ptr<PageMover>> Create(Core& core);

  // `to` is host or device memory, or null to take only the checksums.
  absl::Status Pack(const TransferLayout& layout, uint64_t begin, uint64_t end, std::byte* to,
                    std::span<uint64_t> checksums);
  // `from` is host or device memory, or null for zeros.
  absl::Status Unpack(const TransferLayout& layout, uint64_t begin, uint64_t end,
                      const std::byte* from, std::span<uint64_t> checksums);
  absl::Status Copy(const TransferLayout& layout);
  // Between any two memories.
  absl::Status CopyBytes(void* to, const void* from, size_t bytes);

 private:
  explicit PageMover(kernels::Context context) : context_(context) {}
  absl::Status Move(kernels::PackPages::Mode mode, const TransferLayout& layout, uint64_t begin,
                    uint64_t end, std::byte* to, const std::byte* from,
                    std::span<uint64_t> checksums);

  const kernels::Context context_;
  absl::Mutex mutex_;
  std::shared_ptr<runtime::Memory> memory_ ABSL_PT_GUARDED_BY(mutex_);
  std::unique_ptr<runtime::Stream> stream_;
};

}  // namespace attnprep::service

#endif  // ATTNPREP_SERVICE_TRANSFER_PAGE_MOVER_H_
