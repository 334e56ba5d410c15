#include "client/inprocess/stages.h"

#include <algorithm>

#include "absl/status/status_macros.h"
#include "absl/strings/str_format.h"
#include "base/text.h"
#include "runtime/cuda/stream.h"
#include "runtime/shared_memory.h"
#include "runtime/words.h"

namespace attnprep::inprocess {
namespace {

using runtime::Load;
using runtime::Store;

bool OnGpu(const runtime::Device& device) { return device.info().kind() == v1::DEVICE_KIND_CUDA; }

}  // namespace

absl::StatusOr<std::unique_ptr<Stages>> Stages::Create(const Session& session,
                                                       const v1::CreatePlanRequest& request,
                                                       const v1::Plan& plan,
                                                       std::span<std::byte> workspace,
                                                       Regions regions) {
  ABSL_RETURN_IF_ERROR(CheckLayoutVersion(plan.layout_version(), "the plan"));
  if (request.stages_size() != plan.stages_size()) {
    return absl::InvalidArgumentError(absl::StrFormat("the request has %d stages, but the plan %d",
                                                      request.stages_size(), plan.stages_size()));
  }
  std::unique_ptr<Stages> stages(new Stages(session));
  stages->timeout_ = absl::Milliseconds(plan.timeout_ms());
  stages->serial_ = plan.serial();
  stages->local_.resize(plan.stages_size());
  ABSL_RETURN_IF_ERROR(stages->MapWords(plan, workspace));
  const bool can_abort = !std::ranges::all_of(plan.stages(), &v1::PlannedStage::in_process);
  for (int i = 0; i < plan.stages_size(); ++i) {
    if (!plan.stages(i).in_process()) continue;
    auto program = session.Compile(request.stages(i), regions, plan.stages(i), workspace);
    ABSL_RETURN_IF_ERROR(Prefixed(absl::StrCat("stages[", i, "]."), program.status()));
    program->context.replayed = true;
    if (can_abort) program->context.abort = &stages->plan_words_->abort;
    stages->local_[i] = *std::move(program);
  }
  if (stages->shared_ != nullptr) stages->watcher_ = std::thread(&Stages::Watch, stages.get());
  return stages;
}

absl::Status Stages::MapWords(const v1::Plan& plan, std::span<std::byte> workspace) {
  runtime::Device& device = session_.device();
  const uint64_t stage_bytes = local_.size() * sizeof(runtime::StageWords);
  if (plan.control_offset() > workspace.size() ||
      workspace.size() - plan.control_offset() < sizeof(runtime::PlanWords) + stage_bytes) {
    return absl::InvalidArgumentError("the plan's words lie outside the workspace given");
  }
  plan_words_ = reinterpret_cast<runtime::PlanWords*>(workspace.data() + plan.control_offset());
  stage_words_ = reinterpret_cast<runtime::StageWords*>(plan_words_ + 1);
  if (!plan.words_shm_name().empty()) {
    ABSL_ASSIGN_OR_RETURN(shared_, runtime::SharedMemory::Open(plan.words_shm_name()));
    if (shared_->bytes().size() < stage_bytes) {
      return absl::InvalidArgumentError("the plan's shared memory is too small for its stages");
    }
    ABSL_ASSIGN_OR_RETURN(pin_, device.Pin(shared_->bytes()));
    stage_words_ = reinterpret_cast<runtime::StageWords*>(shared_->bytes().data());
  }
  ABSL_ASSIGN_OR_RETURN(client_memory_, device.AllocateHost(sizeof(runtime::ClientWords)));
  client_words_ = reinterpret_cast<runtime::ClientWords*>(client_memory_->bytes().data());
  if (!OnGpu(device)) return absl::OkStatus();
  return runtime::CudaStatus(static_cast<cudaError_t>(runtime::LoadHandshakeKernel()),
                             "loading the handshake kernel");
}

Stages::~Stages() {
  stopping_.Notify();
  if (watcher_.joinable()) watcher_.join();
}

absl::Status Stages::Signal(uint32_t stage, CUstream_st* stream) const {
  return Enqueue(stage, stream, /*signal=*/true, /*wait=*/false);
}

absl::Status Stages::Wait(uint32_t stage, CUstream_st* stream) const {
  return Enqueue(stage, stream, /*signal=*/false, /*wait=*/true);
}

absl::Status Stages::Run(uint32_t stage, CUstream_st* stream) const {
  return Enqueue(stage, stream, /*signal=*/true, /*wait=*/true);
}

absl::Status Stages::Enqueue(uint32_t stage, CUstream_st* stream, bool signal, bool wait) const {
  if (stage >= local_.size()) {
    return absl::InvalidArgumentError(
        absl::StrFormat("stage is %d, but the plan has %d stages", stage, local_.size()));
  }
  const auto borrowed = session_.device().BorrowStream(stream);
  if (const std::optional<Program>& local = local_[stage]) {
    ABSL_RETURN_IF_ERROR(signal ? session_.Launch(*local, stream) : absl::OkStatus());
    // An abort after the step's last hand-off stops these stages too, and must not go unseen.
    const bool checks = wait && stage + 1 == local_.size() && local->context.abort != nullptr;
    return checks ? RunHandshake(stage, *borrowed, /*signal=*/false, /*wait=*/false)
                  : absl::OkStatus();
  }
  if (shared_ == nullptr || !wait) return RunHandshake(stage, *borrowed, signal, signal && wait);
  if (signal) {
    ABSL_RETURN_IF_ERROR(RunHandshake(stage, *borrowed, /*signal=*/true, /*wait=*/false));
  }
  ABSL_RETURN_IF_ERROR(borrowed->WaitEqual(&stage_words_[stage].done, 1));
  return RunHandshake(stage, *borrowed, /*signal=*/false, /*wait=*/false);
}

absl::Status Stages::RunHandshake(uint32_t stage, runtime::Stream& stream, bool signal,
                                  bool wait) const {
  const runtime::Handshake handshake = {
      .stage = &stage_words_[stage],
      .plan = plan_words_,
      .serial = serial_,
      .client = client_words_,
      .timeout_ns = static_cast<uint64_t>(absl::ToInt64Nanoseconds(timeout_)),
      .watched = shared_ != nullptr,
      .signal = signal,
      .wait = wait};
  if (!OnGpu(session_.device())) {
    runtime::RunHandshakeOnCpu(handshake);
    return absl::OkStatus();
  }
  return runtime::CudaStatus(
      static_cast<cudaError_t>(runtime::RunHandshakeOnCuda(handshake, stream.native())),
      "a handshake");
}

void Stages::Watch() {
  const absl::Duration period =
      std::clamp(timeout_ / 8, absl::Milliseconds(1), absl::Milliseconds(100));
  const std::span<runtime::StageWords> words(stage_words_, local_.size());
  const auto running = [](const runtime::StageWords& stage) { return Load(&stage.done) == 0; };
  uint32_t signals = 0;
  absl::Time progress = absl::Now();
  while (!stopping_.WaitForNotificationWithTimeout(period)) {
    const uint32_t before = std::exchange(signals, Load(&client_words_->signals));
    if (signals != before || std::ranges::none_of(words, running)) progress = absl::Now();
    if (absl::Now() - progress <= timeout_) continue;
    Store(&client_words_->failed, 1);
    for (runtime::StageWords& stage : words) Store(&stage.done, 1);
  }
}

absl::Status Stages::status() const {
  if (Load(&client_words_->failed) == 0) return absl::OkStatus();
  return absl::AbortedError(absl::StrFormat(
      "the plan has failed: the service is gone, a step was not started, or one side kept the "
      "other "
      "waiting for %v; discard the step's results, drain the stream and reset the plan",
      timeout_));
}

void Stages::Reset() { Store(&client_words_->failed, 0); }

}  // namespace attnprep::inprocess
