// Turns a replay file into an Operation, by the names of its fields.
#ifndef ATTNPREP_CLI_REPLAY_RECORDING_H_
#define ATTNPREP_CLI_REPLAY_RECORDING_H_

#include <map>
#include <string>
#include <string_view>
#include <vector>

#include "absl/status/statusor.h"
#include "attnprep/v1/cache.pb.h"
#include "attnprep/v1/operations.pb.h"
#include "cli/replay/safetensors.h"

namespace attnprep::cli {

// Of an output whose size comes from a setting. It is held three times over, so a small file could
// otherwise take all of a host's memory.
inline constexpr uint64_t kMaxMadeBytes = 512 << 20;

// An operation whose tensors and views have yet to be placed. It points into itself.
struct Recording {
  struct BoundView {
    std::string prefix;  // Of its settings and tensors: "" or "state.".
    v1::ViewRef* ref;
    v1::View view;  // Complete.
  };

  Recording() = default;
  Recording(const Recording&) = delete;
  Recording& operator=(const Recording&) = delete;

  Safetensors file;
  v1::Operation op;
  // The fields that the file has a tensor for, by that tensor's name.
  std::map<std::string, v1::Tensor*> tensors;
  std::vector<BoundView> views;
  // From an output's field to its name in the results, where they differ.
  std::map<std::string, std::string> renames;
  // If not empty, `op` compresses one sequence in steps of these lengths, and `slots_op` gives its
  // slots.
  std::vector<int64_t> chunks;
  v1::Operation slots_op;
};

// Fills in the rest of `recording` from its file.
absl::Status Interpret(Recording& recording);

}  // namespace attnprep::cli

#endif  // ATTNPREP_CLI_REPLAY_RECORDING_H_
