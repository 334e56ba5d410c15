#include "bench/sequences.h"

#include <unistd.h>

#include <algorithm>
#include <array>
#include <optional>
#include <string>
#include <vector>

#include "absl/functional/function_ref.h"
#include "absl/status/status_macros.h"
#include "absl/strings/str_cat.h"
#include "client/cpp/model_runner.h"
#include "client/cpp/sequences.h"
#include "runtime/ops/view.h"
#include "runtime/shared_memory.h"
#include "runtime/unnamed_memory.h"
#include "service/model/budget.h"
#include "service/model/model.h"
#include "service/sequences/table_journal.h"

namespace attnprep::bench {
namespace {

constexpr uint32_t kManySequences = 256;
constexpr uint32_t kStepTokens = 8192;
constexpr int kSteps = 2048;  // Whole blocks, so that every kind of step has its share.
constexpr int kRounds = 7;

v1::ModelSpec Flash() {
  v1::ModelSpec spec;
  spec.set_preset("deepseek-v4-flash");
  spec.set_managed(true);
  spec.set_max_sequences(kManySequences);
  spec.set_max_step_tokens(kStepTokens);
  spec.set_max_draft_tokens(4);
  return spec;
}

Report::Figures Spread(const std::vector<double>& microseconds) {
  return {{"median_us", Quantile(microseconds, 0.5)}, {"p99_us", Quantile(microseconds, 0.99)}};
}

absl::StatusOr<double> MedianMicroseconds(absl::FunctionRef<absl::Status(int)> round) {
  std::vector<double> times;
  for (int i = 0; i < kRounds; ++i) {
    const Stopwatch stopwatch;
    ABSL_RETURN_IF_ERROR(round(i));
    times.push_back(stopwatch.Microseconds());
  }
  return Quantile(times, 0.5);
}

// Append and Commit on the page allocator alone, which has pages but no memory behind them.
absl::Status BenchBookkeeping(uint32_t context, uint32_t tokens, bool durable, Report& report) {
  v1::ModelSpec spec = Flash();
  spec.set_expected_context(context + kSteps * tokens + kManySequences);
  ABSL_ASSIGN_OR_RETURN(const service::ModelLayout layout, service::LayOutModel(spec));
  service::SequenceTable table(layout.model, 0);
  ABSL_ASSIGN_OR_RETURN(const auto memory, runtime::CreateUnnamedMemory(1 << 30));
  service::Journal journal(memory->bytes());
  std::unique_ptr<service::TableJournal> follower;
  v1::CommitResponse response;
  const auto step = [&](v1::AppendRequest& append, v1::CommitRequest& commit) -> absl::Status {
    append.set_step(table.last_step() + 1);
    commit.set_step(append.step());
    ABSL_RETURN_IF_ERROR(table.Append(append).status());
    if (follower != nullptr) follower->Flush();
    ABSL_RETURN_IF_ERROR(table.Commit(commit, response));
    if (follower != nullptr) follower->Flush();
    return absl::OkStatus();
  };

  v1::AppendRequest decode;
  v1::CommitRequest accept;
  for (uint32_t i = 0; i < kManySequences; ++i) {
    v1::CreateSequenceRequest create;
    create.set_key(absl::StrCat(i));
    ABSL_ASSIGN_OR_RETURN(const uint64_t id, table.Create(create));
    v1::AppendRequest prefill;
    v1::CommitRequest whole;
    prefill.add_sequences(id);
    prefill.add_tokens(0);
    for (uint32_t left = context + i; left > 0; left -= prefill.tokens(0)) {
      prefill.set_tokens(0, std::min(left, kStepTokens));
      ABSL_RETURN_IF_ERROR(step(prefill, whole));
    }
    decode.add_sequences(id);
    decode.add_tokens(tokens);
    accept.add_accepted(1 + i % tokens);
  }
  if (durable) {
    ABSL_ASSIGN_OR_RETURN(follower, service::TableJournal::Attach(layout.model, table, journal));
    // As in a service that has run for a while, the journal's pages are there already.
    std::ranges::fill(memory->bytes().first(32 << 20), std::byte{0});
    follower->Compact();
    follower->Compact();
  }
  std::vector<double> times;
  for (int i = 0; i < kSteps; ++i) {
    const Stopwatch stopwatch;
    ABSL_RETURN_IF_ERROR(step(decode, accept));
    times.push_back(stopwatch.Microseconds());
  }
  report.Add(absl::StrCat("bookkeeping, ", kManySequences, " x ", tokens, " tokens after ", context,
                          durable ? ", durable" : ""),
             Spread(times));
  return absl::OkStatus();
}

// CreateSequence on the table alone, for prompts that it has all of. They take turns, so that each
// is as cold in the processor's caches as a chat's next turn finds it.
absl::Status BenchLookup(const std::string& preset, uint32_t tokens, Report& report) {
  constexpr uint32_t kPrompts = 64;
  v1::ModelSpec spec;
  spec.set_preset(preset);
  spec.set_managed(true);
  spec.set_max_sequences(kPrompts);
  spec.set_expected_context(tokens + kStepTokens);
  ABSL_ASSIGN_OR_RETURN(const service::ModelLayout layout, service::LayOutModel(spec));
  service::SequenceTable table(layout.model, 0);
  v1::CreateSequenceRequest create;
  create.set_key("chat");
  std::vector<double> times;
  for (uint32_t round = 0; round < kRounds * kPrompts; ++round) {
    create.clear_token_ids();
    for (uint32_t i = 0; i <= tokens; ++i) create.add_token_ids(i + round % kPrompts);
    const Stopwatch stopwatch;
    ABSL_ASSIGN_OR_RETURN(const uint64_t id, table.Create(create));
    const double microseconds = stopwatch.Microseconds();
    if (table.Describe(id).length() == tokens) times.push_back(microseconds);
    while (table.Describe(id).length() < tokens) {
      v1::AppendRequest append;
      append.set_step(table.last_step() + 1);
      append.add_sequences(id);
      append.add_tokens(std::min(kStepTokens, tokens - table.Describe(id).length()));
      ABSL_RETURN_IF_ERROR(table.Append(append).status());
      v1::CommitRequest commit;
      v1::CommitResponse response;
      commit.set_step(append.step());
      ABSL_RETURN_IF_ERROR(table.Commit(commit, response));
    }
    table.Release(id);
  }
  if (times.empty()) return absl::InternalError("no prompt was found");
  report.Add(absl::StrCat("lookup of ", tokens, " tokens, ", preset), Spread(times));
  return absl::OkStatus();
}

// A cache in the service. Its steps run no layers, since no figure here depends on the pages'
// bytes.
class Scheduler {
 public:
  Scheduler(Client& client, const v1::ModelSpec& spec)
      : client_(client), sequences_(client.channel(), Name()) {
    request_.set_name(Name());
    *request_.mutable_model() = spec;
  }
  ~Scheduler() {
    if (created_) client_.DeleteCache(Name()).IgnoreError();
  }

