#include <csignal>
#include <cstdlib>
#include <cstring>
#include <iostream>
#include <sstream>

#include "nlohmann/json.hpp"
#include "runtime/ops/step_shape.h"
#include "tests/model/toy_test.h"

namespace attnprep::test {
namespace {

using ::testing::Each;
using ::testing::ElementsAre;
using ::testing::HasSubstr;

class StepsTest : public ToyTest {
 protected:
  template <typename T>
  std::vector<T> Read(const Batch& batch, const std::string& name) {
    const Value& value = batch.values.at(name);
    const auto* table = std::get_if<v1::BlockTable>(&value);
    const std::string bytes =
        Must(client()->Read(table != nullptr ? table->table() : std::get<v1::Tensor>(value)));
    std::vector<T> elements(bytes.size() / sizeof(T));
    std::memcpy(elements.data(), bytes.data(), bytes.size());
    return elements;
  }

  static std::string Export(ToyEngine& engine, const std::string& key) {
    std::ostringstream out;
    CHECK_OK(
        engine.sequences().Export(Sequences::Source(Must(engine.sequences().Get(key)).id()), out));
    return out.str();
  }
};
ON_BOTH_DEVICES(StepsTest);

TEST_P(StepsTest, ASmallerPaddedBatchShowsNothingOfTheLast) {
  ToyEngine engine(client(), "cache", ToySpec());
  Sequences& sequences = engine.sequences();
  std::vector<Sequences::Tokens> four;
  for (const char* key : {"a", "b", "c", "d"})
    four.push_back({Must(sequences.Create(key)).id(), 255});
  const v1::Step first = Must(sequences.Append(four));
  engine.Run(first, std::vector(4, Ids(1, 255)), {});
  const v1::Step second =
      Must(sequences.Append({{four[3].sequence, 2}, {four[0].sequence, 1}}, 5, 4));
  const Batch batch = engine.runner().layers().BatchOf(second, 2);
  Must(engine.runner().Begin(batch));

  EXPECT_THAT(Read<int64_t>(batch, "positions"), ElementsAre(255, 256, 255, 0, 0));
  EXPECT_THAT(Read<int32_t>(batch, "token_to_request"), ElementsAre(0, 0, 1, -1, -1));
  EXPECT_THAT(Read<int32_t>(batch, "query_starts"), ElementsAre(0, 2, 3, 3, 3));
  EXPECT_THAT(Read<int32_t>(batch, "seq_lens"), ElementsAre(257, 256, 0, 0));
  const std::vector<int32_t> table = Read<int32_t>(batch, "context.table");
  const auto page = testing::Gt(0);
  ASSERT_THAT(table,
              ElementsAre(page, page, -1, -1, page, -1, -1, -1, -1, -1, -1, -1, -1, -1, -1, -1));
  EXPECT_THAT(Read<int64_t>(batch, "context.slots"),
              ElementsAre(table[0] * 256 + 255, table[1] * 256, table[4] * 256 + 255, -1, -1));
  for (const std::string pool : {"window", "state4", "state128"}) {
    const std::vector<int32_t> ring = Read<int32_t>(batch, pool + ".table");
    EXPECT_THAT(std::vector(ring.begin() + std::ssize(ring) / 2, ring.end()), Each(-1)) << pool;
    EXPECT_THAT(Read<int64_t>(batch, pool + ".slots"),
                ElementsAre(testing::Gt(0), testing::Gt(0), testing::Gt(0), -1, -1));
  }
  for (const auto& [name, tensor] : second.tensors())
    EXPECT_EQ(tensor.offset(), first.tensors().at(name).offset());
}

TEST_P(StepsTest, WithNoStepScheduledAllIsPadding) {
  ToyEngine engine(client(), "cache", ToySpec());
  const uint64_t sequence = Must(engine.sequences().Create("a")).id();
  const v1::Step step = Must(engine.sequences().Append({{sequence, 9}}));
  engine.Run(step, {Ids(1, 9)}, {});
  Must(engine.sequences().Commit(step.step()));
  const std::string before = Export(engine, "a");
  engine.Run(step, {Ids(100, 9)}, {});
  EXPECT_THAT(Read<int64_t>(engine.runner().layers().BatchOf(step, 0), "window.slots"), Each(-1));
  EXPECT_EQ(Export(engine, "a"), before);
  engine.Extend(sequence, Ids(10, 1));
}

TEST_P(StepsTest, AnyAcceptedPartOfSixDraftsGivesTheBytesOfPlainDecoding) {
  ToyEngine engine(client(), "cache", ToySpec());
  Sequences& sequences = engine.sequences();
  const uint64_t prompt = Must(sequences.Create("prompt")).id();
  engine.Extend(prompt, Ids(1, 125));
  const uint64_t plain = Must(sequences.Fork(prompt, "plain")).id();
  for (uint32_t accepted = 1; accepted <= 6; ++accepted) {
    engine.Extend(plain, {125 + accepted});
    const uint64_t drafted = Must(sequences.Fork(prompt, "drafted")).id();
    const v1::Step step = Must(sequences.Append({{drafted, 6}}));
    engine.Run(step, {Ids(126, 6)}, {});
    EXPECT_THAT(Must(sequences.Commit(step.step(), {accepted})).lengths(),
                ElementsAre(125 + accepted));
    EXPECT_EQ(engine.Peek(drafted, Ids(900, 131)), engine.Peek(plain, Ids(900, 131))) << accepted;
    ASSERT_OK(sequences.Release({drafted}));
  }
}

TEST_P(StepsTest, ARecycledPageShowsNothingOfItsLastOwner) {
  ToyEngine clean(client(), "clean", ToySpec());
  ToyEngine dirty(client(), "dirty", ToySpec());
  dirty.FillPages('\xFF');
  std::vector<ToyEngine::Sight> sights;
  for (ToyEngine* engine : {&clean, &dirty}) {
    const uint64_t sequence = Must(engine->sequences().Create("a")).id();
    engine->Extend(sequence, Ids(1, 13));
    sights.push_back(engine->Peek(sequence, Ids(14, 1)));
  }
  EXPECT_EQ(sights[0], sights[1]);
  EXPECT_TRUE(Export(clean, "a") == Export(dirty, "a"));
  ExpectNoFaults();
}

TEST_P(StepsTest, AScribbledRingCannotFaultTheService) {
  ToyEngine engine(client(), "cache", ToySpec());
  const uint64_t sequence = Must(engine.sequences().Create("a")).id();
  engine.Extend(sequence, Ids(1, 5));
  const uint64_t fork = Must(engine.sequences().Fork(sequence, "b")).id();
  const Batch batch = engine.runner().layers().BatchOf(
      Must(engine.sequences().Append({{sequence, 9}, {fork, 2}})), 0);
  const v1::Tensor steps = Must(engine.runner().cache().Tensor("steps"));
  const std::string good = Must(client()->Read(steps));
  const kernels::StepLayout layout = kernels::LayOutSteps(runtime::ToStepShape(
      engine.runner().layers().model().begin_step().ops(0).begin_step().shape()));
  // Each word of the views, and of the slot of step 2, in turn.
  for (const uint64_t start : {layout.views, layout.ring + 2 * layout.slot_bytes}) {
    for (uint64_t at = start; at < start + 256; at += 4) {
      ASSERT_OK(client()->Write(steps, std::string(good).replace(at, 4, "\xF0\xFF\xFF\x7F")));
      Must(engine.runner().Begin(batch));
    }
  }
  EXPECT_OK(engine.Synchronize());
  EXPECT_GT(Faults("request"), 0);
  EXPECT_GT(Faults("page"), 0);
}

TEST_P(StepsTest, AStepOfAStalledEngineIsAborted) {
  ToyEngine scheduler(client(), "cache", ToySpec());
  const uint64_t sequence = Must(scheduler.sequences().Create("a")).id();
  const v1::Step step = Must(scheduler.sequences().Append({{sequence, 9}}));
  const auto stalled = Must(
      Client::Connect({.address = service().address(), .stall_timeout = absl::Milliseconds(500)}));
  const Cache cache = Must(stalled->OpenCache("cache"));
  const Layers layers = Must(Layers::Of(cache.proto()));
  v1::RunRequest call;
  *call.mutable_ops() = Must(layers.Begin(layers.BatchOf(step, 0))).ops;
  call.mutable_ops()->MergeFrom(Must(layers.End()).ops);
  call.set_reply(v1::REPLY_QUEUED);
  v1::Fence& never = *call.add_after();
  never.set_timeline(100);
  never.set_value(1);
  Must(stalled->Send(call));
  EXPECT_FAILS(scheduler.sequences().Commit(step.step()), kAborted, "cut short");
  EXPECT_EQ(Must(scheduler.sequences().Get("a")).scheduled_length(), 0);
  scheduler.Extend(sequence, Ids(1, 9));
}

// The engine to kill is this test again, in a child that finds the service's address here.
constexpr char kDoomedAddress[] = "ATTNPREP_TEST_DOOMED_ADDRESS";

void RunUntilKilled(const std::string& address) {
  ToyEngine engine(Must(Client::Connect({.address = address})), "survivor", ToySpec());
  const uint64_t sequence = Must(engine.sequences().Create("chat")).id();
  engine.Extend(sequence, Ids(1, 200));
  engine.Extend(sequence, Ids(201, 3));
  engine.Run(Must(engine.sequences().Append({{sequence, 90}})), {Ids(7000, 90)}, {.layers = 2});
  std::cout << "in a step\n" << std::flush;
  std::cin.get();
}

TEST_P(StepsTest, ANewEngineGoesOnAfterAKill) {
  if (const char* address = std::getenv(kDoomedAddress)) return RunUntilKilled(address);
  if (client()->server().device().mps())
    GTEST_SKIP() << "Killing an MPS client can harm the others";
  ToyEngine uninterrupted(client(), "uninterrupted", ToySpec());
  const uint64_t expected = Must(uninterrupted.sequences().Create("chat")).id();
  for (const TokenIds& chunk : {Ids(1, 200), Ids(201, 3), Ids(204, 60)})
    uninterrupted.Extend(expected, chunk);

  setenv(kDoomedAddress, service().address().c_str(), /*replace=*/1);
  const auto child = Must(ChildProcess::Start(
      {"/proc/self/exe", "--gtest_filter=*.ANewEngineGoesOnAfterAKill/" + GetParam()}));
  unsetenv(kDoomedAddress);
  while (Must(child->ReadLine()) != "in a step") continue;
  EXPECT_EQ(WTERMSIG(child->Stop(SIGKILL)), SIGKILL);

  ToyEngine engine(client(), "survivor", ToySpec());
  EXPECT_FAILS(engine.sequences().Commit(3, {}, /*timeout_ms=*/1), kDeadlineExceeded, "Recover");
  EXPECT_EQ(Must(engine.sequences().Recover()).dropped_steps(), 1);
  const v1::Sequence found = Must(engine.sequences().Get("chat"));
  EXPECT_EQ(found.length(), 203);
  engine.Extend(found.id(), Ids(204, 60));
  EXPECT_TRUE(Export(engine, "chat") == Export(uninterrupted, "chat"));
  EXPECT_EQ(engine.Peek(found.id(), Ids(264, 121)), uninterrupted.Peek(expected, Ids(264, 121)));
}

TEST_P(StepsTest, StatusAndMetricsAgree) {
  ToyEngine engine(client(), "cache", ToySpec());
  engine.Extend(Must(engine.sequences().Create("line\nbreak")).id(), Ids(1, 300), 256);
  const auto status = [&](std::vector<std::string> flags) {
    flags.insert(flags.begin(), {ServiceBinary(), "status", "--address", service().address()});
    const auto child = Must(ChildProcess::Start(flags));
    std::string text;
    for (auto line = child->ReadLine(); line.ok(); line = child->ReadLine()) text += *line + "\n";
    EXPECT_EQ(child->Stop(), 0);
    return text;
  };
  const auto json = nlohmann::json::parse(status({"--json"}));
  EXPECT_EQ(json["caches"][0]["tokens"], "300");
  EXPECT_EQ(json["caches"][0]["pools"][0]["used_pages"], 2);
  EXPECT_EQ(json["connections"].size(), 1);
  EXPECT_THAT(status({"--sequences"}), HasSubstr(R"(cache  "line\nbreak"  300)"));
  EXPECT_EQ(Metric("attnprep_sequence_tokens"), 300);
  EXPECT_EQ(Metric("attnprep_sequence_checkpoints"), 1);
  EXPECT_EQ(Metric(R"(attnprep_pool_used_pages{cache="cache",pool="context"})"), 2);
  EXPECT_EQ(Metric(R"(attnprep_sequence_steps_total{outcome="committed"})"), 1);
}

}  // namespace
}  // namespace attnprep::test
