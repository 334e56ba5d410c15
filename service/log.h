// The service's log: its two formats, and its lines about calls.
#ifndef ATTNPREP_SERVICE_LOG_H_
#define ATTNPREP_SERVICE_LOG_H_

#include <string>
#include <string_view>

#include "absl/base/log_severity.h"
#include "absl/status/status.h"
#include "absl/time/time.h"

namespace attnprep::service {

// From now on the log, with gRPC's own, is one JSON object a line. Call it once, before any thread.
void LogAsJson(absl::LogSeverityAtLeast least);

// A line of that log, without its end.
std::string JsonLogLine(std::string_view message);

// Logs a call that failed or was slow, at most 20 of them a second. Thread-safe.
void LogCall(std::string_view method, std::string_view request_id, const absl::Status& status,
             absl::Duration time);

}  // namespace attnprep::service

#endif  // ATTNPREP_SERVICE_LOG_H_