  absl::Status Start() {
    ABSL_ASSIGN_OR_RETURN(const Cache cache, client_.CreateCache(request_));
    created_ = true;
    ABSL_ASSIGN_OR_RETURN(runner_, ModelRunner::Create(client_.shared_from_this(), cache, nullptr));
    return absl::OkStatus();
  }

  // A whole step of `batch`, with the times of its three parts.
  absl::StatusOr<std::array<double, 3>> Step(absl::Span<const Sequences::Tokens> batch) {
    const Stopwatch stopwatch;
    ABSL_ASSIGN_OR_RETURN(const v1::Step step, sequences_.Append(batch));
    const double appended = stopwatch.Microseconds();
    ABSL_RETURN_IF_ERROR(runner_->Begin(runner_->layers().BatchOf(step, 0)).status());
    ABSL_RETURN_IF_ERROR(runner_->End());
    ABSL_RETURN_IF_ERROR(client_.Synchronize(nullptr));
    const double ended = stopwatch.Microseconds();
    ABSL_RETURN_IF_ERROR(sequences_.Commit(step.step()).status());
    return std::array{appended, ended - appended, stopwatch.Microseconds() - ended};
  }

  absl::Status BenchCalls(Report& report) {
    std::vector<Sequences::Tokens> batch;
    for (uint32_t i = 0; i < request_.model().max_sequences() - 2; ++i) {
      ABSL_ASSIGN_OR_RETURN(const v1::Sequence sequence,
                            sequences_.Create(absl::StrCat("decode", i)));
      batch.push_back({sequence.id(), 1});
    }
    std::vector<double> appends;
    std::vector<double> commits;
    for (int i = 0; i < 256; ++i) {
      ABSL_ASSIGN_OR_RETURN(const auto times, Step(batch));
      appends.push_back(times[0]);
      commits.push_back(times[2]);
    }
    report.Add(absl::StrCat("Append call, ", batch.size(), " sequences"), Spread(appends));
    report.Add(absl::StrCat("Commit call, ", batch.size(), " sequences"), Spread(commits));
    return absl::OkStatus();
  }

