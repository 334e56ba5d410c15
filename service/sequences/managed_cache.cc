#include "service/sequences/managed_cache.h"

#include <algorithm>
#include <cmath>
#include <functional>
#include <initializer_list>
#include <random>
#include <span>
#include <vector>

#include "absl/algorithm/container.h"
#include "absl/status/status_macros.h"
#include "absl/strings/str_cat.h"
#include "absl/time/clock.h"
#include "runtime/ops/checker.h"
#include "runtime/ops/step_shape.h"
#include "runtime/ops/view.h"
#include "runtime/tensor.h"
#include "service/model/model.h"

namespace attnprep::service {
namespace {

constexpr uint32_t kDefaultTimeoutMs = 10'000;
constexpr uint32_t kMaxTimeoutMs = 600'000;
// A commit asks whether its engine lives only after this, since most are done by then.
constexpr absl::Duration kGraceOfEngine = absl::Milliseconds(100);

// Random, so that an id from another cache or from before a restart names nothing here.
uint64_t FirstSerial() { return uint64_t{std::random_device()()} << 14; }

template <typename T>
void AppendBytes(std::span<const T> elements, std::string& bytes) {
  bytes.append(reinterpret_cast<const char*>(elements.data()), elements.size_bytes());
}

// Asks `done` until it is true, soon at first and then less often. Returns false after `timeout`.
absl::StatusOr<bool> Poll(absl::Duration timeout, CallerCheck check,
                          absl::FunctionRef<absl::StatusOr<bool>()> done) {
  const absl::Time start = absl::Now();
  for (;;) {
    ABSL_ASSIGN_OR_RETURN(const bool finished, done());
    const absl::Duration waited = absl::Now() - start;
    if (finished || waited >= timeout) return finished;
    ABSL_RETURN_IF_ERROR(check());
    absl::SleepFor(std::min(waited / 64, kLongestCallerPoll));
  }
}

// The engine that is in a step, or else the one that ran the last.
uint32_t LatestEngine(const kernels::StepProgress& progress) {
  return progress.engine != 0 ? progress.engine : progress.last_engine;
}

}  // namespace

absl::StatusOr<absl::Duration> Timeout(uint32_t timeout_ms) {
  if (timeout_ms <= kMaxTimeoutMs) {
    return absl::Milliseconds(timeout_ms != 0 ? timeout_ms : kDefaultTimeoutMs);
  }
  return absl::InvalidArgumentError(
      absl::StrCat("timeout_ms is ", timeout_ms, ", but the limit is ", kMaxTimeoutMs));
}

StepCounters::StepCounters(Metrics& metrics)
    : metrics(metrics),
      committed(metrics.Counter("sequence_steps_total", "Steps of managed caches, by outcome.",
                                {{"outcome", "committed"}})),
      failed(metrics.Counter("sequence_steps_total", "Steps of managed caches, by outcome.",
                             {{"outcome", "failed"}})),
      moved_pages(metrics.Counter("pool_moved_pages_total",
                                  "Pages moved to close the gaps between them.")) {}

ManagedCache::ManagedCache(const Cache& cache, runtime::Stream& stream, StepCounters counters)
    : cache_(cache),
      stream_(stream),
      counters_(counters),
      shape_(runtime::ToStepShape(cache.model()->begin_step().ops(0).begin_step().shape())),
      layout_(kernels::LayOutSteps(shape_)),
      steps_offset_(cache.tensors().at(std::string(kStepsTensor)).offset()),
      table_(*cache.model(), FirstSerial(), std::bind_front(&ManagedCache::MovePages, this)) {}

absl::StatusOr<std::unique_ptr<ManagedCache>> ManagedCache::Create(const Cache& cache,
                                                                   runtime::Stream& stream,
                                                                   StepCounters counters) {
  std::unique_ptr<ManagedCache> managed(new ManagedCache(cache, stream, counters));
  if (cache.kept() != nullptr) {
    ABSL_RETURN_IF_ERROR(managed->Restore(*cache.kept()));
  }
  const auto& pools = cache.model()->pools();
  std::vector<kernels::StepView> views;
  for (const v1::Layer& layer : cache.model()->layers()) {
    for (const v1::LayerView& entry : layer.views()) {
      const v1::View& view = *cache.FindView(entry.name());
      const auto pool = std::ranges::find(pools, entry.pool(), &v1::Pool::name);
      const kernels::RowSize row = runtime::ToPages(view, cache.slab().data()).row;
      views.push_back({.offset = view.offset(),
                       .page_stride = view.page_stride(),
                       .page_bytes = static_cast<uint32_t>(runtime::PagePayload(view)),
                       .pool = static_cast<uint32_t>(pool - pools.begin()),
                       .ratio = pool->page_tokens() / view.page_rows(),
                       .row_stride = static_cast<uint32_t>(view.row_stride()),
                       .value_bytes = static_cast<uint32_t>(row.values),
                       .scale_bytes = static_cast<uint32_t>(row.scales)});
    }
  }
  ABSL_RETURN_IF_ERROR(
      managed->Write(managed->layout_.views, views.data(), std::span(views).size_bytes()));
  return managed;
}

absl::Status ManagedCache::Restore(KeptCache& kept) {
  const absl::MutexLock lock(mutex_);
  ABSL_ASSIGN_OR_RETURN(
      journal_,
      TableJournal::Attach(*cache_.model(), table_, kept.journal(KeptCache::Section::kSequences)));
  if (const TableJournal::Moves& moves = journal_->moves(); !moves.done()) {
    ABSL_RETURN_IF_ERROR(CopyMoved(moves.all, moves.copies));
  }
  kernels::StepProgress progress;
  ABSL_RETURN_IF_ERROR(Read(steps_offset_, &progress, sizeof(progress)));
  inherited_engine_ = LatestEngine(progress);
  // The last service may have died before it told the device what a commit had moved.
  v1::CacheStatus status;
  table_.Report(status);
  for (uint64_t step = status.next_step() - status.uncommitted_steps(); step < status.next_step();
       ++step) {
    scheduled_[step % kernels::kStepSlots] = {absl::Now(), table_.Descriptor(step).header.tokens};
    ABSL_RETURN_IF_ERROR(WriteStarts(step));
  }
  return absl::OkStatus();
}

void ManagedCache::Checkpoint() {
  const absl::MutexLock lock(mutex_);
  if (journal_ != nullptr) journal_->Compact();
}

absl::Status ManagedCache::WriteStarts(uint64_t step) {
  const std::span<const kernels::StepRequest> requests = table_.Descriptor(step).requests;
  return Write(SlotOffset(step) + sizeof(kernels::StepHeader), requests.data(),
               requests.size_bytes());
}

absl::Status ManagedCache::Write(uint64_t offset, const void* data, size_t bytes) {
  ABSL_RETURN_IF_ERROR(stream_.Copy(cache_.slab().data() + steps_offset_ + offset, data, bytes));
  return stream_.Synchronize();
}

absl::Status ManagedCache::Read(uint64_t offset, void* data, size_t bytes) {
  ABSL_RETURN_IF_ERROR(stream_.Copy(data, cache_.slab().data() + offset, bytes));
  return stream_.Synchronize();
}

absl::Status ManagedCache::MovePages(std::span<const Pools::Move> moves) {
  mutex_.AssertHeld();  // The table calls it.
  counters_.moved_pages.Increment(static_cast<double>(moves.size()));
  if (journal_ != nullptr) journal_->BeginMoves(moves);
  return CopyMoved(moves, 0);
}

absl::Status ManagedCache::CopyMoved(std::span<const Pools::Move> moves, size_t first_copy) {
  std::byte* slab = cache_.slab().data();
  std::byte* spare = slab + cache_.tensors().at(std::string(kSpareTensor)).offset();
  for (size_t copy = first_copy; copy < 2 * moves.size(); ++copy) {
    const auto [from, to, bytes] = moves[copy / 2];
    const bool overlaps = to + bytes > from;
    if (copy % 2 == 1) {
      ABSL_RETURN_IF_ERROR(stream_.Copy(slab + to, overlaps ? spare : slab + from, bytes));
    } else if (overlaps) {
      ABSL_RETURN_IF_ERROR(stream_.Copy(spare, slab + from, bytes));
    }
    if (journal_ == nullptr) continue;
    ABSL_RETURN_IF_ERROR(stream_.Synchronize());
    journal_->Copied();
  }
  return stream_.Synchronize();
}

absl::Status ManagedCache::ClearRecords(size_t offset) {
  const std::vector<std::byte> zeros(shape_.views * sizeof(uint32_t));
  const uint64_t records = cache_.tensors().at(std::string(runtime::kRecordsTensor)).offset();
  ABSL_RETURN_IF_ERROR(stream_.Copy({.to = cache_.slab().data() + records + offset,
                                     .to_stride = sizeof(kernels::ViewRecord),
                                     .from = zeros.data(),
                                     .from_stride = sizeof(uint32_t),
                                     .bytes = sizeof(uint32_t),
                                     .rows = shape_.views}));
  return stream_.Synchronize();
}

absl::Status ManagedCache::ForgetScales(const SequenceTable::StepDescriptor& descriptor) {
  const auto is_new = [](const kernels::StepRequest& request) { return request.start == 0; };
  if (cache_.model()->spec().kv_format() != v1::PAGE_FORMAT_FP8 ||
      !std::ranges::all_of(descriptor.requests, is_new)) {
    return absl::OkStatus();
  }
  v1::CacheStatus status;
  table_.Report(status);
  if (table_.HasRows() || status.uncommitted_steps() > 1) return absl::OkStatus();
  return ClearRecords(offsetof(kernels::ViewRecord, scale));
}

absl::StatusOr<std::string> ManagedCache::Objection(kernels::StepOutcome outcome) {
  using enum kernels::StepOutcome::Kind;
  const std::string& view = cache_.layout().views(outcome.view % shape_.views).name();
  if (outcome.kind == kCleared) return "";
  if (outcome.kind == kContested) return "was begun by two engines";
  if (outcome.kind == kSkipped) return absl::StrCat("did not store all its tokens in ", view);
  if (outcome.kind == kRescaled) {
    return absl::StrCat("gave ", view, " another kv_scale than its earlier rows have");
  }
  if (outcome.kind != kDone) return "was cut short";
  if (weights_set_) return "";
  for (const v1::Layer& layer : cache_.model()->layers()) {
    for (const std::string& weight : layer.weights()) {
      const v1::Tensor& tensor = cache_.tensors().at(LayerName(layer, weight));
      std::vector<float> values(*runtime::DenseBytes(tensor.dtype(), tensor.shape()) /
                                sizeof(float));
      ABSL_RETURN_IF_ERROR(Read(tensor.offset(), values.data(), std::span(values).size_bytes()));
      if (std::ranges::any_of(values, [](float x) { return std::isnan(x); })) {
        return absl::StrCat("ran before the weight ", LayerName(layer, weight), " was set");
      }
    }
  }
  weights_set_ = true;
  return "";
}

void ManagedCache::Describe(const SequenceTable::StepDescriptor& descriptor, v1::Step& step) const {
  step.set_step(descriptor.header.step);
  step.set_ticket(descriptor.header.ticket);
  step.set_decode_sequences(descriptor.decode_sequences);
  for (const kernels::StepRequest& request : descriptor.requests) {
    step.add_starts(request.start);
    step.add_tokens(request.tokens);
  }
  const auto place = [&](v1::Tensor& tensor, uint64_t offset, v1::DataType dtype,
                         std::initializer_list<int64_t> shape) {
    tensor.set_offset(steps_offset_ + offset);
    tensor.set_dtype(dtype);
    tensor.mutable_shape()->Assign(shape.begin(), shape.end());
  };
  const int64_t tokens = descriptor.header.padded_tokens;
  const int64_t sequences = descriptor.header.padded_sequences;
  auto& tensors = *step.mutable_tensors();
  place(tensors["positions"], layout_.positions, v1::DATA_TYPE_INT64, {tokens});
  place(tensors["token_to_request"], layout_.token_to_request, v1::DATA_TYPE_INT32, {tokens});
  place(tensors["query_starts"], layout_.query_starts, v1::DATA_TYPE_INT32, {sequences + 1});
  place(tensors["seq_lens"], layout_.seq_lens, v1::DATA_TYPE_INT32, {sequences});
  for (uint32_t p = 0; p < shape_.pools; ++p) {
    const std::string& pool = cache_.model()->pools(static_cast<int>(p)).name();
    place(tensors[pool + ".slots"], layout_.slots[p], v1::DATA_TYPE_INT64, {tokens});
    v1::BlockTable& table = (*step.mutable_tables())[pool + ".table"];
    place(*table.mutable_table(), layout_.tables[p], v1::DATA_TYPE_INT32,
          {sequences, shape_.pool[p].table_width});
    table.set_wraps(p != kernels::kContextPool);
  }
}

absl::Status ManagedCache::Append(const v1::AppendRequest& request, v1::Step& step) {
  const absl::MutexLock lock(mutex_);
  const bool repeated = request.step() <= table_.last_step();
  ABSL_ASSIGN_OR_RETURN(const SequenceTable::StepDescriptor* descriptor, table_.Append(request));
  if (!repeated) {
    scheduled_[request.step() % kernels::kStepSlots] = {
        absl::Now(), absl::c_accumulate(request.tokens(), uint64_t{0})};
    ABSL_RETURN_IF_ERROR(ForgetScales(*descriptor));
  }
  Flush();
  slot_.clear();
  AppendBytes<kernels::StepHeader>({&descriptor->header, 1}, slot_);
  AppendBytes<kernels::StepRequest>(descriptor->requests, slot_);
  AppendBytes<kernels::PageEntry>(descriptor->entries, slot_);
  AppendBytes<kernels::PageCopy>(descriptor->copies, slot_);
  CHECK_LE(slot_.size(), layout_.slot_bytes);
  Describe(*descriptor, step);
  return Write(SlotOffset(request.step()), slot_.data(), slot_.size());
}

absl::Status ManagedCache::Cancel(uint64_t ticket, v1::CancelResponse& response) {
  const absl::MutexLock lock(mutex_);
  ABSL_ASSIGN_OR_RETURN(const SequenceTable::StepDescriptor* descriptor,
                        table_.CheckCancel(ticket));
  if (descriptor != nullptr) {
    const uint64_t step = descriptor->header.step, none = 0;
    kernels::StepProgress progress;
    ABSL_RETURN_IF_ERROR(Read(steps_offset_, &progress, sizeof(progress)));
    if (progress.ended + (progress.engine != 0 ? 1 : 0) >= step) {
      return absl::FailedPreconditionError(absl::StrCat(
          "the engine has begun step ", step, "; commit it with no token accepted instead"));
    }
    ABSL_RETURN_IF_ERROR(Write(SlotOffset(step), &none, sizeof(none)));
    table_.CancelLast();
    Flush();
  }
  response.set_next_step(table_.last_step() + 1);
  return absl::OkStatus();
}

absl::Status ManagedCache::Settle(const v1::CommitRequest& request, kernels::StepOutcome outcome,
                                  v1::CommitResponse& response) {
  ABSL_ASSIGN_OR_RETURN(const std::string objection, Objection(outcome));
  std::vector<kernels::StepRun> runs(table_.Descriptor(request.step()).requests.size());
  const uint64_t first_run = request.step() % kernels::kStepSlots * shape_.sequences;
  ABSL_RETURN_IF_ERROR(Read(steps_offset_ + layout_.runs + first_run * sizeof(kernels::StepRun),
                            runs.data(), std::span(runs).size_bytes()));
  const absl::Status status = table_.Commit(request, response, objection, runs);
  Flush();
  if (absl::IsAborted(status)) counters_.failed.Increment();
  ABSL_RETURN_IF_ERROR(status);
  counters_.committed.Increment();
  const Scheduled& scheduled = scheduled_[request.step() % kernels::kStepSlots];
  counters_.metrics.CountStep(scheduled.tokens, absl::Now() - scheduled.at);
  for (uint64_t step = request.step() + 1; step <= table_.last_step(); ++step) {
    if (!table_.Descriptor(step).moved) continue;
    ABSL_RETURN_IF_ERROR(WriteStarts(step));
  }
  return absl::OkStatus();
}

bool ManagedCache::EngineIsDead(Core& core, const kernels::StepProgress& progress) const {
  if (inherited_engine_ != 0 && LatestEngine(progress) == inherited_engine_) {
    return false;
  }
  // Between steps, any process that has the cache open could be the next engine.
  if (progress.engine == 0) {
    return progress.last_engine != progress.old_engine && cache_.open_count() == 0;
  }
  for (const std::shared_ptr<Connection>& connection : core.connections().List()) {
    const std::vector<uint64_t> ids = connection->Ids(Connection::Kind::kCache);
    if (std::ranges::count(ids, progress.engine, runtime::EngineOf) > 0) return false;
  }
  return !core.scheduler().Draining();
}

absl::Status ManagedCache::Commit(Core& core, const v1::CommitRequest& request, CallerCheck check,
                                  v1::CommitResponse& response) {
  ABSL_ASSIGN_OR_RETURN(const absl::Duration timeout, Timeout(request.timeout_ms()));
  kernels::StepProgress progress = {};
  const absl::Time start = absl::Now();
  const auto try_commit = [&]() -> absl::StatusOr<bool> {
    // Before the read, which then sees all that a dead engine has done.
    const bool dead = absl::Now() - start > kGraceOfEngine && EngineIsDead(core, progress);
    ABSL_RETURN_IF_ERROR(Read(steps_offset_, &progress, sizeof(progress)));
    const kernels::StepOutcome outcome = progress.outcomes[request.step() % kernels::kStepSlots];
    const absl::MutexLock lock(mutex_);
    ABSL_ASSIGN_OR_RETURN(const bool pending, table_.CheckCommit(request));
    if (pending && outcome.step != request.step()) {
      if (!dead) return false;
      return absl::DeadlineExceededError(absl::StrCat("the engine is gone, and has not ended step ",
                                                      request.step(), "; call Recover"));
    }
    ABSL_RETURN_IF_ERROR(pending ? Settle(request, outcome, response)
                                 : table_.Commit(request, response));
    return true;
  };
  ABSL_ASSIGN_OR_RETURN(const bool committed, Poll(timeout, check, try_commit));
  if (committed) return absl::OkStatus();
  return absl::DeadlineExceededError(absl::StrCat(
      "the engine has not ended step ", request.step(), " after ", absl::FormatDuration(timeout),
      progress.refused != 0 ? ". One was refused, as it had another step's message, or replayed a "
                              "descriptor or graph after Recover had replaced it"
                            : "",
      "; try again, or call Recover if it is dead"));
}

absl::Status ManagedCache::Recover(const Scheduler& scheduler, CallerCheck check,
                                   v1::RecoverResponse& response) {
  // Calls that a dead engine left queued could still begin a step or write to its pages.
  ABSL_ASSIGN_OR_RETURN(const bool drained, Poll(absl::Milliseconds(kDefaultTimeoutMs), check,
                                                 [&] { return !scheduler.Draining(); }));
  if (!drained) {
    return absl::UnavailableError(
        "the calls of a closed connection have not drained yet; try again");
  }
  const absl::MutexLock lock(mutex_);
  response.set_dropped_steps(table_.Recover());
  Flush();
  response.set_next_step(table_.last_step() + 1);
  counters_.failed.Increment(response.dropped_steps());
  kernels::StepProgress progress;
  ABSL_RETURN_IF_ERROR(Read(steps_offset_, &progress, sizeof(progress)));
  // An engine that has the cache to itself may have drained, and be about to go on.
  const bool replaced = cache_.open_count() > 1;
  progress = {.ended = table_.last_step(),
              .last_engine = progress.last_engine,
              .old_engine = progress.last_engine,
              .replaced = replaced};
  ABSL_RETURN_IF_ERROR(Write(0, &progress, sizeof(progress)));
  return ClearRecords(offsetof(kernels::ViewRecord, engine));
}

}  // namespace attnprep::service
