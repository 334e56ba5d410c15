#ifndef ATTNPREP_SERVICE_DURABLE_JOURNAL_H_
#define ATTNPREP_SERVICE_DURABLE_JOURNAL_H_

#include <cstddef>
#include <cstdint>
#include <functional>
#include <span>
#include <string_view>
#include <utility>
#include <vector>

#include "absl/status/statusor.h"

namespace attnprep::service {

// Called at each point of a write to durable metadata, so that a test can kill the process there.
using WriteHook = std::function<void()>;

// A checkpoint and the log of changes since, in memory that outlives the process. Not thread-safe.
//
// The memory is one word and two halves. The word says which half counts, and how much of it. Every
// change is written where nothing counts yet and then takes effect by one store to the word, so a
// death at any instant leaves it whole or absent. Each record has a checksum.
class Journal {
 public:
  // `memory` is aligned to 8 bytes, and holds zeros or a journal.
  explicit Journal(std::span<std::byte> memory, WriteHook hook = nullptr)
      : memory_(memory), hook_(std::move(hook)) {}

  // The checkpoint and then the log, valid until the next change. Nothing if it is empty.
  absl::StatusOr<std::vector<std::string_view>> Read() const;
  // Replaces all with a checkpoint. If that does not fit, the journal is left empty.
  bool Reset(std::string_view checkpoint);
  // Adds a change that has been made. False if a Reset is due instead: there has been none, or the
  // log has reached `limit` bytes and a quarter of the checkpoint's size.
  bool Append(std::string_view change, uint64_t limit);
  void Clear() { Publish(0); }

 private:
  uint64_t state() const;
  std::span<std::byte> Half(uint64_t state) const;
  bool Write(uint64_t state, std::string_view record);
  void Publish(uint64_t state);

  const std::span<std::byte> memory_;
  const WriteHook hook_;
  uint64_t checkpoint_end_ = 0;  // 0 unless this object has written the checkpoint.
};

}  // namespace attnprep::service

#endif  // ATTNPREP_SERVICE_DURABLE_JOURNAL_H_
