#include "service/core/calls.h"

#include <algorithm>
#include <vector>

#include "absl/status/status_macros.h"
#include "absl/strings/str_format.h"
#include "base/text.h"
#include "service/core/binder.h"

namespace attnprep::service {
namespace {

using Transfers = std::vector<Binder::Transfer>;

// Streams share the copy engines' queues, so a copy must never stand behind a wait for a client.
// Work this costly starts only once its fences are reached and the work before it has ended.
constexpr int kCopyCost = 1 << 16;

absl::Status Enqueue(runtime::Stream& stream, const Transfers& transfers) {
  for (const auto& [to, from, bytes] : transfers) {
    if (bytes > 0) {
      ABSL_RETURN_IF_ERROR(stream.Copy(to, from, bytes));
    }
  }
  return absl::OkStatus();
}

std::string_view Text(const std::byte* data, uint64_t bytes) {
  return {reinterpret_cast<const char*>(data), bytes};
}

// Staging memory for bytes that go into one response.
absl::StatusOr<std::shared_ptr<Arena::Block>> StageResponse(Core& core, uint64_t bytes) {
  if (bytes >= MiB(core.options().max_message_mib)) {
    return absl::ResourceExhaustedError(absl::StrFormat(
        "the response would hold %d bytes, but --max_message_mib allows %d; map the memory, or "
        "read it in parts",
        bytes, MiB(core.options().max_message_mib)));
  }
  return core.Take(core.staging(), bytes);
}

// Plans the copies of all leased outputs into one block of staging memory.
absl::StatusOr<std::shared_ptr<Arena::Block>> StageOutputs(Core& core, Binder& binder,
                                                           const std::vector<v1::Output>& outputs,
                                                           Transfers& transfers) {
  uint64_t total = 0;
  for (const v1::Output& output : outputs) {
    ABSL_ASSIGN_OR_RETURN(const std::span<std::byte> from, binder.DenseSpan(output.tensor()));
    transfers.push_back({nullptr, from.data(), from.size()});
    total += from.size();
  }
  ABSL_ASSIGN_OR_RETURN(std::shared_ptr<Arena::Block> block, StageResponse(core, total));
  std::byte* to = block->bytes().data();
  for (Binder::Transfer& transfer : transfers) transfer.to = std::exchange(to, to + transfer.bytes);
  return block;
}

absl::Status CopyAndWait(Core& core, Connection& connection, Binder::Transfer transfer, Holds holds,
                         CallerCheck check) {
  Work work = {
      .enqueue = [transfer](runtime::Stream& stream,
                            const kernels::Context&) { return Enqueue(stream, {transfer}); },
      .holds = std::move(holds),
      .cost = kCopyCost};
  ABSL_ASSIGN_OR_RETURN(const uint64_t number,
                        core.scheduler().Submit(connection.queue(), std::move(work)));
  return core.scheduler().Wait(*connection.queue(), number, check);
}

}  // namespace

absl::Status Release(Connection& connection, const v1::Release& release) {
  ABSL_ASSIGN_OR_RETURN(Fences after, connection.ToFences(release.after(), "release.after"));
  return Prefixed("release: ", connection.Release(release.ids(), std::move(after)));
}

absl::Status UnregisterRegions(Core& core, const v1::UnregisterRegionsRequest& request,
                               v1::UnregisterRegionsResponse& response, CallerCheck check) {
  ABSL_ASSIGN_OR_RETURN(const auto connection, core.connections().Find(request.connection()));
  std::vector<std::shared_ptr<const absl::Notification>> unmapped;
  for (const uint64_t id : request.regions()) {
    ABSL_ASSIGN_OR_RETURN(const auto region,
                          connection->Find<RegisteredRegion>(id, "registered region"));
    unmapped.push_back(region->unmapped());
  }
  ABSL_RETURN_IF_ERROR(connection->Release(request.regions()));
  Queue& queue = *connection->queue();
  ABSL_RETURN_IF_ERROR(core.scheduler().Wait(queue, core.scheduler().LastSubmitted(queue), check));
  response.set_unmapped(core.allocator().AwaitUnmapped(unmapped));
  return absl::OkStatus();
}

absl::Status Run(Core& core, const v1::RunRequest& request, v1::RunResponse& response,
                 CallerCheck check) {
  ABSL_ASSIGN_OR_RETURN(const auto connection, core.connections().Find(request.connection()));
  if (request.has_release()) {
    ABSL_RETURN_IF_ERROR(Release(*connection, request.release()));
  }
  if (!v1::Reply_IsValid(request.reply())) {
    return absl::InvalidArgumentError(
        absl::StrFormat("reply is %d, which is no Reply", request.reply()));
  }
  Work work;
  ABSL_ASSIGN_OR_RETURN(work.after, connection->ToFences(request.after(), "after"));
  std::shared_ptr<SharedEvent> event;
  if (request.record_event() != 0) {
    ABSL_ASSIGN_OR_RETURN(event,
                          connection->Find<SharedEvent>(request.record_event(), "record_event"));
  }
  Binder binder(core, *connection);
  ABSL_ASSIGN_OR_RETURN(runtime::Compiled compiled, binder.Compile(request.ops()));
  Transfers downloads;
  std::shared_ptr<Arena::Block> staged;
  if (request.reply() == v1::REPLY_DATA) {
    ABSL_ASSIGN_OR_RETURN(staged, StageOutputs(core, binder, compiled.outputs, downloads));
  }

  work.holds = binder.TakeHolds();
  if (staged != nullptr) work.holds.push_back(staged);
  work.cost = binder.transfers().empty() && downloads.empty() ? request.ops_size() : kCopyCost;
  work.enqueue = [uploads = binder.transfers(), program = std::move(compiled.program), downloads,
                  event](runtime::Stream& stream, const kernels::Context& context) -> absl::Status {
    ABSL_RETURN_IF_ERROR(Enqueue(stream, uploads));
    ABSL_RETURN_IF_ERROR(stream.Launch(program, context));
    ABSL_RETURN_IF_ERROR(Enqueue(stream, downloads));
    return event == nullptr ? absl::OkStatus() : stream.Record(event->event());
  };
  Scheduler& scheduler = core.scheduler();
  ABSL_ASSIGN_OR_RETURN(const uint64_t number,
                        scheduler.Submit(connection->queue(), std::move(work)));
  core.metrics().operations.Increment(request.ops_size());
  core.metrics().tokens.Increment(compiled.tokens);
  if (request.reply() != v1::REPLY_QUEUED) {
    ABSL_RETURN_IF_ERROR(scheduler.Wait(*connection->queue(), number, check));
  } else if (event != nullptr) {
    ABSL_RETURN_IF_ERROR(
        scheduler.Wait(*connection->queue(), number, check, Scheduler::Until::kLaunched));
  }

  response.mutable_done()->set_value(number);
  for (size_t i = 0; i < compiled.outputs.size(); ++i) {
    v1::Output& output = *response.add_outputs() = std::move(compiled.outputs[i]);
    if (staged == nullptr) continue;
    output.mutable_tensor()->set_data(Text(downloads[i].to, downloads[i].bytes));
    output.clear_lease();
    output.clear_workspace_offset();
  }
  if (staged == nullptr) binder.KeepLeases();
  return absl::OkStatus();
}

absl::Status WriteTensor(Core& core, const v1::WriteTensorRequest& request, WriteCheck allow,
                         CallerCheck check) {
  ABSL_ASSIGN_OR_RETURN(const auto connection, core.connections().Find(request.connection()));
  Binder binder(core, *connection);
  const auto to = binder.DenseSpan(request.tensor());
  ABSL_RETURN_IF_ERROR(Prefixed("tensor.", to.status()));
  if (request.data().size() != to->size()) {
    return absl::InvalidArgumentError(absl::StrFormat("data has %d bytes, but the tensor has %d",
                                                      request.data().size(), to->size()));
  }
  ABSL_RETURN_IF_ERROR(allow(*to, request.data()));
  ABSL_ASSIGN_OR_RETURN(const auto staged, core.Take(core.staging(), to->size()));
  std::ranges::copy(std::as_bytes(std::span(request.data())), staged->bytes().data());
  Holds holds = binder.TakeHolds();
  holds.push_back(staged);
  ABSL_RETURN_IF_ERROR(CopyAndWait(core, *connection,
                                   {to->data(), staged->bytes().data(), to->size()},
                                   std::move(holds), check));
  return CheckIntact(*to);
}

absl::Status ReadTensor(Core& core, const v1::ReadTensorRequest& request,
                        v1::ReadTensorResponse& response, CallerCheck check) {
  ABSL_ASSIGN_OR_RETURN(const auto connection, core.connections().Find(request.connection()));
  Binder binder(core, *connection);
  const auto from = binder.DenseSpan(request.tensor());
  ABSL_RETURN_IF_ERROR(Prefixed("tensor.", from.status()));
  ABSL_ASSIGN_OR_RETURN(const auto staged, StageResponse(core, from->size()));
  Holds holds = binder.TakeHolds();
  holds.push_back(staged);
  ABSL_RETURN_IF_ERROR(CopyAndWait(core, *connection,
                                   {staged->bytes().data(), from->data(), from->size()},
                                   std::move(holds), check));
  response.set_data(Text(staged->bytes().data(), from->size()));
  return CheckIntact(*from);
}

}  // namespace attnprep::service
