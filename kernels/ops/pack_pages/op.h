// Moves scattered pages to and from the payload of an export, and sums what it moves.
#ifndef ATTNPREP_KERNELS_OPS_PACK_PAGES_OP_H_
#define ATTNPREP_KERNELS_OPS_PACK_PAGES_OP_H_

#include "kernels/common/arguments.h"

namespace attnprep::kernels {

// What the vector at `index` of an export adds to its checksum. Each half goes through a bijection
// (the finalizer of SplitMix64) together with its place, so no change to one half goes unnoticed.
ATTNPREP_HD uint64_t ChecksumTerm(const PageVector& vector, uint64_t index) {
  uint64_t sum = 0;
  for (int half = 0; half < 2; ++half) {
    uint64_t x = vector.words[2 * half] | uint64_t{vector.words[2 * half + 1]} << 32;
    x += (2 * index + half + 1) * 0x9E3779B97F4A7C15;
    x = (x ^ x >> 30) * 0xBF58476D1CE4E5B9;
    x = (x ^ x >> 27) * 0x94D049BB133111EB;
    sum += x ^ x >> 31;
  }
  return sum;
}

// Only the service makes this operation, from memory that no client maps, so it is not checked.
struct PackPages {
  enum class Mode : uint8_t { kPack, kUnpack, kCopy };

  // Only the rows of its tokens [first, end) are read or written. The others pack as zeros.
  struct Page {
    int32_t page;
    int32_t destination;  // For kCopy.
    uint32_t first;
    uint32_t end;
  };

  // Some pages of one view. Each takes page_vectors of the payload.
  struct Run {
    uint64_t begin;  // In the payload, in vectors.
    uint64_t end;
    std::byte* base;
    uint64_t page_stride;
    uint32_t page_vectors;
    uint32_t first_page;  // In `pages`.
    uint32_t checksum;    // In `checksums`.
    uint32_t ratio_shift;
    uint32_t page_rows;
    uint32_t row_stride;
    uint32_t value_bytes;
    uint32_t scale_bytes;
    bool dense;  // The rows fill all of page_vectors.

    ATTNPREP_HD bool IsLive(const Page& page, uint32_t byte) const {
      const uint32_t values = page_rows * row_stride;
      if (byte < values ? byte % row_stride >= value_bytes : scale_bytes == 0) return false;
      const uint32_t row = byte < values ? byte / row_stride : (byte - values) / scale_bytes;
      return row >= page.first >> ratio_shift && row < page.end >> ratio_shift;
    }
  };

  Mode mode;
  const Run* runs;  // End to end, and none is empty.
  uint32_t run_count;
  const Page* pages;
  uint64_t begin;  // The vectors to move.
  uint64_t end;
  PageVector* packed;   // Holds vector `begin` first. Null to only sum, or to unpack zeros.
  uint64_t* checksums;  // Added to.

  ATTNPREP_HD const Run* Find(uint64_t index) const {
    uint32_t low = 0;
    for (uint32_t high = run_count - 1; low < high;) {
      const uint32_t middle = (low + high) / 2;
      runs[middle].end <= index ? low = middle + 1 : high = middle;
    }
    return runs + low;
  }

  // Moves a vector of `run`, and returns its term of the checksum.
  ATTNPREP_HD uint64_t Move(const Run& run, uint64_t index) const {
    const uint64_t ordinal = (index - run.begin) / run.page_vectors;
    const auto place = static_cast<uint32_t>(index - run.begin - ordinal * run.page_vectors);
    const Page page = pages[run.first_page + ordinal];
    const bool whole = run.dense && page.first == 0 && page.end >> run.ratio_shift == run.page_rows;
    const auto at = [&](int32_t n) {
      return reinterpret_cast<PageVector*>(run.base + n * run.page_stride) + place;
    };
    const auto copy_live = [&](PageVector& to, const PageVector& from) {
      if (whole) {
        to = from;
        return;
      }
      for (uint32_t w = 0; w < 4; ++w) {
        if (run.IsLive(page, 16 * place + 4 * w)) to.words[w] = from.words[w];
      }
    };

    PageVector vector = {};
    if (mode != Mode::kUnpack) {
      copy_live(vector, *at(page.page));
    } else if (packed != nullptr) {
      vector = packed[index - begin];
    }
    if (mode != Mode::kPack) {
      copy_live(*at(mode == Mode::kCopy ? page.destination : page.page), vector);
    } else if (packed != nullptr) {
      packed[index - begin] = vector;
    }
    return ChecksumTerm(vector, index);
  }
};

namespace cpu {
void Run(const PackPages& p, const Context& context);
}
namespace cuda {
int Launch(const PackPages& p, const LaunchTarget& to);
}

}  // namespace attnprep::kernels

#endif  // ATTNPREP_KERNELS_OPS_PACK_PAGES_OP_H_
