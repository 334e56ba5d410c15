#include "service/transfer/export_format.h"

#include <array>
#include <cstring>

#include "absl/strings/str_cat.h"
#include "base/round.h"
#include "kernels/ops/pack_pages/op.h"

namespace attnprep::service {
namespace {

constexpr std::array<char, 8> kMagic = {'A', 'T', 'T', 'N', 'P', 'R', 'E', 'P'};
// Raise it with any change to the format, or to the bytes of a page or of compressor state.
constexpr uint32_t kVersion = 1;
constexpr uint32_t kMaxHeaderBytes = 96 << 20;  // The longest context's token ids fit.
constexpr size_t kPayloadAlignment = 256;

struct Preamble {
  std::array<char, 8> magic = kMagic;
  uint32_t version = kVersion;
  uint32_t header_bytes = 0;
  uint64_t checksum = 0;  // Of the prologue, with zero here.
};
static_assert(sizeof(Preamble) == kPreambleBytes);

Preamble ReadPreamble(std::string_view bytes) {
  Preamble preamble;
  std::memcpy(&preamble, bytes.data(), sizeof(preamble));
  return preamble;
}

size_t PaddedSize(const Preamble& preamble) {
  return RoundUp(kPreambleBytes + preamble.header_bytes, kPayloadAlignment);
}

uint64_t Checksum(std::string prologue) {
  std::memset(prologue.data() + offsetof(Preamble, checksum), 0, sizeof(uint64_t));
  uint64_t sum = 0;
  kernels::PageVector vector;
  for (size_t i = 0; i < prologue.size() / sizeof(vector); ++i) {
    std::memcpy(&vector, prologue.data() + i * sizeof(vector), sizeof(vector));
    sum += kernels::ChecksumTerm(vector, i);
  }
  return sum;
}

}  // namespace

std::string WritePrologue(const v1::ExportHeader& header) {
  Preamble preamble = {.header_bytes = static_cast<uint32_t>(header.ByteSizeLong())};
  std::string bytes(kPreambleBytes, '\0');
  CHECK(header.AppendToString(&bytes));
  bytes.resize(PaddedSize(preamble));
  std::memcpy(bytes.data(), &preamble, sizeof(preamble));
  preamble.checksum = Checksum(bytes);
  std::memcpy(bytes.data(), &preamble, sizeof(preamble));
  return bytes;
}

absl::StatusOr<size_t> PrologueBytes(std::string_view start) {
  const Preamble preamble = ReadPreamble(start);
  if (preamble.magic != kMagic) {
    return absl::InvalidArgumentError("the data is not an export: it does not start with ATTNPREP");
  }
  if (preamble.version != kVersion) {
    return absl::FailedPreconditionError(absl::StrCat(
        "the export has format version ", preamble.version, ", but this release reads ", kVersion));
  }
  if (preamble.header_bytes > kMaxHeaderBytes) {
    return absl::DataLossError(
        absl::StrCat("the export is damaged: its header claims ", preamble.header_bytes, " bytes"));
  }
  return PaddedSize(preamble);
}

absl::StatusOr<Prologue> ReadPrologue(std::string_view bytes) {
  const Preamble preamble = ReadPreamble(bytes);
  Prologue prologue = {.checksum = preamble.checksum};
  if (Checksum(std::string(bytes)) != preamble.checksum ||
      !prologue.header.ParseFromString(bytes.substr(kPreambleBytes, preamble.header_bytes))) {
    return absl::DataLossError("the export is damaged: its header does not match its checksum");
  }
  return prologue;
}

}  // namespace attnprep::service
