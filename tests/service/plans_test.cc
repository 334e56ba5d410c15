// Plans, and the in-process library.

#include "absl/strings/numbers.h"
#include "bench/step_graph.h"
#include "client/cpp/plan.h"
#include "client/inprocess/attnprep.h"
#include "tests/service/fixture.h"

namespace attnprep::test {
namespace {

using bench::JobResults;
using bench::JobShape;
using bench::MainJob;
using bench::StepGraph;
using testing::Each;

constexpr JobShape kPlanJob = {
    .tokens = 4, .heads = 1, .padded_heads = 8, .top_k = 64, .leased = false};

// The main job as a plan of two stages, with its step captured.
struct PlannedJob {
  PlannedJob(Engine& engine, std::array<bool, 2> in_process, absl::Duration timeout = {},
             const JobShape& shape = kPlanJob)
      : stream(*engine.stream), job(engine.NewJob(shape)) {
    v1::CreatePlanRequest request;
    request.set_timeout_ms(absl::ToInt64Milliseconds(timeout));
    for (int i = 0; i < 2; ++i) {
      v1::Stage& stage = *request.add_stages();
      *stage.add_ops() = job.call().ops(i);
      stage.set_in_process(in_process[i]);
    }
    plan = Must(Plan::Create(*engine.client, request, {{engine.cache}, {job.region()}}));
    graph = Must(StepGraph::Capture(stream, [this] {
      absl::Status status = plan->Signal(0, stream.native());
      status.Update(plan->Wait(0, stream.native()));
      status.Update(plan->Run(1, stream.native()));
      return status;
    }));
  }

  // One step on new inputs, checked.
  absl::Status Step(uint64_t seed, bool start = true) {
    ABSL_RETURN_IF_ERROR(job.Randomize(seed, stream));
    ABSL_RETURN_IF_ERROR(plan->Start(start ? 1 : 0));
    ABSL_RETURN_IF_ERROR(graph->Replay());
    ABSL_ASSIGN_OR_RETURN(results, job.Fetch(nullptr, stream));
    ABSL_RETURN_IF_ERROR(plan->status());
    return job.Verify(results);
  }

