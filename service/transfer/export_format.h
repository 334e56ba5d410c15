// The prologue of an export: all that comes before its pages. docs/transfers.md has the format.
#ifndef ATTNPREP_SERVICE_TRANSFER_EXPORT_FORMAT_H_
#define ATTNPREP_SERVICE_TRANSFER_EXPORT_FORMAT_H_

#include <cstddef>
#include <cstdint>
#include <string>
#include <string_view>

#include "absl/status/statusor.h"
#include "attnprep/v1/transfer.pb.h"

namespace attnprep::service {

// So much of an export tells the size of its prologue.
inline constexpr size_t kPreambleBytes = 24;

struct Prologue {
  v1::ExportHeader header;
  uint64_t checksum;
};

// Its size does not depend on the values of the header's checksums.
std::string WritePrologue(const v1::ExportHeader& header);

// `start` is the first kPreambleBytes of an export, or more.
absl::StatusOr<size_t> PrologueBytes(std::string_view start);

// `bytes` has the size that PrologueBytes gave.
absl::StatusOr<Prologue> ReadPrologue(std::string_view bytes);

}  // namespace attnprep::service

#endif  // ATTNPREP_SERVICE_TRANSFER_EXPORT_FORMAT_H_
