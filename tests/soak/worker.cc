#include "tests/soak/worker.h"

#include <poll.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <bit>
#include <cstdio>
#include <cstring>
#include <numeric>
#include <random>
#include <vector>

#include "absl/log/check.h"
#include "absl/log/globals.h"
#include "bench/step_graph.h"
#include "client/cpp/plan.h"
#include "tests/model/toy_engine.h"
#include "tests/service/fixture.h"

namespace attnprep::soak {
namespace {

using test::Ids;
using test::Must;
using test::ToyEngine;

constexpr int kGroups = 8;  // Of a call. Each is an insert, a gather of its rows, and a remap.
constexpr int kOpsPerGroup = 3;
constexpr int kStages = 4;  // Of a plan, which has a call's operations.
constexpr int kOpsPerStage = kGroups / kStages * kOpsPerGroup;
constexpr int kTokens = 2;
constexpr int kWidth = 512;
constexpr int kTopK = 64;
constexpr int kPageRows = 64;
constexpr int kPages = 4;  // Of one worker.
// A turn is a call, or a step of a plan.
constexpr int kTurnsPerReplay = 4;
constexpr int kTurnsPerPlan = 128;
constexpr int kTurnsPerSequenceStep = 32;
constexpr uint32_t kStepTokens = 20;
constexpr uint32_t kSequenceTokens = 140;
constexpr int kHangSeconds = 120;

// The inputs are chosen so that the results are exact: the norm of a row of +-1 is that row,
// position 0 is not rotated, and FP8 holds small odd integers.
struct Inputs {
  std::array<uint16_t, kTokens * kWidth> q;
  std::array<uint16_t, kTokens * kWidth> kv;
  std::array<int32_t, kTokens * kTopK> indices;
  std::array<int64_t, kTokens> slots;
  std::array<int64_t, kTokens> positions;
  std::array<int32_t, kPages> table;
  alignas(16) std::array<int32_t, kTokens> slot_table;
  alignas(16) std::array<int32_t, kTokens> requests;
  alignas(16) int32_t rows;
};

struct alignas(16) Answers {
  std::array<uint16_t, kTokens * kWidth> gathered;
  std::array<int32_t, kTokens * kTopK> slots;
  std::array<int32_t, kTokens> lengths;
};

struct Buffers {
  std::array<Inputs, kGroups> in;
  std::array<Answers, kGroups> out;
};

uint16_t Bf16(int value) { return std::bit_cast<uint32_t>(static_cast<float>(value)) >> 16; }

// Calls and plans on the worker's own memory and its share of the common cache. The queries come
// as leases.
class Caller {
 public:
  Caller(Client& client, int worker, uint64_t seed)
      : client_(client),
        first_page_(worker * kPages),
        random_(seed),
        stream_(Must(bench::NewClientStream(client.device()))),
        memory_(Must(client.RegisterHost(Must(client.device().Allocate(kImportedBytes))))),
        cache_(Must(client.OpenCache("common"))),
        // Only so that a kill finds a region of the service's too.
        region_(Must(client.Allocate(1))) {
    for (int group = 0; group < kGroups; ++group) AddOps(host_.in[group], host_.out[group]);
  }

  void Call() {
    SendInputs();
    const Results results = Must(client_.Run(call_, stream_->native()));
    CheckOutputs([&](int op) { return results.data(op, "q_out"); });
  }

  // Replaces the plan. One of its stages runs in this process.
  void MakePlan() {
    v1::CreatePlanRequest request;
    for (int op = 0; op < call_.ops_size(); ++op) {
      if (op % kOpsPerStage == 0) request.add_stages();
      *request.mutable_stages(op / kOpsPerStage)->add_ops() = call_.ops(op);
    }
    request.mutable_stages(random_() % kStages)->set_in_process(true);
    graph_.reset();
    plan_ = Must(Plan::Create(client_, request, {{cache_}, {memory_}}));
    graph_ = Must(bench::StepGraph::Capture(*stream_, [this] {
      absl::Status status;
      for (int stage = 0; stage < kStages; ++stage) {
        status.Update(plan_->Run(stage, stream_->native()));
      }
      return status;
    }));
  }

