#include "client/inprocess/attnprep.h"

#include <climits>
#include <exception>
#include <memory>
#include <string>

#include "absl/status/status_macros.h"
#include "absl/strings/str_cat.h"
#include "client/inprocess/gpu_keeper.h"
#include "client/inprocess/session.h"
#include "client/inprocess/stages.h"

// The two functions that would need a libstdc++ newer than GLIBCXX_3.4.30, which is what an
// engine's process may have loaded already.
template void std::string::_M_replace_cold(char*, size_t, const char*, size_t, size_t);
// NOLINTNEXTLINE(bugprone-reserved-identifier,readability-identifier-naming)
extern "C" [[noreturn]] void __cxa_call_terminate(void*) noexcept { std::terminate(); }

namespace inprocess = attnprep::inprocess;
namespace v1 = attnprep::v1;

struct attnprep_session {
  std::unique_ptr<inprocess::Session> session;
};

struct attnprep_program {
  const inprocess::Session& session;
  inprocess::Program program;
  std::string outputs;
};

struct attnprep_plan {
  std::unique_ptr<inprocess::Stages> stages;
};

namespace {

thread_local std::string last_error;

int Report(const absl::Status& status) {
  if (!status.ok()) last_error = status.message();
  return status.raw_code();
}

template <typename Message>
absl::StatusOr<Message> Parse(const void* data, size_t size) {
  Message message;
  if (size <= INT_MAX && message.ParseFromArray(data, size)) return message;
  return absl::InvalidArgumentError(
      absl::StrCat("the ", size, " bytes given are not a serialized ", message.GetTypeName()));
}

std::span<std::byte> Bytes(void* data, uint64_t size) {
  return {static_cast<std::byte*>(data), data == nullptr ? 0 : size};
}

CUstream_st* Stream(void* stream) { return static_cast<CUstream_st*>(stream); }

// Any call into CUDA makes the session's GPU the thread's, which the caller must not notice.
inprocess::GpuKeeper KeepGpu(const inprocess::Session& session) {
  return inprocess::GpuKeeper(session.device().info());
}

}  // namespace

uint32_t attnprep_abi_version() { return ATTNPREP_ABI_VERSION; }

const char* attnprep_last_error() { return last_error.c_str(); }

int attnprep_open(const void* device, size_t device_size, attnprep_session** session) {
  return Report([&]() -> absl::Status {
    ABSL_ASSIGN_OR_RETURN(const auto info, Parse<v1::DeviceInfo>(device, device_size));
    const inprocess::GpuKeeper keeper(info);
    ABSL_ASSIGN_OR_RETURN(auto opened, inprocess::Session::Open(info));
    *session = new attnprep_session{std::move(opened)};
    return absl::OkStatus();
  }());
}

void attnprep_close(attnprep_session* session) {
  if (session == nullptr) return;
  const auto keeper = KeepGpu(*session->session);
  delete session;
}

int attnprep_map(attnprep_session* session, const char* address, const void* cache,
                 size_t cache_size, void** slab) {
  const auto keeper = KeepGpu(*session->session);
  return Report([&]() -> absl::Status {
    ABSL_ASSIGN_OR_RETURN(const auto parsed, Parse<v1::Cache>(cache, cache_size));
    ABSL_ASSIGN_OR_RETURN(*slab, session->session->Map(address, parsed));
    return absl::OkStatus();
  }());
}

void attnprep_unmap(attnprep_session* session, void* slab) {
  const auto keeper = KeepGpu(*session->session);
  session->session->Unmap(slab);
}

int attnprep_attach(attnprep_session* session, const void* cache, size_t cache_size, void* slab) {
  const auto keeper = KeepGpu(*session->session);
  const auto parsed = Parse<v1::Cache>(cache, cache_size);
  return Report(parsed.ok() ? session->session->Attach(*parsed, static_cast<std::byte*>(slab))
                            : parsed.status());
}

void attnprep_detach(attnprep_session* session, uint64_t cache_id) {
  session->session->Detach(cache_id);
}

int attnprep_program_create(attnprep_session* session, const void* stage, size_t stage_size,
                            const attnprep_region* regions, size_t region_count, void* scratch,
                            uint64_t scratch_bytes, attnprep_program** program) {
  return Report([&]() -> absl::Status {
    ABSL_ASSIGN_OR_RETURN(const auto ops, Parse<v1::Stage>(stage, stage_size));
    ABSL_ASSIGN_OR_RETURN(
        inprocess::Program compiled,
        session->session->Compile(ops, {regions, region_count}, Bytes(scratch, scratch_bytes)));
    v1::PlannedStage described;
    described.mutable_outputs()->Assign(compiled.outputs.begin(), compiled.outputs.end());
    *program =
        new attnprep_program{*session->session, std::move(compiled), described.SerializeAsString()};
    return absl::OkStatus();
  }());
}

uint64_t attnprep_program_scratch_bytes(const attnprep_program* program) {
  return program->program.scratch_bytes;
}

const void* attnprep_program_outputs(const attnprep_program* program, size_t* size) {
  *size = program->outputs.size();
  return program->outputs.data();
}

int attnprep_program_launch(const attnprep_program* program, void* stream) {
  const auto keeper = KeepGpu(program->session);
  return Report(program->session.Launch(program->program, Stream(stream)));
}

void attnprep_program_destroy(attnprep_program* program) { delete program; }

int attnprep_plan_create(attnprep_session* session, const void* request, size_t request_size,
                         const void* planned, size_t planned_size, const attnprep_region* workspace,
                         const attnprep_region* regions, size_t region_count,
                         attnprep_plan** plan) {
  const auto keeper = KeepGpu(*session->session);
  return Report([&]() -> absl::Status {
    ABSL_ASSIGN_OR_RETURN(const auto asked, Parse<v1::CreatePlanRequest>(request, request_size));
    ABSL_ASSIGN_OR_RETURN(const auto answer, Parse<v1::Plan>(planned, planned_size));
    ABSL_ASSIGN_OR_RETURN(auto stages,
                          inprocess::Stages::Create(*session->session, asked, answer,
                                                    Bytes(workspace->data, workspace->bytes),
                                                    {regions, region_count}));
    *plan = new attnprep_plan{std::move(stages)};
    return absl::OkStatus();
  }());
}

int attnprep_plan_signal(attnprep_plan* plan, uint32_t stage, void* stream) {
  const auto keeper = KeepGpu(plan->stages->session());
  return Report(plan->stages->Signal(stage, Stream(stream)));
}

int attnprep_plan_wait(attnprep_plan* plan, uint32_t stage, void* stream) {
  const auto keeper = KeepGpu(plan->stages->session());
  return Report(plan->stages->Wait(stage, Stream(stream)));
}

int attnprep_plan_run(attnprep_plan* plan, uint32_t stage, void* stream) {
  const auto keeper = KeepGpu(plan->stages->session());
  return Report(plan->stages->Run(stage, Stream(stream)));
}

int attnprep_plan_status(const attnprep_plan* plan) { return Report(plan->stages->status()); }

void attnprep_plan_reset(attnprep_plan* plan) { plan->stages->Reset(); }

void attnprep_plan_destroy(attnprep_plan* plan) {
  if (plan == nullptr) return;
  const auto keeper = KeepGpu(plan->stages->session());
  delete plan;
}
