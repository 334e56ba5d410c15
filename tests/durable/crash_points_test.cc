// Kills the service at each point where it writes durable metadata, one point in each run of a
// script. The next service must show the state from before the interrupted action or from after it.
#include <random>
#include <sstream>

#include "absl/log/globals.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_join.h"
#include "attnprep/v1/prefixes.grpc.pb.h"
#include "runtime/words.h"
#include "service/prefixes/directory.h"
#include "service/server/server.h"
#include "tests/durable/durable_test.h"

namespace attnprep::test {
namespace {

constexpr char kPointVariable[] = "ATTNPREP_TEST_CRASH_POINT";

const ChildClient* const mortal = ChildClient::Define("MORTAL", [](const ClientOptions& where) {
  int point = 0;
  CHECK(absl::SimpleAtoi(std::getenv(kPointVariable), &point));
  std::atomic<int> passed = 0;
  absl::SetMinLogLevel(absl::LogSeverityAtLeast::kWarning);
  const auto server =
      Must(service::Server::Start({.address = where.address,
                                   .metrics_address = "",
                                   .device = "cpu",
                                   .workspace_mib = 64,
                                   .staging_mib = 16,
                                   .lanes = 1,
                                   .keeper = where.address + ".keeper"},
                                  {.on_fatal = [] {},
                                   .stop_wanted = [](absl::Duration) { return false; },
                                   .on_metadata_write =
                                       [&] {
                                         if (passed++ == point) raise(SIGKILL);
                                       }}));
  ChildClient::Announce();
  while (ChildClient::Wanted()) {
  }
  return 0;
});

using PrefixStub = v1::PrefixService::Stub;
using Action = std::function<absl::Status(const std::shared_ptr<Client>&)>;

Action Create(const std::string& name) {
  return [=](const auto& client) {
    return client->CreateCache(name, bench::MainJob::Layout()).status();
  };
}

Action Delete(const std::string& name) {
  return [=](const auto& client) { return client->DeleteCache(name); };
}

// Joins the directory of cache "a", and publishes so many blocks.
Action Publish(const std::string& engine, const std::string& weights, int blocks) {
  return [=](const std::shared_ptr<Client>& client) -> absl::Status {
    PrefixStub stub(client->channel());
    v1::OpenDirectoryRequest request;
    request.set_cache("a");
    request.set_engine(engine);
    request.set_blocks(4);
    (*request.mutable_identity())["weights"] = weights;
    ABSL_ASSIGN_OR_RETURN(const auto opened,
                          client->Call(stub, &PrefixStub::OpenDirectory, request));
    const auto memory = Must(runtime::SharedMemory::Open(opened.shm_name()));
    auto* records = reinterpret_cast<service::PrefixRecord*>(memory->bytes().data()) + 1;
    for (int block = 0; block < blocks; ++block) runtime::Store(&records[block].tokens, 64);
    client->Release({opened.id()});
    return absl::OkStatus();
  };
}

// Does something to the managed cache "m", given the id of its sequence "chat" if there is one.
Action Manage(const std::function<absl::Status(ToyEngine&, uint64_t)>& body) {
  return [=](const std::shared_ptr<Client>& client) -> absl::Status {
    ToyEngine engine(client, "m", ToySpec());
    ABSL_RETURN_IF_ERROR(engine.sequences().Recover().status());
    return body(engine, engine.sequences().Get("chat").value_or(v1::Sequence()).id());
  };
}

absl::Status CreateManaged(const std::shared_ptr<Client>& client) {
  v1::CreateCacheRequest request;
  request.set_name("m");
  *request.mutable_model() = ToySpec();
  return client->CreateCache(request).status();
}

absl::Status SetWeights(ToyEngine& engine, uint64_t) {
  for (const v1::Layer& layer : engine.runner().layers().model().layers()) {
    for (const std::string& weight : layer.weights()) {
      const v1::Tensor tensor =
          Must(engine.runner().cache().Tensor(absl::StrCat("layers.", layer.index(), ".", weight)));
      const size_t size = Must(runtime::DenseBytes(tensor.dtype(), tensor.shape())) / sizeof(float);
      ABSL_RETURN_IF_ERROR(engine.runner().SetWeight(
          layer.index(), weight, ToyEngine::Input(layer.index(), weight, 0, size)));
    }
  }
  return engine.sequences().DeclareWeights("toy");
}

std::vector<Action> SequenceScript() {
  using Id = uint64_t;
  return {
      CreateManaged,
      Manage(SetWeights),
      Manage([](ToyEngine& e, Id) { return e.sequences().Create("chat", Ids(1, 20)).status(); }),
      Manage([](ToyEngine& e, Id id) { return e.TryExtend(id, Ids(1, 20)); }),
      Manage([](ToyEngine& e, Id id) { return e.sequences().Pin(id, 20).status(); }),
      Manage([](ToyEngine& e, Id id) { return e.TryExtend(id, Ids(21, 3)); }),
      Manage([](ToyEngine& e, Id id) { return e.sequences().Fork(id, "fork").status(); }),
      Manage([](ToyEngine& e, Id id) { return e.sequences().Truncate(id, 20).status(); }),
      Manage([](ToyEngine& e, Id id) { return e.TryExtend(id, Ids(51, 2)); }),
      Manage([](ToyEngine& e, Id id) { return e.sequences().RecordTokens(id, 20, Ids(51, 2)); }),
      Manage([](ToyEngine& e, Id id) -> absl::Status {
        ABSL_ASSIGN_OR_RETURN(const v1::Step step, e.sequences().Append({{id, 1}}));
        return e.sequences().Cancel(step);
      }),
      Manage([](ToyEngine& e, Id id) -> absl::Status {
        std::stringstream file;
        ABSL_RETURN_IF_ERROR(e.sequences().Export(Sequences::Source(id), file));
        v1::ImportTarget target;
        target.set_key("copy");
        return e.sequences().Import(target, file).status();
      }),
      Manage([](ToyEngine& e, Id id) { return e.sequences().Release({id}); }),
  };
}

std::vector<Action> CacheScript() {
  return {Create("a"),
          Publish("first", "old", 1),
          Create("b"),
          Publish("second", "old", 3),
          Publish("third", "new", 0),
          Publish("third", "new", 2),
          Delete("a"),
          Create("a"),
          Delete("b")};
}

// All that a client can find out.
std::string Observe(const std::shared_ptr<Client>& client) {
  std::string seen;
  for (const v1::CacheInfo& cache : Must(client->ListCaches())) {
    absl::StrAppend(&seen, "cache ", cache.name(), "\n");
    if (!cache.model().spec().managed()) continue;
    Sequences sequences(client->channel(), cache.name());
    Must(sequences.Recover());
    for (const v1::Sequence& sequence : Must(sequences.List())) {
      std::ostringstream rows;  // With its lengths, its token ids and its weights' checksums.
      CHECK_OK(sequences.Export(Sequences::Source(sequence.id()), rows));
      absl::StrAppend(&seen, sequence.key(), " ", sequence.length(), " ",
                      std::hash<std::string>()(rows.str()), "\n");
    }
    const v1::CacheStatus status = Must(sequences.Status());
    for (const v1::PoolStatus& pool : status.pools()) {
      absl::StrAppend(&seen, pool.used_pages(), " used, ", pool.cached_pages(), " cached\n");
    }
  }
  PrefixStub stub(client->channel());
  v1::ListDirectoriesRequest request;
  const auto listed = Must(client->Call(stub, &PrefixStub::ListDirectories, request));
  for (const v1::DirectoryInfo& directory : listed.directories()) {
    if (directory.published() == 0) continue;
    absl::StrAppend(&seen, directory.published(), " blocks of ", directory.cache(), " by ",
                    directory.identity().at("weights"), " weights\n");
  }
  return seen;
}

// Null if it dies while it starts.
std::unique_ptr<ChildProcess> ServeUntil(const KeptService& kept, int point) {
  setenv(kPointVariable, absl::StrCat(point).c_str(), /*replace=*/1);
  auto child = mortal->Start(kept.address());
  return ChildClient::Await(*child) ? std::move(child) : nullptr;
}

// One of the script's states has `outcome` in it.
void KillAtEachPoint(const std::vector<Action>& script, const std::string& outcome) {
  std::vector<std::string> states = {""};
  size_t descriptors = 0;
  {
    const KeptService kept(ServiceBinary(), "cpu");
    const auto service = ServeUntil(kept, -1);
    const auto client = Must(Client::Connect({.address = kept.address()}));
    for (const Action& action : script) {
      ASSERT_OK(action(client));
      states.push_back(Observe(client));
    }
    descriptors = kept.Kept().size();
  }
  ASSERT_THAT(absl::StrJoin(states, ""), testing::HasSubstr(outcome));

  for (int point = 0;; ++point) {
    SCOPED_TRACE(absl::StrCat("point ", point));
    const KeptService kept(ServiceBinary(), "cpu");
    auto service = ServeUntil(kept, point);
    auto client = Must(Client::Connect({.address = kept.address()}));
    size_t done = 0;
    while (done < script.size() && script[done](client).ok()) ++done;
    if (done == script.size()) {
      std::cout << "Killed it at " << point << " points\n";
      ASSERT_GT(point, script.size());
      return;
    }
    ASSERT_EQ(service->Stop(), SIGKILL);
    service = ServeUntil(kept, -1);
    client = Must(Client::Connect({.address = kept.address()}));
    const std::string seen = Observe(client);
    ASSERT_THAT(seen, testing::AnyOf(states[done], states[done + 1]));
    if (seen != states[done]) ++done;
    for (; done < script.size(); ++done) ASSERT_OK(script[done](client));
    ASSERT_EQ(Observe(client), states.back());
    ASSERT_EQ(kept.Kept().size(), descriptors);
  }
}

TEST(CrashPointsTest, OfCachesAndDirectories) {
  KillAtEachPoint(CacheScript(), "cache a\ncache b\n3 blocks of a by old weights\n");
}

TEST(CrashPointsTest, OfSequences) { KillAtEachPoint(SequenceScript(), "copy 22 "); }

// A start writes metadata only to go on with a move, so deaths at starts show that some were hit.
TEST(CrashPointsTest, OfPagesThatMove) {
  const KeptService kept(ServiceBinary(), "cpu");
  v1::ModelSpec spec = ToySpec();
  spec.set_max_sequences(64);
  spec.set_max_step_sequences(1);
  spec.set_budget_bytes(12 << 20);
  std::mt19937 random(1);
  std::unique_ptr<ChildProcess> service = ServeUntil(kept, -1);
  std::optional<ToyEngine> engine;
  engine.emplace(Must(Client::Connect({.address = kept.address()})), "m", spec);
  const auto exported = [&](uint64_t id) {
    std::ostringstream file;
    CHECK_OK(engine->sequences().Export(Sequences::Source(id), file));
    return std::hash<std::string>()(file.str());
  };
  std::map<uint64_t, size_t> rows;
  int deaths_at_starts = 0;
  // Repeats `call` until a service has lived to answer it.
  const auto insist = [&](const std::function<absl::Status()>& call) {
    absl::Status status = call();
    while (!status.ok() && !absl::IsResourceExhausted(status)) {
      CHECK_EQ(service->Stop(), SIGKILL) << status;
      while ((service = ServeUntil(kept, random() % 60)) == nullptr) ++deaths_at_starts;
      engine.emplace(Must(Client::Connect({.address = kept.address()})), "m", spec);
      status = engine->sequences().Recover().status();
      if (status.ok()) status = call();
    }
    return status;
  };
  service->Stop(SIGKILL);
  for (uint32_t chat = 1; chat <= 150 && deaths_at_starts < 6; ++chat) {
    const TokenIds tokens = Ids(1000 * chat, 1 + random() % (chat % 8 == 0 ? 400 : 20));
    uint64_t id = 0;
    const auto write = [&]() -> absl::Status {
      const std::string key = absl::StrCat(chat);
      absl::StatusOr<v1::Sequence> made = engine->sequences().Get(key);
      if (absl::IsNotFound(made.status())) made = engine->sequences().Create(key, tokens);
      ABSL_RETURN_IF_ERROR(made.status());
      id = made->id();
      return made->length() > 0 ? absl::OkStatus() : engine->TryExtend(id, tokens);
    };
    while (!insist(write).ok()) {
      const auto victim = std::next(rows.begin(), random() % rows.size());
      ASSERT_EQ(exported(victim->first), victim->second);
      ASSERT_OK(insist([&] { return engine->sequences().Release({victim->first}); }));
      rows.erase(victim);
    }
    rows[id] = exported(id);
  }
  for (const auto& [id, digest] : rows) ASSERT_EQ(exported(id), digest);
  EXPECT_GT(deaths_at_starts, 0);
}

}  // namespace
}  // namespace attnprep::test
