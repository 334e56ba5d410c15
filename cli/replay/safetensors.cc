#include "cli/replay/safetensors.h"

#include <algorithm>
#include <cstring>
#include <limits>

#include "absl/status/status_macros.h"
#include "absl/strings/str_format.h"
#include "base/text.h"
#include "nlohmann/json.hpp"
#include "runtime/tensor.h"

namespace attnprep::cli {
namespace {

using nlohmann::json;

constexpr std::string_view kMetadata = "__metadata__";
constexpr uint64_t kMaxHeaderBytes = 16 << 20;

struct TypeName {
  std::string_view name;
  v1::DataType dtype;
};

constexpr TypeName kTypes[] = {
    {"U8", v1::DATA_TYPE_UINT8},    {"BOOL", v1::DATA_TYPE_BOOL},
    {"I32", v1::DATA_TYPE_INT32},   {"I64", v1::DATA_TYPE_INT64},
    {"F16", v1::DATA_TYPE_FLOAT16}, {"BF16", v1::DATA_TYPE_BFLOAT16},
    {"F32", v1::DATA_TYPE_FLOAT32}, {"F8_E4M3", v1::DATA_TYPE_FLOAT8_E4M3},
};

absl::StatusOr<std::vector<int64_t>> Sizes(const json& entry, const std::string& key) {
  const auto is_size = [](const json& value) {
    return value.is_number_unsigned() && value.get<uint64_t>() <= INT64_MAX;
  };
  const auto list = entry.find(key);
  if (list == entry.end() || !list->is_array() ||
      !std::all_of(list->begin(), list->end(), is_size)) {
    return absl::InvalidArgumentError(key + " must be a list of whole numbers from 0 up");
  }
  return list->get<std::vector<int64_t>>();
}

// `unclaimed` is what earlier tensors have left of the body, so that no file can make many copies
// of the same bytes.
absl::StatusOr<Array> ParseArray(const json& entry, std::string_view body, uint64_t& unclaimed) {
  const auto dtype = entry.find("dtype");
  const std::string name = dtype != entry.end() && dtype->is_string() ? *dtype : "";
  const TypeName* type = std::ranges::find(kTypes, name, &TypeName::name);
  if (type == std::end(kTypes)) {
    return absl::InvalidArgumentError(absl::StrFormat(
        "dtype is %s, but must be U8, BOOL, I32, I64, F16, BF16, F32 or F8_E4M3", Quoted(name)));
  }
  Array array = {.dtype = type->dtype};
  ABSL_ASSIGN_OR_RETURN(array.shape, Sizes(entry, "shape"));
  ABSL_ASSIGN_OR_RETURN(const uint64_t bytes, runtime::DenseBytes(array.dtype, array.shape));
  ABSL_ASSIGN_OR_RETURN(const std::vector<int64_t> range, Sizes(entry, "data_offsets"));
  if (range.size() != 2 || range[1] - range[0] != static_cast<int64_t>(bytes)) {
    return absl::InvalidArgumentError(
        absl::StrFormat("data_offsets must be a start and an end that are %d bytes apart", bytes));
  }
  if (range[1] > std::ssize(body)) {
    return absl::InvalidArgumentError(absl::StrFormat(
        "it ends at byte %d, but the data has %d: the file is cut short", range[1], body.size()));
  }
  if (bytes > unclaimed) return absl::InvalidArgumentError("its data overlaps another tensor's");
  unclaimed -= bytes;
  array.data = body.substr(range[0], bytes);
  return array;
}

}  // namespace

absl::StatusOr<Safetensors> ParseSafetensors(std::string_view file, std::string_view skip) {
  uint64_t header_bytes = std::numeric_limits<uint64_t>::max();
  if (file.size() >= sizeof(header_bytes)) {
    std::memcpy(&header_bytes, file.data(), sizeof(header_bytes));
    file.remove_prefix(sizeof(header_bytes));
  }
  if (header_bytes > std::min<uint64_t>(file.size(), kMaxHeaderBytes)) {
    return absl::InvalidArgumentError(
        "it is not a safetensors file, or is cut short: its first 8 bytes give no header that "
        "fits");
  }
  const json header =
      json::parse(file.substr(0, header_bytes), nullptr, /*allow_exceptions=*/false);
  if (!header.is_object()) return absl::InvalidArgumentError("its header is not a JSON object");

  const std::string_view body = file.substr(header_bytes);
  uint64_t unclaimed = body.size();
  Safetensors contents;
  for (const auto& [name, entry] : header.items()) {
    if (!skip.empty() && name.starts_with(skip)) continue;
    if (!entry.is_object()) {
      return absl::InvalidArgumentError(Quoted(name) + " in its header is not a JSON object");
    }
    if (name != kMetadata) {
      absl::StatusOr<Array> array = ParseArray(entry, body, unclaimed);
      ABSL_RETURN_IF_ERROR(Prefixed(absl::StrCat("tensor ", Quoted(name), ": "), array.status()));
      contents.tensors[name] = *std::move(array);
      continue;
    }
    for (const auto& [key, value] : entry.items()) {
      if (!value.is_string()) {
        return absl::InvalidArgumentError("metadata " + Quoted(key) + " is not a string");
      }
      contents.metadata[key] = value;
    }
  }
  return contents;
}

std::string SerializeSafetensors(const Safetensors& contents) {
  json header = json::object();
  if (!contents.metadata.empty()) header[kMetadata] = contents.metadata;
  uint64_t end = 0;
  for (const auto& [name, array] : contents.tensors) {
    header[name] = {{"dtype", std::ranges::find(kTypes, array.dtype, &TypeName::dtype)->name},
                    {"shape", array.shape},
                    {"data_offsets", {end, end + array.data.size()}}};
    end += array.data.size();
  }
  std::string text = header.dump();
  text.resize((text.size() + 7) / 8 * 8, ' ');
  const uint64_t header_bytes = text.size();
  std::string file(reinterpret_cast<const char*>(&header_bytes), sizeof(header_bytes));
  file.reserve(file.size() + text.size() + end);
  file += text;
  for (const auto& [name, array] : contents.tensors) file += array.data;
  return file;
}

}  // namespace attnprep::cli
