#include "tests/service/fixture.h"

#include <poll.h>
#include <unistd.h>

#include <csignal>
#include <cstdlib>

#include "absl/status/status_macros.h"
#include "absl/strings/match.h"
#include "bench/step_graph.h"
#include "client/cpp/scratch_cache.h"

namespace attnprep::test {

testing::AssertionResult Fails(const absl::Status& status, absl::StatusCode code,
                               const std::vector<std::string>& parts) {
  if (status.code() != code) return testing::AssertionFailure() << status << " is not " << code;
  for (const std::string& part : parts) {
    if (!absl::StrContains(status.message(), part)) {
      return testing::AssertionFailure() << status << " does not say \"" << part << "\"";
    }
  }
  return testing::AssertionSuccess();
}

bool Eventually(const std::function<bool()>& condition, absl::Duration limit) {
  const absl::Time deadline = absl::Now() + limit;
  while (!condition()) {
    if (absl::Now() > deadline) return false;
    absl::SleepFor(absl::Milliseconds(5));
  }
  return true;
}

std::string ServiceBinary() {
  const char* given = std::getenv("ATTNPREP_BINARY");
  return given != nullptr ? given : "cli/attnprep";
}

Engine::Engine(const ClientOptions& options)
    : client(Must(Client::Connect(options))),
      stream(Must(bench::NewClientStream(client->device()))),
      cache(Must(CreateScratchCache(*client, bench::MainJob::Layout()))) {}

bench::MainJob Engine::NewJob(const bench::JobShape& shape, uint64_t seed) {
  bench::MainJob job = Must(bench::MainJob::Create(*client, cache, shape));
  CHECK_OK(job.Randomize(seed, *stream));
  CHECK_OK(stream->Synchronize());
  return job;
}

absl::Status Engine::RunAndCheck(bench::MainJob& job, uint64_t seed) {
  ABSL_RETURN_IF_ERROR(job.Randomize(seed, *stream));
  ABSL_ASSIGN_OR_RETURN(const Results results, client->Run(job.call(), stream->native()));
  ABSL_RETURN_IF_ERROR(job.Check(&results, *stream));
  return client->status();
}

const ChildClient* ChildClient::Define(std::string name,
                                       std::function<int(const ClientOptions&)> body) {
  auto* child = new ChildClient;
  child->variable_ = "ATTNPREP_TEST_CHILD_" + std::move(name);
  child->body_ = std::move(body);
  testing::AddGlobalTestEnvironment(child);
  return child;
}

std::unique_ptr<ChildProcess> ChildClient::Start(const std::string& address) const {
  // Without GoogleTest's variables, it leaves the parent's result files alone.
  return Must(ChildProcess::Start({"/usr/bin/env", "-u", "XML_OUTPUT_FILE", "-u", "GTEST_OUTPUT",
                                   "-u", "TEST_PREMATURE_EXIT_FILE", variable_ + "=" + address,
                                   std::filesystem::read_symlink("/proc/self/exe")}));
}

void ChildClient::SetUp() {
  if (const char* address = std::getenv(variable_.c_str())) _exit(body_({.address = address}));
}

void ChildClient::Announce() { std::cout << "announced" << '\n' << std::flush; }

bool ChildClient::Wanted() {
  pollfd input = {.fd = STDIN_FILENO};
  return poll(&input, 1, /*timeout=*/5) <= 0;
}

bool ChildClient::Await(ChildProcess& child) {
  absl::StatusOr<std::string> line = "";
  while (line.ok() && *line != "announced") line = child.ReadLine();
  return line.ok();
}

void ServiceTest::SetUp() {
  if (!on_gpu()) return;
  static const absl::Status* const gpu = new absl::Status(runtime::OpenCudaDevice().status());
  if (absl::IsUnavailable(*gpu)) GTEST_SKIP() << gpu->message();
  ASSERT_OK(*gpu);
}

void ServiceTest::TearDown() {
  if (service_ == nullptr) return;
  EXPECT_EQ(service_->process().Stop(), 0) << "the service did not stop cleanly";
}

void ServiceTest::Start(std::vector<std::string> flags) {
  TearDown();
  flags.insert(flags.begin(), {on_gpu() ? "--device=cuda" : "--device=cpu", "--workspace_mib=64",
                               "--staging_mib=16"});
  service_ = Must(LocalService::Start(
      on_blocking_device() ? "tests/service/blocking_service" : ServiceBinary(), flags));
}

LocalService& ServiceTest::service() {
  if (service_ == nullptr) Start();
  return *service_;
}

void ServiceTest::KillService() {
  service_->process().Stop(SIGKILL);
  service_.reset();
}

ClientOptions ServiceTest::Options(absl::Duration stall_timeout) {
  return {.address = service().address(),
          .name = "test",
          .stall_timeout = stall_timeout,
          .rpc_timeout = absl::Seconds(60)};
}

}  // namespace attnprep::test
