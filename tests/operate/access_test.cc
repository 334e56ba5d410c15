// Who can reach a service, and how much they can ask of it.
#include <sys/stat.h>
#include <unistd.h>

#include <csignal>
#include <deque>
#include <fstream>
#include <future>
#include <sstream>

#include "absl/strings/str_split.h"
#include "client/cpp/request_id.h"
#include "grpcpp/grpcpp.h"
#include "runtime/words.h"
#include "tests/operate/operate_test.h"

namespace attnprep::test {
namespace {

using testing::HasSubstr;
using testing::Not;

std::unique_ptr<LocalService> StartOnCpu(std::vector<std::string> flags) {
  flags.insert(flags.end(), {"--device=cpu", "--workspace_mib=16", "--staging_mib=16"});
  return Must(LocalService::Start(ServiceBinary(), flags));
}

struct stat Stat(const std::string& path) {
  struct stat file{};
  CHECK_EQ(stat(path.c_str(), &file), 0) << path;
  return file;
}

std::string Contents(const std::string& path) {
  return (std::ostringstream() << std::ifstream(path).rdbuf()).str();
}

TEST(SocketTest, AStaleOneIsReplacedAndALiveOneOrAFileIsNot) {
  const TemporaryFolder folder;
  const std::string address = "--address=unix:" + folder / "socket";
  StartOnCpu({address})->process().Stop(SIGKILL);
  EXPECT_TRUE(std::filesystem::is_socket(folder / "socket"));
  EXPECT_EQ(RunProgram({ServiceBinary(), "ready", address}).exit_code, 1);

  const auto service = StartOnCpu({address});
  EXPECT_TRUE(RefusesToStart({address}, "another service is listening"));
  EXPECT_EQ(RunProgram({ServiceBinary(), "ready", address}).exit_code, 0);

  std::ofstream(folder / "notes") << "kept";
  EXPECT_TRUE(RefusesToStart({"--address=" + folder / "notes"}, "is not a socket"));
  EXPECT_EQ(Contents(folder / "notes"), "kept");
  EXPECT_TRUE(RefusesToStart({"--address=" + folder / "no/socket"}, "folder must exist"));
}

TEST(SocketTest, AGroupGetsTheSocketAndTheSharedMemory) {
  // Only root may use another group, and not in a sandbox that maps none.
  const TemporaryFolder folder;
  const gid_t group = chown((folder / ".").c_str(), -1, 4242) == 0 ? 4242 : getegid();
  const auto service = StartOnCpu({absl::StrCat("--socket_group=", group)});
  const auto client = Must(Client::Connect({.address = service->address()}));
  v1::AllocateRegionRequest request;
  request.set_bytes(1);
  const auto region =
      Must(client->Call(client->stub(), &v1::AttnPrepService::Stub::AllocateRegion, request));
  for (const std::string& path : {service->address().substr(std::size("unix:") - 1),
                                  "/dev/shm" + region.region().handle().shm_name()}) {
    EXPECT_EQ(Stat(path).st_gid, group) << path;
    EXPECT_EQ(Stat(path).st_mode & 0777, 0660) << path;
  }
  EXPECT_TRUE(RefusesToStart({"--socket_group=no such group"}, "no group's name"));
}

class TcpTest : public testing::Test {
 protected:
  // Returns the address that it got.
  std::string Start(std::vector<std::string> flags) {
    flags.insert(flags.begin(), {ServiceBinary(), "serve", "--device=cpu",
                                 "--metrics_address=", "--staging_mib=1", "--until_stdin_closes",
                                 "--address=" + folder_ / "socket", "--tcp_address=127.0.0.1:0"});
    service_ = Must(ChildProcess::Start(flags));
    const std::string line = Must(service_->ReadLine());
    const size_t start = line.find("127.0.0.1:");
    return line.substr(start, line.find(' ', start) - start);
  }

  static absl::Status Ask(const std::string& address,
                          const std::shared_ptr<grpc::ChannelCredentials>& credentials) {
    grpc::ChannelArguments direct;
    direct.SetInt(GRPC_ARG_ENABLE_HTTP_PROXY, 0);
    const auto channel = grpc::CreateCustomChannel(address, credentials, direct);
    return Sequences(channel, "", absl::Seconds(30)).GetStatus().status();
  }

  // It signs itself, and so is its own authority.
  void MakeCertificate(const std::string& name) {
    const Ended made =
        RunProgram({"openssl", "req", "-x509", "-newkey", "ec", "-pkeyopt",
                    "ec_paramgen_curve:P-256", "-nodes", "-subj", "/CN=" + name, "-addext",
                    "subjectAltName=IP:127.0.0.1", "-keyout", Key(name), "-out", Cert(name)});
    CHECK_EQ(made.exit_code, 0) << made.output;
  }
  std::string Cert(const std::string& name) const { return folder_ / name + ".crt"; }
  std::string Key(const std::string& name) const { return folder_ / name + ".key"; }

