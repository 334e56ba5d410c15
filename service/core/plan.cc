#include "service/core/plan.h"

#include <algorithm>
#include <array>
#include <vector>

#include "absl/log/log.h"
#include "absl/status/status_macros.h"
#include "absl/strings/str_format.h"
#include "base/backoff.h"
#include "base/round.h"
#include "base/text.h"
#include "runtime/handshake.h"
#include "runtime/shared_memory.h"
#include "runtime/slab_header.h"
#include "service/core/binder.h"

namespace attnprep::service {
namespace {

using runtime::PlanWords;
using runtime::StageWords;

// A graph is one command, but a long one. This lets three steps be on the device at once.
constexpr int kStepCost = 48;
// A step without a graph must fit a stream, which takes about a thousand commands.
constexpr int kMaxUnrecordedCost = 600;
// What a hand-off costs on an H100 without MPS.
constexpr double kSwitchMilliseconds = 0.3;

}  // namespace

// Constant once it is built.
struct Plan::Compiled final : Resource {
  explicit Compiled(Core& core)
      : shared(core.scheduler().stream()), serial(core.connections().NewId()) {}
  // The words are about to be another's, and a stalled client's stream may yet come to signal.
  ~Compiled() override {
    if (words == nullptr) return;
    shared.Write(&words->serial, uint64_t{0}).IgnoreError();
    shared.Synchronize().IgnoreError();
  }

  runtime::Stream& shared;
  const uint64_t serial;
  Holds holds;
  absl::Duration timeout;
  PlanWords* words = nullptr;
  StageWords* stages = nullptr;
  size_t stage_count = 0;
  std::vector<uint32_t> served;  // The stages that run here.
  std::shared_ptr<runtime::Memory> host_words;
  uint32_t* aborted = nullptr;             // In host memory: the abort word after the last step.
  std::vector<kernels::Program> programs;  // Of the served stages.
  kernels::Program nothing;
  kernels::Context context;
  // By the value of `go` that they wait for. Null if the plan could not be recorded.
  std::array<std::shared_ptr<runtime::Graph>, 2> graphs;
  int64_t ops = 0;
  int64_t tokens = 0;

  int StepCost() const { return graphs[0] != nullptr ? kStepCost : served.size() + ops + 1; }

  absl::Status EnqueueStep(runtime::Stream& stream, uint32_t go) const {
    for (size_t i = 0; i < programs.size(); ++i) {
      StageWords& stage = stages[served[i]];
      ABSL_RETURN_IF_ERROR(stream.WaitEqual(&stage.go, go));
      ABSL_RETURN_IF_ERROR(stream.Launch(programs[i], context, {.word = &stage.done, .value = 1}));
    }
    // A kernel reports the abort word. A copy would wait in a queue that other streams share.
    return stream.Launch(nothing, context, {.word = aborted, .source = context.abort});
  }
};

class Plan::Builder {
 public:
  Builder(Core& core, Connection& connection)
      : core_(core), connection_(connection), binder_(core, connection) {}

  absl::StatusOr<v1::Plan> Build(Recorder& recorder, const v1::CreatePlanRequest& request) {
    if (request.stages().empty() ||
        std::cmp_greater(request.stages_size(), core_.options().max_ops)) {
      return absl::InvalidArgumentError(
          absl::StrFormat("stages has %d entries, but must have from 1 to --max_ops, which is %d",
                          request.stages_size(), core_.options().max_ops));
    }
    compiled_->timeout = connection_.stall_timeout();
    if (request.timeout_ms() > 0) {
      compiled_->timeout = std::min(compiled_->timeout, absl::Milliseconds(request.timeout_ms()));
    }
    description_.set_timeout_ms(
        std::min<int64_t>(absl::ToInt64Milliseconds(compiled_->timeout), UINT32_MAX));
    description_.set_layout_version(runtime::kLayoutVersion);
    for (const v1::Stage& stage : request.stages()) {
      const std::string where = absl::StrCat("stages[", compiled_->stage_count, "].");
      ABSL_RETURN_IF_ERROR(
          Prefixed(where, AddStage(stage, request.in_process() || stage.in_process())));
    }
    ABSL_RETURN_IF_ERROR(PlaceWords());
    ABSL_ASSIGN_OR_RETURN(runtime::Compiled empty, binder_.Compile({}));
    compiled_->nothing = std::move(empty.program);
    compiled_->context = core_.scheduler().context();
    compiled_->context.abort = &compiled_->words->abort;
    compiled_->context.replayed = true;
    ABSL_RETURN_IF_ERROR(Record(recorder));
    ABSL_RETURN_IF_ERROR(FillWorkspace());
    for (auto& held : binder_.TakeHolds()) compiled_->holds.push_back(std::move(held));

    const std::shared_ptr<Plan> plan(new Plan(core_, compiled_));
    {
      const absl::MutexLock lock(plan->mutex_);
      ABSL_RETURN_IF_ERROR(plan->Begin());
    }
    ABSL_ASSIGN_OR_RETURN(const uint64_t id, connection_.Add(Connection::Kind::kPlan, plan));
    binder_.KeepLeases();
    description_.set_id(id);
    return std::move(description_);
  }

