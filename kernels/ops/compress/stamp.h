// Which position a row of compressor state belongs to.
//
// An engine fixes the size of a row, so its stamp lies outside the view, and does not follow it
// through an import, a copy or a transfer engine. A stamp therefore holds a fingerprint of the
// row's head, which is its first two values, and speaks only for a row that still has that head.
#ifndef ATTNPREP_KERNELS_OPS_COMPRESS_STAMP_H_
#define ATTNPREP_KERNELS_OPS_COMPRESS_STAMP_H_

#include <cstdint>
#include <cstring>

#include "kernels/common/host_device.h"
#include "kernels/common/numbers.h"

namespace attnprep::kernels {

// A row's stamp and head as they were read. A stamp is 32 bits of fingerprint, 2 of kind and 30 of
// position.
struct Stamped {
  enum Kind : uint8_t {
    kUnknown,  // No compressor wrote the row here.
    kSaved,    // It is the position's.
    kVoid,     // It is nobody's: its token was replaced, or it went on from missing state.
    kSkipped,  // It is unknown, but not the position's, whose token passed without saving.
  };

  uint64_t stamp = 0;
  uint64_t head = 0;

  ATTNPREP_HD static uint64_t Head(float first, float second) {
    return Bits(first) | uint64_t{Bits(second)} << 32;
  }
  ATTNPREP_HD static uint64_t Head(const void* row) {
#ifdef __CUDA_ARCH__
    return *static_cast<const uint64_t*>(row);
#else
    uint64_t head;
    std::memcpy(&head, row, sizeof head);
    return head;
#endif
  }
  ATTNPREP_HD static uint64_t Stamp(uint64_t head, Kind kind, uint32_t position) {
    return uint64_t{Fingerprint(head)} << 32 | uint32_t{kind} << kKindShift | position;
  }

  ATTNPREP_HD Kind kind() const {
    const auto stated = static_cast<Kind>(static_cast<uint32_t>(stamp) >> kKindShift);
    return stamp >> 32 == Fingerprint(head) ? stated : kUnknown;
  }
  ATTNPREP_HD bool Names(uint32_t position) const {
    return (static_cast<uint32_t>(stamp) & ((1u << kKindShift) - 1)) == position;
  }

  ATTNPREP_HD bool Holds(uint32_t position) const {
    const Kind k = kind();
    const bool brought = (k == kUnknown) | ((k == kSkipped) & !Names(position));
    return ((k == kSaved) & Names(position)) | (brought & LooksLikeState());
  }

  // The stamp once the token at `position` has passed without saving. Another position's row stays
  // good, since such a token may share its slot in a ring.
  ATTNPREP_HD uint64_t Skipping(uint32_t position) const {
    if (kind() == kUnknown || kind() == kSkipped) return Stamp(head, kSkipped, position);
    return Names(position) ? Stamp(head, kVoid, position) : stamp;
  }

 private:
  static constexpr int kKindShift = 30;

  ATTNPREP_HD static uint32_t Fingerprint(uint64_t head) {
    return static_cast<uint32_t>(head) + static_cast<uint32_t>(head >> 32) * 0x9E3779B1u;
  }

  // Not memory that nobody wrote, and not FP8 bytes of a view that shares the page: as fp32, nearly
  // all of those are 2^20 or more.
  ATTNPREP_HD bool LooksLikeState() const {
    constexpr uint32_t kMagnitude = 0x7FFFFFFF, kLimit = (127 + 20) << 23;
    return (head != 0) & ((static_cast<uint32_t>(head) & kMagnitude) < kLimit) &
           ((static_cast<uint32_t>(head >> 32) & kMagnitude) < kLimit);
  }
};

}  // namespace attnprep::kernels

#endif  // ATTNPREP_KERNELS_OPS_COMPRESS_STAMP_H_
