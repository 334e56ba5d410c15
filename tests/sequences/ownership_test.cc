// A step counts only if the engine that was given it ran all of it.
#include "client/cpp/plan.h"
#include "tests/model/toy_test.h"

namespace attnprep::test {
namespace {

// Its layers need no outputs of Begin.
v1::ModelSpec Spec() { return ToySpec("deepseek_v32"); }

class OwnershipTest : public ToyTest {
 protected:
  static v1::Step Schedule(ToyEngine& engine, const std::string& key, uint32_t tokens) {
    return Must(engine.sequences().Append({{Must(engine.sequences().Create(key)).id(), tokens}}));
  }
  static Batch BatchOf(ToyEngine& engine, const v1::Step& step) {
    return engine.runner().layers().BatchOf(step, 0);
  }
  static OpList Layer(ToyEngine& engine, const v1::Step& step, int layer, const TokenIds& tokens,
                      Values more = {}) {
    const Layers& layers = engine.runner().layers();
    more.merge(engine.Inputs(layers.model().layers(layer), tokens));
    return Must(layers.Prepare(layer, BatchOf(engine, step), more));
  }
  void Send(OpList list) {
    v1::RunRequest call;
    *call.mutable_ops() = std::move(list.ops);
    Must(client()->Send(call));
  }
  std::string Bytes(ToyEngine& engine, const std::string& name) {
    const Cache& cache = engine.runner().cache();
    const v1::View& view = *std::ranges::find(cache.info().layout().views(), name, &v1::View::name);
    const auto bytes = static_cast<int64_t>(view.pages() * view.page_stride());
    return Must(client()->Read(cache.slab().Tensor(v1::DATA_TYPE_UINT8, {bytes}, view.offset())));
  }