 private:
  absl::Status AddStage(const v1::Stage& stage, bool in_process) {
    const size_t first_extent = binder_.placed().size();
    ABSL_ASSIGN_OR_RETURN(runtime::Compiled compiled, binder_.Compile(stage.ops()));
    v1::PlannedStage& planned = *description_.add_stages();
    planned.set_in_process(in_process);
    planned.mutable_outputs()->Assign(compiled.outputs.begin(), compiled.outputs.end());
    if (in_process) {
      for (const auto& part : std::span(binder_.placed()).subspan(first_extent)) {
        v1::Extent& extent = *planned.add_workspace();
        extent.set_offset(part.data() - core_.workspace().memory().bytes().data());
        extent.set_bytes(part.size());
      }
    } else {
      compiled_->served.push_back(compiled_->stage_count);
      compiled_->programs.push_back(std::move(compiled.program));
      compiled_->ops += stage.ops_size();
      compiled_->tokens += compiled.tokens;
    }
    ++compiled_->stage_count;
    return absl::OkStatus();
  }

  absl::Status PlaceWords() {
    const uint64_t stage_bytes = compiled_->stage_count * sizeof(StageWords);
    ABSL_ASSIGN_OR_RETURN(const auto control,
                          core_.Take(core_.workspace(), sizeof(PlanWords) + stage_bytes));
    ABSL_ASSIGN_OR_RETURN(const auto aborted, core_.Take(core_.staging(), sizeof(uint32_t)));
    compiled_->holds = {control, aborted};
    compiled_->aborted = reinterpret_cast<uint32_t*>(aborted->bytes().data());
    compiled_->words = reinterpret_cast<PlanWords*>(control->bytes().data());
    compiled_->stages = reinterpret_cast<StageWords*>(compiled_->words + 1);
    description_.set_control_offset(control->offset());
    description_.set_serial(compiled_->serial);

    const v1::DeviceInfo& device = core_.device().info();
    if (compiled_->served.empty() || device.kind() != v1::DEVICE_KIND_CUDA || device.mps()) {
      return absl::OkStatus();
    }
    description_.set_advice(absl::StrFormat(
        "MPS is not active, so the GPU switches between processes twice for each of the %d stages "
        "that the service runs: about %.1f ms a step. Start MPS, or set in_process",
        compiled_->served.size(), compiled_->served.size() * kSwitchMilliseconds));
    ABSL_ASSIGN_OR_RETURN(std::shared_ptr<runtime::SharedMemory> shared,
                          runtime::SharedMemory::Create(RoundUp(stage_bytes, 4096)));
    ABSL_ASSIGN_OR_RETURN(auto pin, core_.device().Pin(shared->bytes()));
    // The mapping outlasts its pin.
    compiled_->host_words = core_.allocator().Adopt(std::move(pin), [shared] {});
    compiled_->stages = reinterpret_cast<StageWords*>(shared->bytes().data());
    description_.set_words_shm_name(shared->name());
    return absl::OkStatus();
  }

  // Instantiating a graph now and then waits for a blocked lane, and holds up every other thread's
  // CUDA calls meanwhile. So beside a stalled client, a plan goes without graphs.
  absl::Status Record(Recorder& recorder) {
    if (compiled_->served.empty()) return absl::OkStatus();
    absl::Status status;
    const bool recorded = core_.scheduler().WhileNoStreamBlocks([&] {
      for (const uint32_t go : {0, 1}) {
        auto graph = recorder.Record(
            [&](runtime::Stream& stream) { return compiled_->EnqueueStep(stream, go); });
        status.Update(graph.status());
        if (graph.ok()) compiled_->graphs[go] = core_.allocator().Adopt(*std::move(graph));
      }
    });
    if (recorded) return status;
    if (compiled_->StepCost() > kMaxUnrecordedCost) {
      return absl::ResourceExhaustedError(absl::StrFormat(
          "a plan of %d stages and operations cannot be recorded while the service waits for a "
          "client; try again when that step or call has ended",
          compiled_->StepCost() - 1));
    }
    absl::StrAppend(
        description_.mutable_advice(), description_.advice().empty() ? "" : ". ",
        "The service was waiting for a client, so it launches this plan's stages one by "
        "one and not as a graph. Create the plan again later");
    return absl::OkStatus();
  }

