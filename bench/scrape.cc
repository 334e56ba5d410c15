#include "bench/scrape.h"

#include <arpa/inet.h>
#include <sys/socket.h>
#include <unistd.h>

#include <array>
#include <utility>

#include "absl/cleanup/cleanup.h"
#include "absl/status/status_macros.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_split.h"
#include "absl/strings/strip.h"

namespace attnprep::bench {

absl::StatusOr<std::string> ScrapeMetrics(const LocalService& service) {
  const int fd = socket(AF_INET, SOCK_STREAM | SOCK_CLOEXEC, 0);
  const absl::Cleanup close_fd = [fd] { close(fd); };
  const sockaddr_in address = {.sin_family = AF_INET,
                               .sin_port = htons(service.metrics_port()),
                               .sin_addr = {htonl(INADDR_LOOPBACK)}};
  constexpr std::string_view kRequest = "GET /metrics HTTP/1.0\r\n\r\n";
  if (connect(fd, reinterpret_cast<const sockaddr*>(&address), sizeof(address)) != 0 ||
      send(fd, kRequest.data(), kRequest.size(), MSG_NOSIGNAL) < 0) {
    return absl::ErrnoToStatus(errno, "cannot fetch /metrics");
  }
  std::string response;
  std::array<char, 16384> buffer;
  for (ssize_t n; (n = TEMP_FAILURE_RETRY(read(fd, buffer.data(), buffer.size()))) > 0;) {
    response.append(buffer.data(), n);
  }
  const std::pair<std::string, std::string> parts =
      absl::StrSplit(response, absl::MaxSplits("\r\n\r\n", 1));
  return parts.second;
}

absl::StatusOr<double> ScrapeMetric(const LocalService& service, std::string_view series) {
  ABSL_ASSIGN_OR_RETURN(const std::string text, ScrapeMetrics(service));
  for (std::string_view line : absl::StrSplit(text, '\n')) {
    double value = 0;
    if (absl::ConsumePrefix(&line, absl::StrCat(series, " ")) && absl::SimpleAtod(line, &value)) {
      return value;
    }
  }
  return absl::NotFoundError(absl::StrCat("/metrics has no ", series));
}

}  // namespace attnprep::bench