  void Replay() {
    CHECK_OK(plan_->Start());
    SendInputs();
    CHECK_OK(graph_->Replay());
    CheckOutputs(
        [&](int op) { return plan_->data(op / kOpsPerStage, op % kOpsPerStage, "q_out"); });
    CHECK_OK(plan_->status());
  }

 private:
  void SendInputs() {
    std::memset(&host_, 0x7f, sizeof(host_));
    for (Inputs& in : host_.in) Draw(in);
    CHECK_OK(stream_->Copy(memory_.data(), &host_, sizeof(host_)));
  }

  void CheckOutputs(absl::FunctionRef<const std::byte*(int op)> query) {
    std::array<decltype(Inputs::q), kGroups> queries;
    for (int group = 0; group < kGroups; ++group) {
      CHECK_OK(stream_->Copy(&queries[group], query(kOpsPerGroup * group), sizeof(Inputs::q)));
    }
    CHECK_OK(stream_->Copy(&host_.out, memory_.data() + offsetof(Buffers, out), sizeof(host_.out)));
    CHECK_OK(stream_->Synchronize());
    CHECK_OK(client_.status());
    for (int group = 0; group < kGroups; ++group) {
      CHECK(queries[group] == host_.in[group].q) << "wrong query";
      Check(host_.in[group], host_.out[group]);
    }
  }

  // The device's copy of a field of `host_`.
  v1::Tensor At(const void* field, v1::DataType dtype, absl::Span<const int64_t> shape) const {
    const auto offset = static_cast<const char*>(field) - reinterpret_cast<const char*>(&host_);
    return memory_.Tensor(dtype, shape, offset);
  }

  void AddOps(const Inputs& in, const Answers& out) {
    constexpr auto kBf16 = v1::DATA_TYPE_BFLOAT16;
    constexpr auto kInt32 = v1::DATA_TYPE_INT32;
    v1::QNormRopeKvInsert& insert = *call_.add_ops()->mutable_qnorm_rope_kv_insert();
    *insert.mutable_q() = At(&in.q, kBf16, {kTokens, 1, kWidth});
    *insert.mutable_kv() = At(&in.kv, kBf16, {kTokens, kWidth});
    *insert.mutable_positions() = At(&in.positions, v1::DATA_TYPE_INT64, {kTokens});
    *insert.mutable_slots() = At(&in.slots, v1::DATA_TYPE_INT64, {kTokens});
    *insert.mutable_view() = cache_.View("kv");
    *insert.mutable_rope_table() = Must(cache_.Tensor("rope"));
    insert.set_eps(1e-6);

    v1::GatherPadded& gather = *call_.add_ops()->mutable_gather_padded();
    *gather.mutable_view() = cache_.View("kv");
    *gather.mutable_block_table()->mutable_table() = At(&in.slot_table, kInt32, {1, kTokens});
    gather.mutable_block_table()->set_page_rows(1);
    *gather.mutable_seq_lens() = At(&in.rows, kInt32, {1});
    *gather.mutable_out() = At(&out.gathered, kBf16, {1, kTokens, kWidth});

    v1::GlobalTopK& remap = *call_.add_ops()->mutable_global_topk();
    *remap.mutable_indices() = At(&in.indices, kInt32, {kTokens, kTopK});
    *remap.mutable_token_to_request() = At(&in.requests, kInt32, {kTokens});
    *remap.mutable_block_table()->mutable_table() = At(&in.table, kInt32, {1, kPages});
    *remap.mutable_view() = cache_.View("kv");
    *remap.mutable_slots_out() = At(&out.slots, kInt32, {kTokens, kTopK});
    *remap.mutable_lengths_out() = At(&out.lengths, kInt32, {kTokens});
  }

  void Draw(Inputs& in) {
    constexpr int kSlots = kPages * kPageRows;
    for (uint16_t& value : in.q) value = Bf16(random_() % 2 == 0 ? 1 : -1);
    for (uint16_t& value : in.kv) value = Bf16(static_cast<int>(random_() % 16) * 2 - 15);
    for (int32_t& index : in.indices) index = random_() % kSlots;
    for (int32_t& page : in.table) page = first_page_ + random_() % kPages;
    const int start = random_() % kSlots;
    for (int t = 0; t < kTokens; ++t) {
      in.slots[t] = in.slot_table[t] = first_page_ * kPageRows + (start + 65 * t) % kSlots;
    }
    in.positions = {};
    in.requests = {};
    in.rows = kTokens;
  }