  // Outputs start as indices of -1, in case the first step fails before it writes them.
  absl::Status FillWorkspace() {
    runtime::Stream& stream = core_.scheduler().stream();
    absl::Status status;
    for (const auto& part : binder_.placed()) {
      status.Update(stream.Fill(part.data(), 0xff, part.size()));
    }
    for (const auto& [to, from, bytes] : binder_.transfers()) {
      status.Update(stream.Copy(to, from, bytes));
    }
    status.Update(stream.Synchronize());
    return status;
  }

  Core& core_;
  Connection& connection_;
  Binder binder_;
  const std::shared_ptr<Compiled> compiled_ = std::make_shared<Compiled>(core_);
  v1::Plan description_;
};

absl::StatusOr<v1::Plan> Plan::Create(Core& core, Connection& connection, Recorder& recorder,
                                      const v1::CreatePlanRequest& request) {
  return Builder(core, connection).Build(recorder, request);
}

Plan::Plan(Core& core, std::shared_ptr<Compiled> compiled)
    : core_(core), compiled_(std::move(compiled)) {}

Plan::~Plan() {
  if (queue_ != nullptr) core_.scheduler().Close(queue_);
}

absl::Status Plan::Begin() {
  const uint64_t stage_bytes = compiled_->stage_count * sizeof(StageWords);
  ABSL_ASSIGN_OR_RETURN(const auto first, core_.Take(core_.staging(), stage_bytes));
  std::uninitialized_fill_n(reinterpret_cast<StageWords*>(first->bytes().data()),
                            compiled_->stage_count, StageWords());
  *compiled_->aborted = 0;
  runtime::Stream& stream = core_.scheduler().stream();
  absl::Status status = stream.Fill(compiled_->words, 0, sizeof(PlanWords));
  status.Update(stream.Write(&compiled_->words->serial, compiled_->serial));
  status.Update(stream.Copy(compiled_->stages, first->bytes().data(), stage_bytes));
  status.Update(stream.Synchronize());
  ABSL_RETURN_IF_ERROR(status);

  const auto on_failure = [&failures = core_.metrics().failed_plans](const absl::Status& why) {
    if (absl::IsCancelled(why)) return;
    failures.Increment();
    LOG(WARNING) << "A plan failed: " << why.message();
  };
  ABSL_ASSIGN_OR_RETURN(queue_, core_.scheduler().NewQueue({.stall_timeout = compiled_->timeout,
                                                            .abort = &compiled_->words->abort,
                                                            .keep = compiled_,
                                                            .on_failure = on_failure}));
  started_ = 0;
  return absl::OkStatus();
}

// The queue keeps `plan` alive.
Work Plan::Step(uint32_t go) const {
  const Compiled* plan = compiled_.get();
  Work work = {.cost = plan->StepCost()};
  work.enqueue = [plan, go](runtime::Stream& stream, const kernels::Context&) {
    return plan->graphs[go] != nullptr ? stream.Replay(*plan->graphs[go])
                                       : plan->EnqueueStep(stream, go);
  };
  work.unblock = [plan, go](runtime::Stream& stream) -> absl::Status {
    for (const uint32_t stage : plan->served) {
      ABSL_RETURN_IF_ERROR(stream.Write(&plan->stages[stage].go, go));
    }
    return absl::OkStatus();
  };
  work.on_done = [plan] {
    if (runtime::Load(plan->aborted) == 0) return absl::OkStatus();
    return absl::AbortedError("the client gave up waiting for a stage; reset the plan");
  };
  return work;
}

absl::Status Plan::StartSteps(uint32_t steps) {
  if (compiled_->served.empty()) return absl::OkStatus();
  Scheduler& scheduler = core_.scheduler();
  const absl::MutexLock lock(mutex_);
  ABSL_RETURN_IF_ERROR(scheduler.CheckRoom(*queue_, steps));
  for (uint32_t i = 0; i < steps; ++i) {
    ABSL_ASSIGN_OR_RETURN(started_, scheduler.Submit(queue_, Step((started_ + 1) % 2)));
  }
  core_.metrics().plan_steps.Increment(steps);
  core_.metrics().operations.Increment(steps * compiled_->ops);
  core_.metrics().tokens.Increment(steps * compiled_->tokens);
  return absl::OkStatus();
}

absl::Status Plan::Reset(absl::FunctionRef<absl::Status()> check) {
  Scheduler& scheduler = core_.scheduler();
  const absl::MutexLock lock(mutex_);
  scheduler.Abort(queue_, absl::CancelledError("the plan is being reset"));
  for (Backoff backoff; scheduler.Holding(*queue_); backoff.Pause()) {
    ABSL_RETURN_IF_ERROR(check());
  }
  return Begin();
}

}  // namespace attnprep::service