  absl::Status BenchTransfer(uint32_t tokens, Report& report) {
    ABSL_ASSIGN_OR_RETURN(const v1::Sequence sequence, sequences_.Create("exported"));
    for (uint32_t done = 0; done < tokens; done += kStepTokens) {
      ABSL_RETURN_IF_ERROR(Step({{sequence.id(), std::min(kStepTokens, tokens - done)}}).status());
    }
    const v1::ExportSource source = Sequences::Source(sequence.id());
    ABSL_ASSIGN_OR_RETURN(const uint64_t bytes, sequences_.ExportBytes(source));
    ABSL_ASSIGN_OR_RETURN(std::shared_ptr<runtime::SharedMemory> memory,
                          runtime::SharedMemory::Create(bytes));
    ABSL_ASSIGN_OR_RETURN(const Region host, client_.RegisterHost(std::move(memory)));
    const v1::Tensor tensor = host.Tensor(v1::DATA_TYPE_UINT8, {static_cast<int64_t>(bytes)});
    ABSL_ASSIGN_OR_RETURN(const double export_us, MedianMicroseconds([&](int) {
                            return sequences_.ExportTo(source, client_, tensor).status();
                          }));
    ABSL_RETURN_IF_ERROR(sequences_.Release({sequence.id()}));
    std::vector<double> imports;
    for (int i = 0; i < kRounds; ++i) {
      const Stopwatch stopwatch;
      ABSL_ASSIGN_OR_RETURN(const auto imported, sequences_.ImportFrom({}, client_, tensor));
      imports.push_back(stopwatch.Microseconds());
      ABSL_RETURN_IF_ERROR(sequences_.Release({imported.sequence()}));
    }

    ABSL_ASSIGN_OR_RETURN(const auto pinned, client_.device().AllocateHost(bytes));
    ABSL_ASSIGN_OR_RETURN(const auto device, client_.device().Allocate(bytes));
    ABSL_ASSIGN_OR_RETURN(const auto stream, client_.device().NewStream());
    const auto add = [&](std::string_view name, double microseconds, runtime::Memory& to,
                         runtime::Memory& from) -> absl::Status {
      ABSL_ASSIGN_OR_RETURN(
          const double copy_us, MedianMicroseconds([&](int) -> absl::Status {
            ABSL_RETURN_IF_ERROR(stream->Copy(to.bytes().data(), from.bytes().data(), bytes));
            return stream->Synchronize();
          }));
      const auto size = static_cast<double>(bytes);
      report.Add(absl::StrCat(name, ", ", tokens, " tokens"),
                 {{"mb", size / 1e6},
                  {"gb_per_s", size / microseconds / 1e3},
                  {"copy_gb_per_s", size / copy_us / 1e3},
                  {"percent_of_copy", 100 * copy_us / microseconds}});
      return absl::OkStatus();
    };
    ABSL_RETURN_IF_ERROR(add("export to host memory", export_us, *pinned, *device));
    return add("import from host memory", Quantile(imports, 0.5), *device, *pinned);
  }