  runtime::Stream& stream;
  MainJob job;
  std::unique_ptr<Plan> plan;
  std::optional<StepGraph> graph;
  JobResults results;
};

constexpr std::array<bool, 2> kServed = {false, false};
constexpr absl::Duration kShort = absl::Milliseconds(700);

class PlansTest : public ServiceTest {};
ON_ALL_DEVICES(PlansTest);

TEST_P(PlansTest, EachReplaySeesItsOwnResults) {
  constexpr int kAhead = 50;
  int replays = 200;
  if (const char* given = std::getenv("ATTNPREP_TEST_REPLAYS")) {
    ASSERT_TRUE(absl::SimpleAtoi(given, &replays));
  }
  Engine engine(Options());
  PlannedJob planned(engine, kServed);
  const double allocations = Metric("attnprep_allocations_total");
  for (int i = 0; i < replays; ++i) {
    ASSERT_OK(planned.plan->Start(i % kAhead == 0 ? std::min(kAhead, replays - i) : 0));
    ASSERT_OK(planned.Step(i, /*start=*/false)) << "replay " << i;
  }
  EXPECT_EQ(Metric("attnprep_plan_steps_total"), replays);
  EXPECT_EQ(Metric("attnprep_allocations_total"), allocations);
}

TEST_P(PlansTest, AOneStagePlanWithInlineInputsAndLeasedOutputsPassesNoStaleFlag) {
  Engine engine(Options());
  const Region indices = Must(engine.client->Allocate(4));
  for (const bool in_process : {false, true}) {
    v1::CreatePlanRequest request;
    request.set_in_process(in_process);
    v1::GlobalTopK& op = *request.add_stages()->add_ops()->mutable_global_topk();
    *op.mutable_indices() = indices.Tensor(v1::DATA_TYPE_INT32, {1, 1});
    *op.mutable_token_to_request() = InlineTensor<int32_t>(v1::DATA_TYPE_INT32, {0});
    *op.mutable_block_table()->mutable_table() =
        InlineTensor<int32_t>(v1::DATA_TYPE_INT32, {3}, {1, 1});
    *op.mutable_view() = engine.cache.View("compressed");
    const auto plan = Must(Plan::Create(*engine.client, request, {{engine.cache}, {indices}}));
    const auto& device = engine.client->server().device();
    EXPECT_EQ(!plan->proto().advice().empty(), on_gpu() && !device.mps() && !in_process);
    const auto graph = Must(
        StepGraph::Capture(*engine.stream, [&] { return plan->Run(0, engine.stream->native()); }));
    ASSERT_OK(plan->Start(65));
    // The last index is past the table, and is counted wherever the stage runs.
    for (int32_t index = 0; index <= 64; ++index) {
      int32_t slot = 0;
      ASSERT_OK(engine.stream->Copy(indices.data(), &index, 4));
      ASSERT_OK(graph.Replay());
      ASSERT_OK(engine.stream->Copy(&slot, plan->data(0, 0, "slots_out"), 4));
      ASSERT_OK(engine.stream->Synchronize());
      ASSERT_EQ(slot, index < 64 ? 3 * 64 + index : -1);
    }
    EXPECT_OK(plan->status());
    EXPECT_EQ(Metric("attnprep_faults_total{kind=\"index\"}"), in_process ? 2 : 1);
  }
  EXPECT_TRUE(MetricBecomes("attnprep_workspace_used_bytes", 0));
}

TEST_P(PlansTest, EveryPlacementGivesTheSameBytes) {
  std::optional<JobResults> first;
  for (const std::array<bool, 2> in_process :
       {kServed, {true, false}, {false, true}, std::array{true, true}}) {
    Engine engine(Options());
    PlannedJob planned(engine, in_process);
    for (int seed = 0; seed < 3; ++seed) ASSERT_OK(planned.Step(seed));
    if (!first) first = planned.results;
    EXPECT_TRUE(planned.results.q == first->q && planned.results.window == first->window &&
                planned.results.slots == first->slots);
  }
}

TEST_P(PlansTest, PlansOfSeveralSizesCoexistWithCalls) {
  Engine engine(Options());
  PlannedJob small(engine, kServed);
  JobShape shape = kPlanJob;
  shape.tokens = 16;
  PlannedJob large(engine, kServed, {}, shape);
  MainJob prefill = engine.NewJob({.tokens = 48, .heads = 8, .padded_heads = 8});
  for (int seed = 0; seed < 4; ++seed) {
    ASSERT_OK(small.plan->Start());  // Sent ahead, it must hold up neither of the others.
    ASSERT_OK(engine.RunAndCheck(prefill, seed));
    ASSERT_OK(large.Step(seed));
    ASSERT_OK(small.Step(seed, /*start=*/false));
  }
}

TEST_P(PlansTest, ALargeCallMovesNothingUnderACapturedGraph) {
  Engine engine(Options());
  PlannedJob planned(engine, kServed, {},
                     {.tokens = 8, .heads = 1, .padded_heads = 1, .top_k = 64});
  const std::byte* const slots = planned.plan->data(1, 0, "slots_out");
  const auto replay = [&](uint64_t seed) {
    ASSERT_OK(planned.job.Randomize(seed, planned.stream));
    ASSERT_OK(planned.plan->Start());
    ASSERT_OK(planned.graph->Replay());
    std::vector<int32_t> replayed(8 * 64);
    ASSERT_OK(planned.stream.Copy(replayed.data(), slots, std::span(replayed).size_bytes()));
    const Results called = Must(engine.client->Run(planned.job.call(), planned.stream.native()));
    JobResults results = Must(planned.job.Fetch(&called, planned.stream));
    results.slots = replayed;
    EXPECT_OK(planned.job.Verify(results));
  };
  replay(1);

  constexpr int64_t kTokens = 4096;
  const Region zeros = Must(engine.client->Allocate(kTokens * 512 * 4));
  v1::RunRequest prefill;
  *prefill.add_ops() = planned.job.call().ops(1);
  v1::GlobalTopK& op = *prefill.mutable_ops(0)->mutable_global_topk();
  *op.mutable_indices() = zeros.Tensor(v1::DATA_TYPE_INT32, {kTokens, 512});
  *op.mutable_token_to_request() = zeros.Tensor(v1::DATA_TYPE_INT32, {kTokens});
  const double allocations = Metric("attnprep_allocations_total");
  const Results held = Must(engine.client->Send(prefill));
  replay(2);
  EXPECT_EQ(Metric("attnprep_allocations_total"), allocations);
}

TEST_P(PlansTest, AnAbandonedStepLeavesTheCacheAloneAndThePlanCanBeReset) {
  Engine engine(Options());
  PlannedJob planned(engine, kServed, kShort);
  ASSERT_OK(planned.plan->Start(2));
  ASSERT_TRUE(MetricBecomes("attnprep_plan_failures_total", 1));
  const JobResults aborted = Must(planned.job.Fetch(nullptr, planned.stream));
  EXPECT_THAT(aborted.slots, Each(-1));
  EXPECT_EQ(std::ranges::max(aborted.window), 0);
  EXPECT_FAILS(planned.plan->Start(), kAborted, "700ms");
  EXPECT_FAILS(planned.Step(1, /*start=*/false), kAborted, "reset");
  EXPECT_OK(engine.client->status());

  ASSERT_OK(planned.plan->Reset());
  for (int seed = 2; seed < 5; ++seed) EXPECT_OK(planned.Step(seed));
}

TEST_P(PlansTest, AStepThatWasNeverStartedReleasesTheClient) {
  Engine engine(Options());
  PlannedJob planned(engine, {false, true}, kShort);
  EXPECT_FAILS(planned.Step(1, /*start=*/false), kAborted, "not started");
  EXPECT_THAT(planned.results.slots, Each(-1));
  // The service finds the stage signalled, and the plan aborted.
  planned.plan->Start().IgnoreError();
  ASSERT_TRUE(MetricBecomes("attnprep_plan_failures_total", 1));
  EXPECT_EQ(std::ranges::max(Must(planned.job.Fetch(nullptr, planned.stream)).window), 0);
  ASSERT_OK(planned.plan->Reset());
  EXPECT_OK(planned.Step(2));
}

TEST_P(PlansTest, AnAbortAfterTheLastHandOffIsNoticed) {
  Engine engine(Options());
  PlannedJob planned(engine, {false, true}, kShort);
  ASSERT_OK(planned.plan->Start(2));
  ASSERT_OK(planned.plan->Run(0, planned.stream.native()));
  ASSERT_TRUE(MetricBecomes("attnprep_plan_failures_total", 1));
  ASSERT_OK(planned.plan->Run(1, planned.stream.native()));
  ASSERT_OK(planned.stream.Synchronize());
  EXPECT_FAILS(planned.plan->status(), kAborted);
}

TEST_P(PlansTest, ALateSignalOfAPlanThatIsGoneStartsNoOther) {
  Engine gone(Options());
  PlannedJob late(gone, kServed, kShort);
  Engine engine(Options());
  const double used = Metric("attnprep_workspace_used_bytes");
  v1::ReleaseRequest request;
  request.mutable_release()->add_ids(late.plan->proto().id());
  Must(gone.client->Call(gone.client->stub(), &v1::AttnPrepService::Stub::Release, request));
  ASSERT_TRUE(Eventually([&] { return Metric("attnprep_workspace_used_bytes") < used; }));
  PlannedJob next(engine, kServed);
  ASSERT_EQ(next.plan->proto().control_offset(), late.plan->proto().control_offset());

  ASSERT_OK(late.graph->Replay());
  ASSERT_OK(gone.stream->Synchronize());
  EXPECT_FAILS(late.plan->status(), kAborted, "plan has failed");
  for (const uint64_t seed : {1, 2}) EXPECT_OK(next.Step(seed));
}

TEST_P(PlansTest, ADeadServiceReleasesTheClient) {
  Engine engine(Options());
  if (engine.client->server().device().mps()) GTEST_SKIP() << "no process is killed under MPS";
  PlannedJob planned(engine, kServed, kShort);
  ASSERT_OK(planned.plan->Start());
  KillService();
  EXPECT_FAILS(planned.Step(1, /*start=*/false), kAborted);
}

const ChildClient* const live = ChildClient::Define("LIVE", [](const ClientOptions& options) {
  Engine engine(options);
  PlannedJob planned(engine, kServed);
  for (int step = 0; ChildClient::Wanted(); ++step) {
    CHECK_OK(planned.Step(step));
    if (step == 5) ChildClient::Announce();
  }
  return 0;
});

TEST_P(PlansTest, OneStalledClientBesideFifteenLiveOnes) {
  // So few lanes that the live ones must take turns.
  Start({"--lanes=4", "--stall_timeout=5m"});
  Engine engine(Options());
  PlannedJob stalled(engine, kServed);
  ASSERT_OK(stalled.plan->Start());
  ASSERT_OK(stalled.plan->Run(0, stalled.stream.native()));
  ASSERT_OK(stalled.stream.Synchronize());

  std::vector<std::unique_ptr<ChildProcess>> children(15);
  for (auto& child : children) child = live->Start(service().address());
  for (auto& child : children) EXPECT_TRUE(ChildClient::Await(*child));
  EXPECT_EQ(Metric("attnprep_connections"), 16);
  ASSERT_OK(stalled.plan->Run(1, stalled.stream.native()));
  EXPECT_OK(stalled.job.Check(nullptr, stalled.stream));
  EXPECT_OK(stalled.plan->status());
  for (auto& child : children) EXPECT_EQ(child->Stop(), 0);
}

TEST_P(PlansTest, BadPlansAndLimitsAreRefused) {
  Start({"--max_plans=1", "--max_queued=4"});
  Engine engine(Options());
  v1::CreatePlanRequest request;
  EXPECT_FAILS(Plan::Create(*engine.client, request), kInvalidArgument, "stages has 0");
  request.add_stages();
  request.add_stages()->add_ops()->mutable_global_topk();
  EXPECT_FAILS(Plan::Create(*engine.client, request), kInvalidArgument, "stages[1].ops[0]");
  request.mutable_stages()->RemoveLast();
  auto plan = Must(Plan::Create(*engine.client, request));
  EXPECT_FAILS(Plan::Create(*engine.client, request), kResourceExhausted, "--max_plans");
  EXPECT_FAILS(plan->Run(1, nullptr), kInvalidArgument, "stage is 1");
  EXPECT_FAILS(plan->Start(5), kResourceExhausted, "--max_queued");

  const auto other = Connect();
  v1::StartStepsRequest start;
  start.set_plan(plan->proto().id());
  EXPECT_FAILS(other->Call(*v1::PlanService::NewStub(other->channel()),
                           &v1::PlanService::Stub::StartSteps, start),
               kNotFound, "another connection");
  ASSERT_OK(plan->Start(4));
  plan.reset();
  EXPECT_TRUE(MetricBecomes("attnprep_workspace_used_bytes", 0));
}

TEST_P(PlansTest, TheCInterfaceRunsAProgramAndChecksTheLayoutVersion) {
  Engine engine(Options());
  const auto status = [](int code) {
    return absl::Status(static_cast<absl::StatusCode>(code), attnprep_last_error());
  };
  attnprep_session* session = nullptr;
  EXPECT_FAILS(status(attnprep_open("\xff", 1, &session)), kInvalidArgument, "DeviceInfo");
  const std::string device = engine.client->server().device().SerializeAsString();
  ASSERT_OK(status(attnprep_open(device.data(), device.size(), &session)));
  const auto attach = [&](uint32_t version, std::byte* slab) {
    v1::Cache cache = engine.cache.proto();
    cache.mutable_info()->set_layout_version(version);
    const std::string bytes = cache.SerializeAsString();
    return status(attnprep_attach(session, bytes.data(), bytes.size(), slab));
  };
  const uint32_t version = engine.cache.info().layout_version();
  const Region other = Must(engine.client->Allocate(engine.cache.info().bytes()));
  EXPECT_FAILS(attach(99, engine.cache.slab().data()), kFailedPrecondition, "version 99");
  EXPECT_FAILS(attach(version, other.data()), kFailedPrecondition, "version 0");
  ASSERT_OK(attach(version, engine.cache.slab().data()));

  MainJob job = engine.NewJob(kPlanJob);
  v1::Stage stage;
  *stage.mutable_ops() = job.call().ops();
  const attnprep_region region = {job.region().id(), job.region().data(), job.region().size()};
  attnprep_program* program = nullptr;
  const auto create = [&] {
    attnprep_program_destroy(std::exchange(program, nullptr));
    const std::string bytes = stage.SerializeAsString();
    return status(attnprep_program_create(session, bytes.data(), bytes.size(), &region, 1, nullptr,
                                          0, &program));
  };
  ASSERT_OK(create());
  ASSERT_OK(status(attnprep_program_launch(program, engine.stream->native())));
  EXPECT_OK(job.Check(nullptr, *engine.stream));

  stage.mutable_ops(1)->mutable_global_topk()->clear_slots_out();
  ASSERT_OK(create());
  EXPECT_EQ(attnprep_program_scratch_bytes(program), 4 * 64 * 4);
  EXPECT_FAILS(status(attnprep_program_launch(program, nullptr)), kFailedPrecondition, "1024");
  size_t size = 0;
  const void* outputs = attnprep_program_outputs(program, &size);
  v1::PlannedStage described;
  ASSERT_TRUE(described.ParseFromArray(outputs, size));
  EXPECT_THAT(described.outputs(0).tensor().shape(), testing::ElementsAre(4, 64));

  attnprep_detach(session, engine.cache.slab().id());
  EXPECT_FAILS(create(), kNotFound);
  attnprep_close(session);
}

}  // namespace
}  // namespace attnprep::test
