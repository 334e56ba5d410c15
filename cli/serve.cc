#include <poll.h>
#include <sys/signalfd.h>
#include <unistd.h>

#include <csignal>
#include <cstdio>

#include "absl/flags/flag.h"
#include "absl/log/globals.h"
#include "absl/log/log.h"
#include "absl/status/status_macros.h"
#include "absl/strings/str_format.h"
#include "base/text.h"
#include "cli/commands.h"
#include "cli/target.h"
#include "service/log.h"
#include "service/options.h"
#include "service/server/server.h"

// Each is the field of service::Options with the same name, and has that field's default.
#define ATTNPREP_OPTIONS(X)                                                                        \
  X(socket_group, "A group, by name or number, that may use the socket besides its owner.")        \
  X(tcp_address, "HOST:PORT to listen on too. It needs the three --tls flags, or --insecure_tcp.") \
  X(tls_cert, "A PEM file with the service's certificate chain.")                                  \
  X(tls_key, "A PEM file with that certificate's key.")                                            \
  X(tls_client_ca, "A PEM file with the authorities that sign clients' certificates.")             \
  X(insecure_tcp, "Let anyone who reaches --tcp_address read and change every cache.")             \
  X(tcp_keepalive,                                                                                 \
    "A TCP peer is pinged after this much silence, and dropped after as much again.")              \
  X(slow_call, "Calls that take this long are logged, as are those that fail.")                    \
  X(metrics_address, "HOST:PORT to serve /metrics on, or empty for none.")                         \
  X(device, "cuda, cpu, or auto to take the GPU if there is one.")                                 \
  X(gpu, "Which GPU: an ordinal, or a UUID as nvidia-smi prints it.")                              \
  X(workspace_mib,                                                                                 \
    "Device memory for leased outputs, taken at start. 0 takes 4096, or more if the caches made "  \
    "at start need it.")                                                                           \
  X(staging_mib, "Host memory for tensors that cross the socket, taken at start.")                 \
  X(lanes, "Streams that may wait on the GPU for clients. Further clients wait on the host.")      \
  X(stall_timeout, "How long work may wait for its client before it is aborted.")                  \
  X(caches, R"(Caches to make at start, as JSON: {"kv": {"model": {"preset": "glm-5"}}}.)")        \
  X(snapshot_dir, "A folder that keeps the managed caches from an orderly stop to later starts.")  \
  X(keeper, "unix:PATH of an attnprep-keeper. The caches then outlive this service.")              \
  X(memory_wait, "How long the start waits for memory, such as an earlier service's cache.")       \
  X(max_message_mib, "The largest request or response.")                                           \
  X(max_connections, "The most open connections.")                                                 \
  X(max_rpcs, "The most RPCs of a kind in progress, over all clients.")                            \
  X(max_caches, "The most caches.")                                                                \
  X(max_ops, "The most operations in a call or a plan.")                                           \
  X(max_regions, "The most regions of a connection; likewise its open caches, and its events.")    \
  X(max_leases, "The most leases of a connection.")                                                \
  X(max_plans, "The most plans of a connection.")                                                  \
  X(max_queued, "The most calls and releases of a connection, or steps of a plan, that may wait.")

#define ATTNPREP_DEFINE_FLAG(name, help)                                                         \
  ABSL_FLAG(decltype(attnprep::service::Options::name), name, attnprep::service::Options().name, \
            help);
ATTNPREP_OPTIONS(ATTNPREP_DEFINE_FLAG)

ABSL_FLAG(absl::Duration, drain_timeout, absl::Seconds(20),
          "How long the steps and calls in flight may take after SIGTERM, or in `drain`.");
ABSL_FLAG(std::string, log_format, "text", "text, or json for one object a line.");
ABSL_FLAG(bool, quiet, false, "Log only warnings and errors.");
ABSL_FLAG(bool, until_stdin_closes, false,
          "Stop when standard input is closed, so that a service ends with the process that "
          "started it.");

namespace attnprep::cli {
namespace {

service::Options OptionsFromFlags() {
  service::Options options = {.address = ServiceAddress()};
#define ATTNPREP_READ_FLAG(name, help) options.name = absl::GetFlag(FLAGS_##name);
  ATTNPREP_OPTIONS(ATTNPREP_READ_FLAG)
  return options;
}

// What asks the service to stop. Make it before any thread starts, so that all of them leave the
// signals to it.
class StopRequests {
 public:
  enum class Request : uint8_t { kNone, kSignal, kParentGone };

  StopRequests() {
    sigset_t signals;
    sigemptyset(&signals);
    sigaddset(&signals, SIGINT);
    sigaddset(&signals, SIGTERM);
    pthread_sigmask(SIG_BLOCK, &signals, nullptr);
    signals_ = signalfd(-1, &signals, SFD_CLOEXEC);
  }
  ~StopRequests() { close(signals_); }

  // A request stays, so every later call returns at once.
  Request Wait(absl::Duration timeout) const {
    pollfd sources[] = {
        {.fd = signals_, .events = POLLIN},
        // A pipe's hang-up is reported without being asked for.
        {.fd = absl::GetFlag(FLAGS_until_stdin_closes) ? STDIN_FILENO : -1, .events = POLLRDHUP}};
    const int ms = timeout == absl::InfiniteDuration() ? -1 : absl::ToInt64Milliseconds(timeout);
    if (TEMP_FAILURE_RETRY(poll(sources, std::size(sources), ms)) <= 0) return Request::kNone;
    return sources[0].revents != 0 ? Request::kSignal : Request::kParentGone;
  }

 private:
  int signals_;
};

}  // namespace

absl::Status Serve(Arguments) {
  using enum StopRequests::Request;
  const StopRequests requests;
  std::signal(SIGPIPE, SIG_IGN);
  std::signal(SIGXFSZ, SIG_IGN);  // A snapshot that passes a limit on files then fails cleanly.
  const std::string format = absl::GetFlag(FLAGS_log_format);
  if (format != "text" && format != "json") {
    return absl::InvalidArgumentError("--log_format is " + Quoted(format) +
                                      ", but must be text or json");
  }
  if (absl::GetFlag(FLAGS_quiet)) absl::SetStderrThreshold(absl::LogSeverityAtLeast::kWarning);
  if (format == "json") service::LogAsJson(absl::StderrThreshold());

  const auto server = service::Server::Start(
      OptionsFromFlags(),
      {.on_fatal = [] { kill(getpid(), SIGTERM); },
       .stop_wanted = [&](absl::Duration wait) { return requests.Wait(wait) != kNone; }});
  if (absl::IsCancelled(server.status())) return absl::OkStatus();
  ABSL_RETURN_IF_ERROR(server.status());
  // A parent reads this line. Otherwise it ends up in the log.
  const bool as_json = format == "json" && !absl::GetFlag(FLAGS_until_stdin_closes);
  const std::string ready = (*server)->Describe();
  absl::PrintF("%s\n", as_json ? service::JsonLogLine(ready) : ready);
  std::fflush(stdout);
  const bool signalled = requests.Wait(absl::InfiniteDuration()) == kSignal;
  LOG(INFO) << "Stopping";
  return (*server)->Stop(signalled ? absl::GetFlag(FLAGS_drain_timeout) : absl::ZeroDuration());
}

}  // namespace attnprep::cli
