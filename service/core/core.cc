#include "service/core/core.h"

#include <malloc.h>

#include <cstdlib>
#include <string>

#include "absl/log/log.h"
#include "absl/status/status_macros.h"
#include "absl/strings/str_format.h"
#include "base/text.h"
#include "base/version.h"
#include "runtime/shared_memory.h"

namespace attnprep::service {
namespace {

// CUDA has at most 32 hardware queues, and the service needs a few streams besides its lanes.
constexpr uint32_t kHardwareQueues = 32;
constexpr uint32_t kMaxLanes = kHardwareQueues - 4;

absl::Status CheckOptions(const Options& options) {
  struct Range {
    std::string_view flag;
    uint32_t value;
    uint32_t most;
  };
  for (const auto& [flag, value, most] : {
           Range{"lanes", options.lanes, kMaxLanes},
           Range{"workspace_mib", std::max(options.workspace_mib, 1U), 1 << 20},
           Range{"staging_mib", options.staging_mib, 1 << 20},
           Range{"max_message_mib", options.max_message_mib, 1024},
           Range{"max_rpcs", options.max_rpcs, 1 << 16},
           Range{"max_connections", options.max_connections, 4096},
       }) {
    if (value < 1 || value > most) {
      return absl::InvalidArgumentError(
          absl::StrFormat("--%s is %d, but must be from 1 to %d", flag, value, most));
    }
  }
  if (options.stall_timeout <= absl::ZeroDuration()) {
    return absl::InvalidArgumentError("--stall_timeout must be above 0");
  }
  return absl::OkStatus();
}

absl::StatusOr<std::unique_ptr<runtime::Device>> OpenDevice(const Options& options) {
  if (options.device == "cpu") return runtime::OpenCpuDevice();
  if (options.device != "cuda" && options.device != "auto") {
    return absl::InvalidArgumentError(
        absl::StrFormat("--device is %s, but must be auto, cuda or cpu", Quoted(options.device)));
  }
  // Streams that share a hardware queue block each other. The default is 8, and 2 under MPS.
  setenv("CUDA_DEVICE_MAX_CONNECTIONS", absl::StrCat(kHardwareQueues).c_str(), /*replace=*/1);
  auto gpu = runtime::OpenCudaDevice(options.gpu);
  // A GPU that was asked for, or that is there and fails, is an error.
  if (!absl::IsUnavailable(gpu.status()) || options.device == "cuda" ||
      options.gpu != Options().gpu) {
    return gpu;
  }
  LOG(INFO) << "Using the CPU device: " << gpu.status().message();
  return runtime::OpenCpuDevice();
}

// Unlike the resident size, it leaves out what malloc keeps for reuse, so a leak shows in it.
uint64_t HeapBytes() {
  // glibc 2.28 has no mallinfo2. As unsigned numbers, these are right up to 4 GiB each.
  const struct mallinfo heap = mallinfo();
  return uint64_t{static_cast<uint32_t>(heap.uordblks)} + static_cast<uint32_t>(heap.hblkhd);
}

}  // namespace

absl::StatusOr<std::unique_ptr<Core>> Core::Create(
    const Options& options, uint64_t workspace_bytes,
    std::function<void(const absl::Status&)> on_fatal, std::unique_ptr<runtime::Device> device) {
  ABSL_RETURN_IF_ERROR(CheckOptions(options));
  std::unique_ptr<Core> core(new Core(options));
  if (device == nullptr) {
    ABSL_ASSIGN_OR_RETURN(device, OpenDevice(options));
  }
  core->device_ = std::move(device);
  ABSL_RETURN_IF_ERROR(core->Init(workspace_bytes, std::move(on_fatal)));
  return core;
}

absl::Status Core::Init(uint64_t workspace_bytes,
                        std::function<void(const absl::Status&)> on_fatal) {
  runtime::SharedMemory::RemoveOrphans();
  runtime::SharedMemory::SurviveDamage();
  ABSL_RETURN_IF_ERROR(device_->LoadKernels());
  auto workspace = device_->Allocate(workspace_bytes);
  ABSL_RETURN_IF_ERROR(Prefixed("--workspace_mib: ", workspace.status()));
  workspace_ = std::make_unique<Arena>(*std::move(workspace), "workspace",
                                       "release leases, or raise --workspace_mib");
  auto staging = device_->AllocateHost(MiB(options_.staging_mib));
  ABSL_RETURN_IF_ERROR(Prefixed("--staging_mib: ", staging.status()));
  staging_ = std::make_unique<Arena>(*std::move(staging), "staging memory",
                                     "send less at once, or raise --staging_mib");
  ABSL_ASSIGN_OR_RETURN(scheduler_,
                        Scheduler::Create(*device_, options_, metrics_, std::move(on_fatal)));
  allocator_ = std::make_unique<Allocator>(*device_, *scheduler_, metrics_);
  caches_ = std::make_unique<CacheStore>(options_, *allocator_, *scheduler_, *staging_,
                                         workspace_bytes, metrics_);
  ABSL_ASSIGN_OR_RETURN(connections_,
                        ConnectionTable::Create(*device_, options_, *scheduler_, *allocator_));
  ExportGauges();
  return absl::OkStatus();
}

Core::~Core() {
  if (connections_ == nullptr) return;
  for (const auto& connection : connections_->List()) connections_->Close(connection->id());
  scheduler_->Drain();
}

absl::StatusOr<std::shared_ptr<Arena::Block>> Core::Take(Arena& arena, uint64_t bytes) {
  if (auto block = arena.Allocate(bytes); block.ok()) return block;
  scheduler_->Collect();
  return arena.Allocate(bytes);
}

void Core::ExportGauges() {
  const v1::DeviceInfo& info = device_->info();
  metrics_
      .Gauge("info", "The release and the device.",
             {{"version", ATTNPREP_VERSION},
              {"device", info.name()},
              {"mps", info.mps() ? "true" : "false"}})
      .Set(1);
  metrics_.Gauge("workspace_capacity_bytes", "The size of the workspace.")
      .Set(workspace_->capacity());
  const auto gauge = [this](std::string_view name, const std::string& help, auto value) {
    metrics_.OnScrape([&gauge = metrics_.Gauge(name, help), value] { gauge.Set(value()); });
  };
  const auto count = [this](Connection::Kind kind) {
    return [this, kind] {
      uint64_t total = 0;
      for (const auto& connection : connections_->List()) total += connection->Count(kind);
      return total;
    };
  };
  gauge("workspace_used_bytes", "Workspace in use.", [this] { return workspace_->used(); });
  gauge("heap_bytes", "Host memory that is allocated and not freed.", HeapBytes);
  gauge("connections", "Open connections.", [this] { return connections_->List().size(); });
  gauge("caches", "Caches.", [this] { return caches_->List().size(); });
  gauge("queued_work", "Calls and plan steps in flight.", [this] { return scheduler_->queued(); });
  gauge("regions", "Regions that clients hold.", count(Connection::Kind::kRegion));
  gauge("leases", "Leases that clients hold.", count(Connection::Kind::kLease));
  gauge("plans", "Plans that clients hold.", count(Connection::Kind::kPlan));
}

}  // namespace attnprep::service
