// Pages and block tables: all arithmetic from a row number to an address.
#ifndef ATTNPREP_KERNELS_FORMATS_PAGES_H_
#define ATTNPREP_KERNELS_FORMATS_PAGES_H_

#include <cstddef>
#include <cstdint>

#include "kernels/common/arguments.h"
#include "kernels/common/context.h"
#include "kernels/common/view_record.h"
#include "kernels/formats/all.h"

namespace attnprep::kernels {

// How a row is encoded.
struct Encoding {
  PageFormat format = {};
  ScaleRule rule = ScaleRule::kPow2Amax;
  bool hadamard = false;
  bool round_once = false;  // Norms and rotations before it do not round to bf16.
};

// A lookup gives a slot, kNone, or a fault as a number below kNone.
inline constexpr int32_t kNone = -1;
ATTNPREP_HD constexpr int32_t Failed(Fault fault) { return -2 - static_cast<int>(fault); }
ATTNPREP_HD void CountIfFailed(int32_t result, const Context& context, bool is_leader = true) {
  context.CountIf((result < kNone) & is_leader, static_cast<Fault>(-2 - result));
}

struct Pages {
  std::byte* base = nullptr;
  uint32_t page_stride = 0;
  Divisor page_rows;
  int32_t slots = 0;  // The number of rows in all.
  int32_t row_stride = 0;
  int32_t width = 0;
  RowSize row = {};
  Encoding encoding;
  ViewGuard guard;

  ATTNPREP_HD bool Has(int64_t slot) const {
    return static_cast<uint64_t>(slot) < static_cast<uint64_t>(slots);
  }

  ATTNPREP_HD RowAddress At(uint32_t slot) const {
    std::byte* page = Advanced(base, page_rows.Quotient(slot), page_stride);
    const uint32_t r = page_rows.Remainder(slot);
    return {page + r * row_stride, page + (page_rows.value() * row_stride + r * row.scales)};
  }

  // The words that can forbid writing. A kernel reads them beside its first loads.
  struct Bans {
    uint32_t abort;
    uint32_t admitted;
  };
  ATTNPREP_HD Bans BansOf(const Context& context) const {
    return {context.AbortWord(), guard.Admitted()};
  }

  // Where to write a slot: nowhere for padding, a bad slot or a ban.
  struct Destination {
    RowAddress row;
    int32_t status;  // kNone or a fault.
  };
  ATTNPREP_HD Destination DestinationOf(int64_t slot, Bans bans) const {
    const bool foreign = bans.admitted != guard.engine;
    const bool writes = Has(slot) & (bans.abort == 0) & !foreign;
    const RowAddress row = At(writes ? slot : 0);
    const int32_t status = foreign & Has(slot) ? Failed(Fault::kStep) : kNone;
    return {{writes ? row.values : nullptr, row.scales},
            slot >= slots ? Failed(Fault::kSlot) : status};
  }

  // The same, with the fault counted. Threads that share a row all ask, and one is the leader.
  ATTNPREP_HD RowAddress ForWrite(int64_t slot, Bans bans, const Context& context,
                                  bool is_leader) const {
    const auto [row, status] = DestinationOf(slot, bans);
    CountIfFailed(status, context, is_leader);
    return row;
  }
  ATTNPREP_HD RowAddress ForWrite(int64_t slot, const Context& context,
                                  bool is_leader = true) const {
    return ForWrite(slot, BansOf(context), context, is_leader);
  }
};

struct BlockTable {
  const int32_t* data = nullptr;
  uint32_t stride = 0;
  int32_t requests = 0;
  uint32_t width = 0;
  uint32_t column_mask = ~0u;  // Makes a ring of the table.
  Divisor page_rows;
  uint32_t pages = 0;             // Entries must be below this.
  uint32_t page_stride_rows = 0;  // Between pages, in the slots' numbering.
  // An entry covers 2^-shift of a row, as in a table of token slots for compressed rows.
  uint32_t shift = 0;
  Int64s slot_map;
  int32_t mapped_slots = 0;  // The slot map's entries must be below this.

  ATTNPREP_HD bool Has(int32_t request) const {
    return static_cast<uint32_t>(request) < static_cast<uint32_t>(requests);
  }
  ATTNPREP_HD const int32_t* Row(int32_t request) const { return Advanced(data, request, stride); }
  ATTNPREP_HD uint32_t Column(uint32_t i) const {
    const uint32_t unshifted = page_rows.Quotient(i);
    return (Min(unshifted, ~0u >> shift) << shift) & column_mask;
  }

  ATTNPREP_HD int32_t Slot(uint32_t page, uint32_t i) const {
    return (page >> shift) * page_stride_rows + page_rows.Remainder(i);
  }
  ATTNPREP_HD int32_t Mapped(int32_t slot) const {
    const int64_t mapped = slot_map[slot];
    return mapped >= 0 && mapped < mapped_slots ? mapped : Failed(Fault::kSlot);
  }

  // The slot of row `i` of `request`, or a fault; kNone unless it is `wanted`, and then `i` is
  // below 2^31.
  ATTNPREP_HD int32_t Find(int32_t request, uint32_t i, bool wanted = true) const {
    return SlotOf(LookUp(request, i, wanted));
  }

  // Its two halves, between which the GPU can do other work while the entry loads.
  struct Lookup {
    uint32_t page;
    uint32_t row;
    int32_t otherwise;  // The result unless that is a page.
  };
  ATTNPREP_HD Lookup LookUp(int32_t request, uint32_t i, bool wanted) const {
    const bool listed = wanted & Has(request) & (Column(i) < width);
    const Fault fault = listed ? Fault::kPage : Has(request) ? Fault::kIndex : Fault::kRequest;
    return {listed ? Row(request)[Column(i)] : pages, i, wanted ? Failed(fault) : kNone};
  }
  ATTNPREP_HD int32_t SlotOf(const Lookup& lookup) const {
    const int32_t slot = lookup.page < pages ? Slot(lookup.page, lookup.row) : lookup.otherwise;
    return slot_map.data && slot >= 0 ? Mapped(slot) : slot;
  }
};

// Positions are kept far enough below 2^31 that a window or group past one still fits.
ATTNPREP_HD bool IsPosition(int64_t position) { return static_cast<uint64_t>(position) < 1u << 30; }

// The last b with starts[b] <= i, or -1. `starts` ascends.
ATTNPREP_HD int32_t FindSegment(const Int32s& starts, int32_t segments, int64_t i) {
  int32_t low = -1;
  for (int32_t high = segments; high - low > 1;) {
    const int32_t middle = low + (high - low) / 2;
    if (starts[middle] <= i) {
      low = middle;
    } else {
      high = middle;
    }
  }
  return low;
}

}  // namespace attnprep::kernels

#endif  // ATTNPREP_KERNELS_FORMATS_PAGES_H_