  // A whole step as the one stage of a plan.
  std::unique_ptr<Plan> PlanOf(ToyEngine& engine, const v1::Step& step, bool in_process) {
    const Layers& layers = engine.runner().layers();
    v1::CreatePlanRequest request;
    request.set_in_process(in_process);
    auto& ops = *request.add_stages()->mutable_ops();
    ops = Must(layers.Begin(BatchOf(engine, step))).ops;
    for (int layer = 0; layer < 3; ++layer)
      ops.MergeFrom(Layer(engine, step, layer, Ids(1, step.tokens(0))).ops);
    ops.MergeFrom(Must(layers.End()).ops);
    return Must(Plan::Create(*client(), request, {{engine.runner().cache()}}));
  }
  void Replay(Plan& plan) {
    ASSERT_OK(plan.Start());
    ASSERT_OK(plan.Run(0, nullptr));
    ASSERT_OK(client()->Synchronize(nullptr));
    ASSERT_OK(plan.status());
  }
};
ON_BOTH_DEVICES(OwnershipTest);

TEST_P(OwnershipTest, AnotherStepsMessageFillsNothing) {
  ToyEngine engine(client(), "cache", Spec());
  Sequences& sequences = engine.sequences();
  const v1::Step dropped = Schedule(engine, "a", 8);
  Must(sequences.Recover());
  const v1::Step done = Schedule(engine, "b", 8);
  engine.Run(done, {Ids(1, 8)}, {});
  const v1::Step next = Schedule(engine, "c", 8);
  const v1::Step later = Schedule(engine, "d", 8);
  Must(sequences.Commit(done.step()));
  const std::string before = Bytes(engine, "layers.0.kv");
  for (const v1::Step& wrong : {dropped, done, later}) {
    engine.Run(wrong, {Ids(100, 8)}, {});
    EXPECT_TRUE(Bytes(engine, "layers.0.kv") == before) << wrong.step();
    EXPECT_FAILS(sequences.Commit(next.step(), {}, 1), kDeadlineExceeded, "another step's message");
  }
  EXPECT_GT(Faults("step"), 0);
  engine.Run(next, {Ids(1, 8)}, {});
  EXPECT_OK(sequences.Commit(next.step()));
}

TEST_P(OwnershipTest, AnOldEngineWritesNothingAfterRecover) {
  ToyEngine old(client(), "cache", Spec());
  const v1::Step first = Schedule(old, "a", 8);
  Must(old.runner().Begin(BatchOf(old, first)));
  ASSERT_OK(old.Synchronize());
  ToyEngine engine(client(), "cache", Spec());
  Must(engine.sequences().Recover());
  Send(Layer(old, first, 0, Ids(100, 8)));
  EXPECT_EQ(Bytes(engine, "layers.0.kv").find_first_not_of('\0'), std::string::npos);

  const v1::Step step = Schedule(engine, "b", 8);
  engine.Run(step, {Ids(1, 8)}, {.layers = 1});
  const std::string ours = Bytes(engine, "layers.0.kv");
  old.Run(first, {Ids(100, 8)}, {});
  EXPECT_TRUE(Bytes(engine, "layers.0.kv") == ours);
  for (const int layer : {1, 2}) Send(Layer(engine, step, layer, Ids(1, 8)));
  ASSERT_OK(engine.runner().End());
  EXPECT_OK(engine.sequences().Commit(step.step()));
}

TEST_P(OwnershipTest, ALayerWritesNothingAfterItsStepsEnd) {
  ToyEngine engine(client(), "cache", Spec());
  const v1::Step step = Schedule(engine, "a", 8);
  engine.Run(step, {Ids(1, 8)}, {});
  const std::string kv = Bytes(engine, "layers.0.kv"), keys = Bytes(engine, "layers.0.index");
  Send(Layer(engine, step, 0, Ids(100, 8)));
  OpList move;
  v1::MoveRows& op = *move.ops.Add()->mutable_move_rows();
  *op.add_views() = engine.runner().cache().View("layers.0.kv");
  *op.mutable_sources() = InlineTensor<int64_t>(v1::DATA_TYPE_INT64, {64});
  *op.mutable_destinations() = InlineTensor<int64_t>(v1::DATA_TYPE_INT64, {65});
  Send(move);
  EXPECT_TRUE(Bytes(engine, "layers.0.kv") == kv && Bytes(engine, "layers.0.index") == keys);
  EXPECT_EQ(Faults("step"), 8 + 8 + 1);
}

TEST_P(OwnershipTest, APlanRunsEachNextStepUntilAnotherEngineTakesOver) {
  for (const bool in_process : {false, true}) {
    const std::string name = in_process ? "in_process" : "served";
    ToyEngine old(client(), name, Spec());
    const v1::Step first = Schedule(old, "a", 2);
    const std::unique_ptr<Plan> plan = PlanOf(old, first, in_process);
    Replay(*plan);
    EXPECT_OK(old.sequences().Commit(first.step()));
    const v1::Step larger = Schedule(old, "b", 3);
    Replay(*plan);
    EXPECT_FAILS(old.sequences().Commit(larger.step()), kAborted, "did not store all its tokens");

    ToyEngine engine(client(), name, Spec());
    Must(engine.sequences().Recover());
    const v1::Step step = Schedule(engine, "c", 2);
    Replay(*plan);
    EXPECT_FAILS(engine.sequences().Commit(step.step(), {}, 1), kDeadlineExceeded, "replaced");
    Replay(*PlanOf(engine, step, in_process));
    EXPECT_OK(engine.sequences().Commit(step.step()));
  }
}

TEST_P(OwnershipTest, ACapturedBeginRunsEachNextStep) {
  if (!on_gpu()) GTEST_SKIP() << "Only a GPU captures what runs in-process";
  ToyEngine engine(client(), "cache", Spec());
  const Cache& cache = engine.runner().cache();
  v1::Step step = Schedule(engine, "a", 2);
  v1::Stage stage;
  *stage.mutable_ops() = Must(engine.runner().layers().Begin(BatchOf(engine, step))).ops;
  stage.mutable_ops()->MergeFrom(Must(engine.runner().layers().End()).ops);
  const auto session = Must(inprocess::Session::Open(client()->server().device()));
  ASSERT_OK(session->Attach(cache.proto(), cache.slab().data()));
  const inprocess::Program program = Must(session->Compile(stage, {}, std::span<std::byte>()));
  const auto stream = Must(session->device().NewStream());
  const auto graph =
      Must(stream->Capture([&] { return session->Launch(program, stream->native()); }));
  for (const char* key : {"b", "c"}) {
    ASSERT_OK(stream->Replay(*graph));
    ASSERT_OK(stream->Synchronize());
    EXPECT_OK(engine.sequences().Commit(step.step()));
    step = Schedule(engine, key, 2);
  }
}

TEST_P(OwnershipTest, AStepThatSkipsALayerIsRefused) {
  for (const std::string type : {"deepseek_v4", "glm5_next"}) {
    ToyEngine engine(client(), type, ToySpec(type));
    for (const bool own_kernels : {false, true}) {
      const v1::Step step = Schedule(engine, absl::StrCat(own_kernels), 8);
      const int layers = engine.runner().layers().model().layers_size();
      engine.Run(step, {Ids(1, 8)}, {.layers = layers - 1});
      ASSERT_OK(engine.runner().End(own_kernels));
      const auto committed = engine.sequences().Commit(step.step());
      if (own_kernels) {
        EXPECT_OK(committed);
      } else {
        EXPECT_FAILS(committed, kAborted, "layers.2.");
      }
    }
  }
}

TEST_P(OwnershipTest, AStepWithoutLayersShowsNothingOfThePagesLastOwner) {
  ToyEngine engine(client(), "cache", ToySpec());
  engine.FillPages('\x3C');
  const v1::Step step = Schedule(engine, "a", 256);
  Must(engine.runner().Begin(BatchOf(engine, step)));
  ASSERT_OK(engine.runner().End());
  Must(engine.sequences().Commit(step.step()));
  EXPECT_EQ(Faults("step"), 1);
  for (const ToyEngine::Seen& seen : engine.Peek(Must(engine.sequences().Get("a")).id(), {1})) {
    // Only the last row is the new token's.
    EXPECT_GE(seen.rows.find_first_not_of('\0'), seen.rows.size() - 1024);
    EXPECT_EQ(seen.index_keys.find_first_not_of('\0'), std::string::npos);
  }
}

TEST_P(OwnershipTest, AStepWithAnUnsetWeightIsRefused) {
  v1::CreateCacheRequest request;
  request.set_name("cache");
  *request.mutable_model() = Spec();
  Must(client()->CreateCache(request));
  ToyEngine engine(client(), "cache", Spec());
  const v1::Step step = Schedule(engine, "a", 4);
  ModelRunner& runner = engine.runner();
  Must(runner.Begin(BatchOf(engine, step)));
  EXPECT_FAILS(runner.Prepare(0, engine.Inputs(runner.layers().model().layers(0), Ids(1, 4))),
               kFailedPrecondition, "kv_norm", "not set");
  for (int layer = 0; layer < 3; ++layer) Send(Layer(engine, step, layer, Ids(1, 4)));
  ASSERT_OK(runner.End());
  EXPECT_FAILS(engine.sequences().Commit(step.step()), kAborted, "layers.0.kv_norm");
}

TEST_P(OwnershipTest, RowsOfAnotherScaleAreRefusedWhileEarlierOnesLive) {
  v1::ModelSpec spec = Spec();
  spec.set_kv_format(v1::PAGE_FORMAT_FP8);
  ToyEngine engine(client(), "cache", spec);
  const auto feed = [&](const std::string& key, float scale) {
    const v1::Step step = Schedule(engine, key, 4);
    Must(engine.runner().Begin(BatchOf(engine, step)));
    for (int layer = 0; layer < 3; ++layer)
      Send(Layer(engine, step, layer, Ids(1, 4), {{"kv_scale", scale}}));
    CHECK_OK(engine.runner().End());
    return engine.sequences().Commit(step.step());
  };
  EXPECT_OK(feed("a", 0.25));
  EXPECT_FAILS(feed("b", 0.5), kAborted, "layers.0.kv", "kv_scale");
  EXPECT_EQ(Faults("scale"), 3);
  ASSERT_OK(engine.sequences().Release({Must(engine.sequences().Get("a")).id()}));
  EXPECT_OK(feed("c", 0.5));

  // A gather that is given no scale takes the one that wrote the rows.
  v1::RunRequest call;
  call.set_reply(v1::REPLY_DATA);
  v1::GatherPacked& op = *call.add_ops()->mutable_gather_packed();
  *op.mutable_view() = engine.runner().cache().View("layers.0.kv");
  *op.mutable_block_table()->mutable_table() =
      InlineTensor<int32_t>(v1::DATA_TYPE_INT32, {1}, {1, 1});
  *op.mutable_seq_lens() = InlineTensor<int32_t>(v1::DATA_TYPE_INT32, {4});
  *op.mutable_row_starts() = InlineTensor<int32_t>(v1::DATA_TYPE_INT32, {0});
  op.set_rows(4);
  const auto gather = [&] {
    return Must(client()->Send(call)).response().outputs(0).tensor().data();
  };
  const std::string without = gather();
  op.set_kv_scale(0.5);
  EXPECT_TRUE(gather() == without);
  EXPECT_EQ(Faults("scale"), 3);
  op.set_kv_scale(1);
  EXPECT_FALSE(gather() == without);
  EXPECT_EQ(Faults("scale"), 4);
}

}  // namespace
}  // namespace attnprep::test