  static void Check(const Inputs& in, const Answers& out) {
    CHECK(out.gathered == in.kv) << "wrong rows";
    for (const int32_t length : out.lengths) CHECK_EQ(length, kTopK);
    for (size_t i = 0; i < in.indices.size(); ++i) {
      const int32_t index = in.indices[i];
      CHECK_EQ(out.slots[i], in.table[index / kPageRows] * kPageRows + index % kPageRows);
    }
  }

  Client& client_;
  const int first_page_;
  std::minstd_rand random_;
  const std::unique_ptr<runtime::Stream> stream_;
  const Region memory_;
  const Cache cache_;
  const Region region_;
  Buffers host_ = {};
  v1::RunRequest call_;
  std::unique_ptr<Plan> plan_;
  std::optional<bench::StepGraph> graph_;
};

v1::ModelSpec Spec() {
  v1::ModelSpec spec = test::ToySpec();
  spec.set_max_sequences(2);
  return spec;
}

// Takes the cache's one sequence a step further, from wherever a dead worker left it. Once it is
// long enough, returns a digest of all that attention would read of it, and releases it.
std::optional<uint64_t> Step(ToyEngine& engine) {
  absl::StatusOr<v1::Sequence> found = engine.sequences().Get("sequence");
  const v1::Sequence sequence =
      Must(absl::IsNotFound(found.status()) ? engine.sequences().Create("sequence") : found);
  const test::TokenIds tokens = Ids(1 + sequence.length(), kStepTokens);
  if (sequence.length() < kSequenceTokens) {
    engine.Extend(sequence.id(), tokens);
    return std::nullopt;
  }
  std::string seen;
  for (const ToyEngine::Seen& layer : engine.Peek(sequence.id(), tokens)) {
    seen += layer.rows + layer.index_keys;
  }
  CHECK_OK(engine.sequences().Release({sequence.id()}));
  return std::hash<std::string>()(seen);
}

}  // namespace

std::string WorkerName(int worker) { return absl::StrCat("worker-", worker); }

uint64_t SetUp(const std::shared_ptr<Client>& client, int workers) {
  v1::CacheLayout layout;
  v1::View& view = *layout.add_views();
  view.set_name("kv");
  view.set_format(v1::PAGE_FORMAT_KV584);
  view.set_page_rows(kPageRows);
  view.set_pages(uint64_t{kPages} * workers);
  v1::RopeTable& rope = *layout.add_rope_tables();
  rope.set_name("rope");
  rope.mutable_spec()->set_max_positions(1);
  rope.mutable_spec()->set_base(10000);
  Must(client->CreateCache("common", layout));
  for (int worker = 1; worker < workers; ++worker) ToyEngine(client, WorkerName(worker), Spec());
  ToyEngine engine(client, WorkerName(0), Spec());
  while (true) {
    if (const auto digest = Step(engine)) return *digest;
  }
}

void Work(const std::string& address, int worker, uint64_t seed, uint64_t digest) {
  alarm(kHangSeconds);
  // Without MPS, each plan comes with advice.
  absl::SetMinLogLevel(absl::LogSeverityAtLeast::kError);
  const auto client = Must(Client::Connect({.address = address, .name = WorkerName(worker)}));
  Caller caller(*client, worker, seed);
  ToyEngine engine(client, WorkerName(worker), Spec());
  Must(engine.sequences().Recover());
  std::puts("attached");
  std::fflush(stdout);
  pollfd input = {.fd = STDIN_FILENO, .events = POLLIN};
  for (int turn = 0; poll(&input, 1, 0) == 0; ++turn) {
    alarm(kHangSeconds);
    if (turn % kTurnsPerPlan == 0) caller.MakePlan();
    if (turn % kTurnsPerReplay == 0) {
      caller.Replay();
    } else {
      caller.Call();
    }
    if (turn % kTurnsPerSequenceStep == 0) {
      CHECK_EQ(Step(engine).value_or(digest), digest);
    }
  }
  std::optional<uint64_t> last;
  while (!last) last = Step(engine);
  CHECK_EQ(*last, digest);
  CHECK_OK(client->Flush());
}

}  // namespace attnprep::soak
