// Tries what an engine needs of a service, one thing at a time, and names each failure's cure.
#include <sys/stat.h>
#include <sys/statvfs.h>
#include <unistd.h>

#include <cstdio>
#include <cstring>
#include <string>
#include <vector>

#include "absl/status/status_macros.h"
#include "absl/strings/match.h"
#include "absl/strings/str_format.h"
#include "base/descriptor.h"
#include "base/unix_socket.h"
#include "bench/main_job.h"
#include "bench/report.h"
#include "cli/commands.h"
#include "cli/target.h"
#include "client/cpp/scratch_cache.h"
#include "runtime/shared_memory.h"
#include "runtime/words.h"

namespace attnprep::cli {
namespace {

constexpr std::string_view kShareShm =
    "Mount one writable /dev/shm (an emptyDir with medium: Memory) in both containers, and run "
    "them as one user.";
constexpr std::string_view kSharePids =
    "Set shareProcessNamespace: true on the pod, or run Docker with --pid=container:NAME.";

void Print(std::string_view verdict, std::string_view check, std::string_view finding,
           std::string_view cure = {}) {
  absl::PrintF("%-5s %-11s %s\n", verdict, check, finding);
  if (!cure.empty()) absl::PrintF("%18s%s\n", "", cure);
  std::fflush(stdout);
}

absl::Status Fail(std::string_view check, std::string_view finding, std::string_view cure) {
  Print("FAIL", check, finding, cure);
  return absl::FailedPreconditionError(absl::StrFormat("the %s check failed", check));
}

absl::Status CheckShm() {
  const auto memory = runtime::SharedMemory::Create(1);
  if (!memory.ok()) return Fail("/dev/shm", memory.status().message(), kShareShm);
  struct statvfs disk{};
  statvfs("/dev/shm", &disk);
  const uint64_t free_mib = disk.f_bavail * disk.f_frsize >> 20;
  const std::string finding = absl::StrFormat("writable, %d MiB free", free_mib);
  if (free_mib < 16) return Fail("/dev/shm", finding, "Raise its sizeLimit, or --shm-size.");
  Print("ok", "/dev/shm", finding);
  return absl::OkStatus();
}

// Returns the listener's process id here.
absl::StatusOr<pid_t> CheckSocket(const std::string& address) {
  ABSL_ASSIGN_OR_RETURN(const std::string path, SocketPath(address));
  const Knock knock = KnockOn(path);
  if (knock.error == 0) {
    Print("ok", "socket", address);
    return knock.listener;
  }
  std::string finding = absl::StrFormat("%s: %s", address, std::strerror(knock.error));
  if (knock.error != EACCES) {
    return Fail("socket", finding,
                "Start `attnprep serve` with this --address, and mount its folder in both "
                "containers. If it runs, its log says what it waits for.");
  }
  if (struct stat file{}; stat(path.c_str(), &file) == 0) {
    absl::StrAppendFormat(&finding, " (owner %d:%d, mode %o; this is user %d)", file.st_uid,
                          file.st_gid, file.st_mode & 0777, getuid());
  }
  return Fail("socket", finding,
              "Run as the service's user, or start it with --socket_group and one of your groups. "
              "The socket's folder must let you in too.");
}

absl::Status CheckPids(const v1::ServerInfo& server, pid_t listener) {
  const pid_t pid = server.pid();
  if (listener == pid) {
    Print("ok", "PIDs", absl::StrFormat("one namespace; the service is process %d", pid));
    return absl::OkStatus();
  }
  const std::string finding = absl::StrFormat(
      "the service is process %d of another namespace, and CUDA IPC fails between equal PIDs", pid);
  if (pid == getpid() && server.device().kind() == v1::DEVICE_KIND_CUDA) {
    return Fail("PIDs", finding, kSharePids);
  }
  Print("warn", "PIDs", finding, kSharePids);
  return absl::OkStatus();
}

absl::Status CheckGpu(const v1::DeviceInfo& wanted) {
  const auto any = runtime::OpenCudaDevice();
  constexpr std::string_view kDriverCure =
      "Install NVIDIA's driver 580 or later, and give the container the GPU's claim (Docker: "
      "--gpus).";
  if (wanted.kind() != v1::DEVICE_KIND_CUDA) {
    Print("warn", "driver",
          absl::StrCat("the service is on the CPU device; here: ",
                       any.ok() ? std::string_view((*any)->info().name()) : any.status().message()),
          any.ok() ? "Start the service with --device=cuda." : kDriverCure);
    return absl::OkStatus();
  }
  if (!any.ok()) return Fail("driver", any.status().message(), kDriverCure);
  Print("ok", "driver", "CUDA works");
  const auto same = runtime::OpenDevice(wanted);
  if (!same.ok()) {
    return Fail("GPU", same.status().message(),
                "Give both containers one resource claim (the device plugin gives each its own "
                "GPU), or use the socket of this GPU's service.");
  }
  Print("ok", "GPU", absl::StrFormat("%s, %s", wanted.name(), wanted.gpu_uuid()));
  if (wanted.mps() && (*same)->info().mps()) {
    Print("ok", "MPS", "on for both");
  } else {
    Print("warn", "MPS",
          absl::StrFormat("off for %s, so each hand-off switches GPU contexts",
                          wanted.mps() ? "this process" : "the service"),
          "Decode in-process, or set gpu.mps.enabled in the chart; elsewhere run "
          "nvidia-cuda-mps-control, and give both one CUDA_MPS_PIPE_DIRECTORY.");
  }
  return absl::OkStatus();
}

absl::Status CheckDurability(Client& client) {
  const std::string& keeper = client.server().keeper();
  if (keeper.empty()) {
    Print("", "keeper", "none, so the caches end with the service");
    return absl::OkStatus();
  }
  const absl::StatusOr<Cache> cache = CreateScratchCache(client, bench::MainJob::Layout());
  if (!cache.ok()) {
    return Fail("descriptor", cache.status().message(),
                absl::StrCat("Mount the socket's whole folder, and not the socket alone: a durable "
                             "cache's descriptor comes from ",
                             client.options().address, kDescriptorSocketSuffix));
  }
  Print("ok", "descriptor", "a durable cache's descriptor arrives, and maps");
  v1::GetServerInfoRequest request;
  ABSL_ASSIGN_OR_RETURN(
      const auto now,
      client.Call(client.stub(), &v1::AttnPrepService::Stub::GetServerInfo, request));
  if (!now.keeper_connected()) {
    return Fail("keeper", "the service has lost it, so the caches would end with the service",
                absl::StrFormat("Start `attnprep-keeper %s`.", keeper));
  }
  Print("ok", "keeper", keeper);
  return absl::OkStatus();
}

// The service writes memory that this process allocated.
absl::Status ShareOwnMemory(Client& client, runtime::Stream& stream) {
  const std::string sent = "a round trip";
  ABSL_ASSIGN_OR_RETURN(auto memory, client.device().Allocate(sent.size()));
  ABSL_ASSIGN_OR_RETURN(const Region region, client.RegisterHost(std::move(memory)));
  ABSL_RETURN_IF_ERROR(client.Write(region.Tensor(v1::DATA_TYPE_UINT8, {std::ssize(sent)}), sent));
  std::string got(sent.size(), '\0');
  ABSL_RETURN_IF_ERROR(stream.Copy(got.data(), region.data(), got.size()));
  ABSL_RETURN_IF_ERROR(stream.Synchronize());
  return got == sent ? absl::OkStatus() : absl::DataLossError("the service's write did not arrive");
}

// Microseconds for a tiny kernel here and a tiny call there. On a GPU the calls are all sent before
// the first may start, which leaves the RPCs out.
absl::StatusOr<double> TimeHandOff(Client& client, bench::MainJob& job, runtime::Stream& stream) {
  constexpr int kCalls = 32;
  const bool ahead = stream.native() != nullptr;
  uint64_t* gate = client.timelines() + runtime::kTimelines - 1;
  std::byte* input = job.region().data();
  ABSL_RETURN_IF_ERROR(stream.Fill(input, 0, 256));  // Loading its kernel would wait for the gate.
  std::vector<double> times;
  for (uint64_t round = 1; round <= 9; ++round) {
    ABSL_RETURN_IF_ERROR(stream.Synchronize());
    absl::Status status = ahead ? stream.WaitAtLeast(gate, round) : absl::OkStatus();
    bench::Stopwatch stopwatch;
    for (int i = 0; i < kCalls && status.ok(); ++i) {
      if (ahead) status.Update(stream.Fill(input, 0, 256));
      status.Update(client.Run(job.call(), stream.native()).status());
    }
    if (ahead) stopwatch = {};
    runtime::Store(gate, round);
    status.Update(client.Synchronize(stream.native()));
    ABSL_RETURN_IF_ERROR(status);
    times.push_back(stopwatch.Microseconds() / kCalls);
  }
  return bench::Quantile(times, 0.5);
}

absl::Status RoundTrip(Client& client) {
  ABSL_ASSIGN_OR_RETURN(const auto stream, client.device().NewStream());
  ABSL_RETURN_IF_ERROR(ShareOwnMemory(client, *stream));
  ABSL_ASSIGN_OR_RETURN(const Cache cache, CreateScratchCache(client, bench::MainJob::Layout()));
  const bench::JobShape shape = {
      .tokens = 1, .heads = 1, .padded_heads = 1, .top_k = 32, .leased = false};
  ABSL_ASSIGN_OR_RETURN(auto job, bench::MainJob::Create(client, cache, shape));
  ABSL_RETURN_IF_ERROR(job.Randomize(1, *stream));
  ABSL_RETURN_IF_ERROR(stream->Synchronize());
  ABSL_RETURN_IF_ERROR(client.Run(job.call(), stream->native()).status());
  ABSL_RETURN_IF_ERROR(job.Check(nullptr, *stream));
  Print("ok", "round trip", "memory is shared both ways, and a call gives the right bytes");
  ABSL_ASSIGN_OR_RETURN(const double microseconds, TimeHandOff(client, job, *stream));
  Print("ok", "hand-off",
        absl::StrFormat("%.0f us to the service and back, %s the RPC", microseconds,
                        stream->native() != nullptr ? "without" : "with"));
  return absl::OkStatus();
}

}  // namespace

absl::Status Doctor(Arguments) {
  ABSL_RETURN_IF_ERROR(CheckShm());
  std::string address = ServiceAddress();
  std::unique_ptr<LocalService> own_service;
  if (address == DefaultAddress() && access(SocketPath(address)->c_str(), F_OK) != 0) {
    Print("", "", "No service is named or running, so this tries one of its own.");
    ABSL_ASSIGN_OR_RETURN(own_service, StartOwnService());
    address = own_service->address();
  }
  ABSL_ASSIGN_OR_RETURN(const pid_t listener, CheckSocket(address));
  const auto answer =
      AskService(&v1::AttnPrepService::Stub::GetServerInfo, {}, kProbeTimeout, address);
  if (!answer.ok()) return Fail("service", answer.status().message(), "Read the service's log.");
  Print("ok", "service", "attnprep " + answer->info().version());
  absl::Status status = CheckGpu(answer->info().device());
  status.Update(CheckPids(answer->info(), listener));
  ABSL_RETURN_IF_ERROR(status);

  const auto client =
      Client::Connect({.address = address, .name = "doctor", .rpc_timeout = absl::Seconds(30)});
  if (client.ok()) {
    ABSL_RETURN_IF_ERROR(CheckDurability(**client));
  }
  status = client.ok() ? RoundTrip(**client) : client.status();
  if (status.ok()) return status;
  return Fail("round trip", status.message(),
              absl::StrContains(status.message(), "/dev/shm")   ? kShareShm
              : absl::StrContains(status.message(), "cuda_ipc") ? kSharePids
                                                                : "");
}

}  // namespace attnprep::cli