  // All that a new engine asks of attnprep before its first step.
  absl::Status BenchReattach(Report& report) {
    const auto bytes = static_cast<double>(runner_->cache().info().bytes());
    runner_.reset();  // Or the new mapping would only share this one.
    request_.set_open_existing(true);
    const Stopwatch stopwatch;
    ABSL_ASSIGN_OR_RETURN(const auto client, Client::Connect(client_.options()));
    ABSL_ASSIGN_OR_RETURN(const Cache cache, client->CreateCache(request_));
    ABSL_RETURN_IF_ERROR(ModelRunner::Create(client, cache, nullptr).status());
    Sequences sequences(client->channel(), Name());
    ABSL_RETURN_IF_ERROR(sequences.Recover().status());
    ABSL_ASSIGN_OR_RETURN(const auto found, sequences.List());
    report.Add("reattach", {{"cache_gb", bytes / 1e9},
                            {"sequences", found.size()},
                            {"ms", stopwatch.Microseconds() / 1e3}});
    return absl::OkStatus();
  }

 private:
  static std::string Name() { return absl::StrCat("bench-sequences-", getpid()); }

  Client& client_;
  v1::CreateCacheRequest request_;
  Sequences sequences_;
  std::optional<ModelRunner> runner_;
  bool created_ = false;
};

// What the pages' padding, page 0 and the block tables add to the rows of a cache full of context.
absl::Status ReportOverhead(v1::ModelSpec spec, const std::string& preset, Report& report) {
  spec.set_preset(preset);
  ABSL_ASSIGN_OR_RETURN(const service::ModelLayout layout, service::LayOutModel(spec));
  const v1::Pool& context = layout.model.pools(0);
  const uint64_t page = std::max(context.page_bytes(), service::PageExtent(context));
  const uint64_t pages =
      layout.model.shared_bytes() > 0 ? layout.model.shared_bytes() / page : context.pages();
  double rows = 0;
  auto view = layout.cache.views().begin();
  for (const v1::Layer& layer : layout.model.layers()) {
    for (const v1::LayerView& entry : layer.views()) {
      const uint64_t payload = runtime::PagePayload(*view++);
      if (entry.pool() == context.name()) rows += static_cast<double>((pages - 1) * payload);
    }
  }
  const auto total = static_cast<double>(layout.cache.weights().rbegin()->shape(0) + pages * page);
  report.Add(absl::StrCat("page overhead, ", preset), {{"percent", 100 * (total / rows - 1)}});
  return absl::OkStatus();
}

}  // namespace

absl::Status BenchSequences(Client& client, Report& report) {
  for (const uint32_t context : {1'000, 100'000, 1'000'000}) {
    for (const bool durable : {false, true}) {
      ABSL_RETURN_IF_ERROR(BenchBookkeeping(context, 1, durable, report));
    }
  }
  ABSL_RETURN_IF_ERROR(BenchBookkeeping(100'000, 4, /*durable=*/false, report));
  for (const char* preset : {"deepseek-v4-flash", "deepseek-v3.2"}) {
    ABSL_RETURN_IF_ERROR(BenchLookup(preset, 100'000, report));
  }

  v1::ModelSpec spec = Flash();
  spec.set_budget_bytes(40'000'000'000);
  for (const char* preset : {"deepseek-v4-flash", "deepseek-v4-pro", "deepseek-v3.2"}) {
    ABSL_RETURN_IF_ERROR(ReportOverhead(spec, preset, report));
  }

  // Two more than decode, to export and import. The CPU device gets a small cache.
  spec.set_max_sequences(kManySequences + 2);
  const bool gpu = client.server().device().kind() == v1::DEVICE_KIND_CUDA;
  if (!gpu) {
    spec.clear_budget_bytes();
    spec.set_layer_count(4);
    spec.set_max_context(1 << 16);
    spec.set_expected_context(1024);
  }
  Scheduler scheduler(client, spec);
  ABSL_RETURN_IF_ERROR(scheduler.Start());
  ABSL_RETURN_IF_ERROR(scheduler.BenchCalls(report));
  for (const uint32_t tokens : {8'000, 32'000, 250'000}) {
    if (gpu || tokens < spec.max_context()) {
      ABSL_RETURN_IF_ERROR(scheduler.BenchTransfer(tokens, report));
    }
  }
  return scheduler.BenchReattach(report);
}

}  // namespace attnprep::bench