  const TemporaryFolder folder_;
  std::unique_ptr<ChildProcess> service_;
};

TEST_F(TcpTest, NeedsTlsOrTheInsecureFlag) {
  EXPECT_TRUE(RefusesToStart({"--tcp_address=127.0.0.1:0"}, "--insecure_tcp"));
  EXPECT_TRUE(RefusesToStart({"--address=127.0.0.1:0"}, "must be unix:PATH"));
  EXPECT_TRUE(RefusesToStart({"--tcp_address=5000", "--insecure_tcp"}, "HOST:PORT"));
  EXPECT_TRUE(
      RefusesToStart({"--tcp_address=127.0.0.1:0", "--insecure_tcp", "--tls_key=k"}, "not both"));
  const std::string address = Start({"--insecure_tcp"});
  EXPECT_OK(Ask(address, grpc::InsecureChannelCredentials()));
  EXPECT_TRUE(RefusesToStart({"--tcp_address=" + address, "--insecure_tcp"}, "port must be free"));
}

TEST_F(TcpTest, MutualTlsAdmitsOnlyClientsOfItsAuthority) {
  if (RunProgram({"openssl", "version"}).exit_code != 0) GTEST_SKIP() << "openssl is not on PATH";
  for (const char* name : {"server", "client", "stranger"}) MakeCertificate(name);
  std::vector<std::string> flags = {"--tcp_address=127.0.0.1:0", "--tls_cert=" + Cert("server"),
                                    "--tls_key=" + Key("server")};
  EXPECT_TRUE(RefusesToStart(flags, "--tls_client_ca is missing"));
  flags.push_back("--tls_client_ca=" + Cert("client"));
  const std::string address = Start(flags);
  const auto as = [&](const std::string& name) {
    return grpc::SslCredentials(
        {Contents(Cert("server")), Contents(Key(name)), Contents(Cert(name))});
  };
  EXPECT_OK(Ask(address, as("client")));
  EXPECT_FAILS(Ask(address, as("stranger")), kUnavailable);
  EXPECT_FAILS(Ask(address, grpc::SslCredentials({Contents(Cert("server"))})), kUnavailable);
  EXPECT_FAILS(Ask(address, grpc::InsecureChannelCredentials()), kUnavailable);

  // Renewal, of the service's certificate and of the authority at once.
  MakeCertificate("server");
  std::filesystem::copy(Cert("stranger"), Cert("client"),
                        std::filesystem::copy_options::overwrite_existing);
  EXPECT_TRUE(Eventually([&] { return Ask(address, as("stranger")).ok(); }));

  flags.push_back("--tls_key=" + Key("stranger"));
  EXPECT_TRUE(RefusesToStart(flags, "key of --tls_cert"));
}

TEST(LogTest, AFailedCallIsLoggedWithItsRequestId) {
  const TemporaryFolder folder;
  const std::string address = "unix:" + folder / "socket";
  const auto service = Must(ChildProcess::Start(
      {"/bin/sh", "-c", R"(exec "$@" 2>&1)", "sh", ServiceBinary(), "serve", "--device=cpu",
       "--metrics_address=", "--staging_mib=1", "--until_stdin_closes", "--address=" + address}));
  const auto next_with = [&](std::string_view text) {
    std::string line;
    while (!absl::StrContains(line, text)) line = Must(service->ReadLine());
    return line;
  };
  next_with(address);
  const auto client = Must(Client::Connect({.address = address}));
  const RequestId outer("outer");
  {
    const RequestId inner("chat 17");
    EXPECT_FAILS(Sequences(client->channel(), "none").Create("key"), kNotFound);
  }
  EXPECT_FAILS(client->OpenCache("none"), kNotFound);
  EXPECT_THAT(next_with("CreateSequence"), HasSubstr("request chat?17, and failed with NOT_FOUND"));
  EXPECT_THAT(next_with("OpenCache"), HasSubstr("request outer,"));
}

TEST(LimitsTest, WaitingRpcsAreBoundedAndKeepNoOthersOut) {
  const auto service = StartOnCpu({"--max_rpcs=1"});
  const auto client = Must(Client::Connect({.address = service->address()}));
  Must(client->CreateCache("cache", bench::MainJob::Layout()));

  v1::WaitLayerRequest request;
  request.set_cache("cache");
  request.set_transfer("never");
  request.set_timeout_ms(600'000);
  std::deque<grpc::ClientContext> contexts(100);
  auto waiter = std::async(std::launch::async, [&] {
    const auto stub = v1::SequenceService::NewStub(client->channel());
    // It may itself be refused, while the other thread's call is in progress.
    for (grpc::ClientContext& context : contexts) {
      v1::WaitLayerResponse response;
      if (stub->WaitLayer(&context, request, &response).error_code() == grpc::CANCELLED) return;
    }
  });
  absl::Status refused;
  const auto stub = v1::SequenceService::NewStub(client->channel());
  const auto wait_briefly = [&] {
    v1::WaitLayerRequest brief = request;
    brief.set_timeout_ms(1);
    return refused = client->Call(*stub, &v1::SequenceService::Stub::WaitLayer, brief).status();
  };
  EXPECT_TRUE(Eventually([&] { return absl::IsResourceExhausted(wait_briefly()); }));
  EXPECT_FAILS(refused, kResourceExhausted, "--max_rpcs");
  EXPECT_EQ(RunProgram({ServiceBinary(), "ready", "--address=" + service->address()}).exit_code, 0);

  v1::SignalLayerRequest signal;
  signal.set_cache("cache");
  signal.set_transfer("other");
  EXPECT_OK(client->Call(*stub, &v1::SequenceService::Stub::SignalLayer, signal));
  v1::RunRequest call;
  EXPECT_OK(client->Send(call));

  for (grpc::ClientContext& context : contexts) context.TryCancel();
  waiter.wait();
  EXPECT_TRUE(Eventually([&] { return absl::IsDeadlineExceeded(wait_briefly()); }))
      << "the wait was cancelled";
}

TEST(LimitsTest, OneClientsWaitingCallsDoNotKeepOutAnothers) {
  const auto service = StartOnCpu({"--max_rpcs=1"});
  const auto stalled = Must(Client::Connect({.address = service->address()}));
  v1::RunRequest waiting, more;
  waiting.add_after()->set_timeline(runtime::kFirstClientTimeline);
  waiting.mutable_after(0)->set_value(1);
  auto waiter = std::async(std::launch::async, [&] { return stalled->Send(waiting).status(); });
  EXPECT_TRUE(
      Eventually([&] { return Must(bench::ScrapeMetric(*service, "attnprep_queued_work")) == 1; }));
  EXPECT_FAILS(stalled->Send(more), kResourceExhausted, "--max_rpcs");
  EXPECT_OK(Must(Client::Connect({.address = service->address()}))->Send(more));
  runtime::Store(stalled->timelines() + runtime::kFirstClientTimeline, 1);
  EXPECT_OK(waiter.get());
}

TEST(LimitsTest, ARequestOfCountlessPartsIsRefusedBeforeItIsParsed) {
  const auto service = StartOnCpu({});
  const auto client = Must(Client::Connect({.address = service->address()}));
  using Stub = v1::AttnPrepService::Stub;
  v1::RunRequest call;
  v1::CreateCacheRequest nested;
  for (int i = 0; i < 300'000; ++i) {
    call.add_ops();
    nested.mutable_layout()->add_views();
  }
  EXPECT_FAILS(client->Call(client->stub(), &Stub::Run, call), kResourceExhausted, "many parts");
  EXPECT_FAILS(client->Call(client->stub(), &Stub::CreateCache, nested), kResourceExhausted,
               "many parts");
  const Region region = Must(client->Allocate(8 << 20));
  EXPECT_OK(client->Write(region.Tensor(v1::DATA_TYPE_UINT8, {8 << 20}), std::string(8 << 20, 1)));
}

TEST(LimitsTest, NamesLeaveNoSeriesBehind) {
  const auto service = StartOnCpu({});
  const auto use = [&](const std::string& name) {
    ToyEngine engine(Must(Client::Connect({.address = service->address(), .name = name})), name,
                     ToySpec("deepseek_v32"));
    engine.Extend(Must(engine.sequences().Create(name)).id(), Ids(1, 1));
    EXPECT_FAILS(engine.sequences().Get(name + "\n\""), kNotFound);
    EXPECT_THAT(Must(bench::ScrapeMetrics(*service)), HasSubstr("cache=\"" + name));
    EXPECT_OK(Must(Client::Connect({.address = service->address()}))->DeleteCache(name));
    const std::string text = Must(bench::ScrapeMetrics(*service));
    EXPECT_THAT(text, Not(HasSubstr(name)));
    int series = 0;
    for (const std::string_view line : absl::StrSplit(text, '\n')) {
      series += line.starts_with("attnprep_");
    }
    return series;
  };
  use("zebra");
  const int series = use("okapi");
  EXPECT_EQ(use("tapir"), series);
}

TEST(LimitsTest, AStopThatCutsACallOffIsUnavailable) {
  for (int round = 0; round < 8; ++round) {
    const auto service = StartOnCpu({});
    const auto client = Must(Client::Connect({.address = service->address()}));
    const std::jthread stopper([&] { service->process().Stop(SIGTERM); });
    absl::Status status;
    while (status.ok() || absl::StrContains(status.message(), "takes no new work"))
      status = client->ListCaches().status();
    EXPECT_FAILS(status, kUnavailable);
  }
}

}  // namespace
}  // namespace attnprep::test
