// Kills the service at each point where it writes durable metadata, one point in each run of a
// script. The next service must show the state from before the interrupted action or from after it.
#include "absl/log/globals.h"
#include "absl/strings/numbers.h"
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

std::vector<Action> Script() {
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

std::unique_ptr<ChildProcess> ServeUntil(const KeptService& kept, int point) {
  setenv(kPointVariable, absl::StrCat(point).c_str(), /*replace=*/1);
  auto child = mortal->Start(kept.address());
  CHECK(ChildClient::Await(*child));
  return child;
}

TEST(CrashPointsTest, EachLeavesTheStateBeforeOrAfterAndNoLeak) {
  const std::vector<Action> script = Script();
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
  ASSERT_EQ(states[4], "cache a\ncache b\n3 blocks of a by old weights\n");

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

}  // namespace
}  // namespace attnprep::test
