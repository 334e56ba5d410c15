#include "service/transfer/page_mover.h"

#include <algorithm>
#include <vector>

#include "absl/status/status_macros.h"
#include "base/round.h"
#include "kernels/ops/all.h"
#include "kernels/program.h"

namespace attnprep::service {
namespace {

using kernels::PackPages;
using kernels::PageVector;

// The layout's tables come first, and the rest is the buffer. Copying that takes about a
// millisecond, which is long beside the gaps between a launch and a copy.
constexpr uint64_t kMemoryBytes = 64 << 20;
static_assert(TransferLayout::kMaxPages * sizeof(PackPages::Page) <= kMemoryBytes / 4);

// A long transfer lets others in after so many vectors, which is 1 GiB.
constexpr uint64_t kTurnVectors = uint64_t{1} << 26;

}  // namespace

absl::StatusOr<std::unique_ptr<PageMover>> PageMover::Create(Core& core) {
  std::unique_ptr<PageMover> mover(new PageMover(core.scheduler().context()));
  ABSL_ASSIGN_OR_RETURN(auto memory, core.device().Allocate(kMemoryBytes));
  mover->memory_ = core.allocator().Adopt(std::move(memory));
  ABSL_ASSIGN_OR_RETURN(mover->stream_, core.device().NewStream());
  return mover;
}

absl::Status PageMover::Pack(const TransferLayout& layout, uint64_t begin, uint64_t end,
                             std::byte* to, std::span<uint64_t> checksums) {
  return Move(PackPages::Mode::kPack, layout, begin, end, to, nullptr, checksums);
}

absl::Status PageMover::Unpack(const TransferLayout& layout, uint64_t begin, uint64_t end,
                               const std::byte* from, std::span<uint64_t> checksums) {
  return Move(PackPages::Mode::kUnpack, layout, begin, end, nullptr, from, checksums);
}

absl::Status PageMover::Copy(const TransferLayout& layout) {
  std::vector<uint64_t> unused(layout.layers.size());
  return Move(PackPages::Mode::kCopy, layout, 0, layout.vectors(), nullptr, nullptr, unused);
}

absl::Status PageMover::CopyBytes(void* to, const void* from, size_t bytes) {
  const absl::MutexLock lock(mutex_);
  ABSL_RETURN_IF_ERROR(stream_->Copy(to, from, bytes));
  return stream_->Synchronize();
}

absl::Status PageMover::Move(PackPages::Mode mode, const TransferLayout& layout, uint64_t begin,
                             uint64_t end, std::byte* to, const std::byte* from,
                             std::span<uint64_t> checksums) {
  // The checksums start as zeros. Then come the runs and the pages.
  const uint64_t runs_at = RoundUp(checksums.size_bytes(), 256);
  const uint64_t pages_at = runs_at + RoundUp(std::span(layout.runs).size_bytes(), 256);
  std::vector<std::byte> tables(pages_at + RoundUp(std::span(layout.pages).size_bytes(), 256));
  std::ranges::copy(std::as_bytes(std::span(layout.runs)), tables.data() + runs_at);
  std::ranges::copy(std::as_bytes(std::span(layout.pages)), tables.data() + pages_at);
  CHECK_LT(tables.size(), kMemoryBytes / 2);
  const uint64_t buffer_vectors = (kMemoryBytes - tables.size()) / sizeof(PageVector);
  std::vector<uint64_t> sums(checksums.size());

  const auto enqueue = [&](uint64_t first, uint64_t last) -> absl::Status {
    std::byte* device = memory_->bytes().data();
    std::byte* buffer = to != nullptr || from != nullptr ? device + tables.size() : nullptr;
    ABSL_RETURN_IF_ERROR(stream_->Copy(device, tables.data(), tables.size()));
    for (uint64_t at = first; at < last; at += buffer_vectors) {
      const PackPages op = {.mode = mode,
                            .runs = reinterpret_cast<const PackPages::Run*>(device + runs_at),
                            .run_count = static_cast<uint32_t>(layout.runs.size()),
                            .pages = reinterpret_cast<const PackPages::Page*>(device + pages_at),
                            .begin = at,
                            .end = std::min(last, at + buffer_vectors),
                            .packed = reinterpret_cast<PageVector*>(buffer),
                            .checksums = reinterpret_cast<uint64_t*>(device)};
      const uint64_t offset = (at - begin) * sizeof(PageVector);
      const uint64_t bytes = (op.end - at) * sizeof(PageVector);
      if (from != nullptr) {
        ABSL_RETURN_IF_ERROR(stream_->Copy(buffer, from + offset, bytes));
      }
      ABSL_RETURN_IF_ERROR(stream_->Launch(
          std::make_shared<const kernels::OpList>(kernels::OpList{{{op}}}), context_));
      if (to != nullptr) {
        ABSL_RETURN_IF_ERROR(stream_->Copy(to + offset, buffer, bytes));
      }
    }
    return stream_->Copy(sums.data(), device, checksums.size_bytes());
  };
  for (uint64_t first = begin; first < end; first += kTurnVectors) {
    const absl::MutexLock lock(mutex_);
    absl::Status status = enqueue(first, std::min(end, first + kTurnVectors));
    status.Update(stream_->Synchronize());
    ABSL_RETURN_IF_ERROR(status);
    for (size_t i = 0; i < sums.size(); ++i) checksums[i] += sums[i];
  }
  return absl::OkStatus();
}

}  // namespace attnprep::service
