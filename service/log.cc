#include "service/log.h"

#include <cstdint>
#include <cstdio>
#include <optional>
#include <utility>

#include "absl/base/no_destructor.h"
#include "absl/log/globals.h"
#include "absl/log/log.h"
#include "absl/log/log_sink.h"
#include "absl/log/log_sink_registry.h"
#include "absl/strings/escaping.h"
#include "absl/strings/str_cat.h"
#include "absl/synchronization/mutex.h"
#include "nlohmann/json.hpp"

namespace attnprep::service {
namespace {

using Json = nlohmann::ordered_json;

// More fields for the line that this thread is logging. Abseil calls its sinks on that thread.
thread_local const Json* line_fields = nullptr;

std::string Line(absl::Time time, absl::LogSeverity severity, std::string_view message) {
  Json line = {{"time", absl::FormatTime("%Y-%m-%dT%H:%M:%E6SZ", time, absl::UTCTimeZone())},
               {"severity", absl::LogSeverityName(severity)},
               {"message", message}};
  if (line_fields != nullptr) line.update(*line_fields);
  return line.dump(-1, ' ', /*ensure_ascii=*/false, Json::error_handler_t::replace);
}

class JsonSink final : public absl::LogSink {
 public:
  explicit JsonSink(absl::LogSeverityAtLeast least) : least_(least) {}

  void Send(const absl::LogEntry& entry) override {
    if (entry.log_severity() < least_) return;
    const std::string message = absl::StrCat(entry.text_message(), entry.stacktrace());
    std::fputs((Line(entry.timestamp(), entry.log_severity(), message) + "\n").c_str(), stderr);
  }

 private:
  const absl::LogSeverityAtLeast least_;
};

class LineBudget {
 public:
  // Nothing if this line must be left out. Otherwise, how many were since the last.
  std::optional<uint64_t> Take() {
    constexpr int kLinesASecond = 20;
    const int64_t now = absl::ToUnixSeconds(absl::Now());
    const absl::MutexLock lock(mutex_);
    if (std::exchange(second_, now) != now) lines_ = 0;
    if (++lines_ <= kLinesASecond) return std::exchange(left_out_, 0);
    ++left_out_;
    return std::nullopt;
  }

 private:
  absl::Mutex mutex_;
  int64_t second_ ABSL_GUARDED_BY(mutex_) = 0;
  int lines_ ABSL_GUARDED_BY(mutex_) = 0;
  uint64_t left_out_ ABSL_GUARDED_BY(mutex_) = 0;
};

}  // namespace

void LogAsJson(absl::LogSeverityAtLeast least) {
  static absl::NoDestructor<JsonSink> sink(least);
  absl::AddLogSink(sink.get());
  absl::SetStderrThreshold(absl::LogSeverityAtLeast::kInfinity);
}

std::string JsonLogLine(std::string_view message) {
  return Line(absl::Now(), absl::LogSeverity::kInfo, message);
}

void LogCall(std::string_view method, std::string_view request_id, const absl::Status& status,
             absl::Duration time) {
  static absl::NoDestructor<LineBudget> budget;
  const std::optional<uint64_t> left_out = budget->Take();
  if (!left_out) return;
  const std::string code = absl::StatusCodeToString(status.code());
  Json fields = {{"method", method}, {"code", code}, {"seconds", absl::ToDoubleSeconds(time)}};
  std::string text = absl::StrCat(method, " took ", absl::FormatDuration(time));
  if (!request_id.empty()) {
    request_id = request_id.substr(0, 128);
    fields["request_id"] = request_id;
    absl::StrAppend(&text, " for request ", absl::CHexEscape(request_id));
  }
  if (!status.ok()) absl::StrAppend(&text, ", and failed with ", code, ": ", status.message());
  if (*left_out > 0) absl::StrAppend(&text, " (", *left_out, " calls before it were not logged)");
  line_fields = &fields;
  LOG(INFO) << text;
  line_fields = nullptr;
}

}  // namespace attnprep::service
