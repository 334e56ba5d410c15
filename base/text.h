// Helpers for error messages.
#ifndef ATTNPREP_BASE_TEXT_H_
#define ATTNPREP_BASE_TEXT_H_

#include <string>
#include <string_view>

#include "absl/status/status.h"
#include "absl/strings/escaping.h"
#include "absl/strings/str_cat.h"

namespace attnprep {

// A client's text, made safe and short enough for a log line or an error.
inline std::string Quoted(std::string_view text) {
  constexpr size_t kShown = 128;
  return absl::StrCat("\"", absl::CEscape(text.substr(0, kShown)),
                      text.size() > kShown ? "...\"" : "\"");
}

// The same status, with `prefix` before its message.
inline absl::Status Prefixed(std::string_view prefix, const absl::Status& status) {
  if (status.ok()) return status;
  return {status.code(), absl::StrCat(prefix, status.message())};
}

}  // namespace attnprep

#endif  // ATTNPREP_BASE_TEXT_H_
