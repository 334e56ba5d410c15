// Reads and writes the safetensors format.
#ifndef ATTNPREP_CLI_REPLAY_SAFETENSORS_H_
#define ATTNPREP_CLI_REPLAY_SAFETENSORS_H_

#include <cstdint>
#include <map>
#include <string>
#include <string_view>
#include <vector>

#include "absl/status/statusor.h"
#include "attnprep/v1/tensor.pb.h"

namespace attnprep::cli {

// Dense. `data` has exactly the bytes that the type and shape call for.
struct Array {
  v1::DataType dtype;
  std::vector<int64_t> shape;
  std::string data;
};

struct Safetensors {
  std::map<std::string, std::string> metadata;
  std::map<std::string, Array> tensors;
};

// `file` is not trusted. Tensors whose names start with `skip`, if given, are left out unchecked.
absl::StatusOr<Safetensors> ParseSafetensors(std::string_view file, std::string_view skip = {});

std::string SerializeSafetensors(const Safetensors& contents);

}  // namespace attnprep::cli

#endif  // ATTNPREP_CLI_REPLAY_SAFETENSORS_H_
