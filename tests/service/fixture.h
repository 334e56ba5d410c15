// For tests that run against a real service in another process.
#ifndef ATTNPREP_TESTS_SERVICE_FIXTURE_H_
#define ATTNPREP_TESTS_SERVICE_FIXTURE_H_

#include <cstdlib>
#include <filesystem>
#include <functional>
#include <memory>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "absl/log/check.h"
#include "absl/status/statusor.h"
#include "absl/strings/str_cat.h"
#include "bench/main_job.h"
#include "bench/scrape.h"
#include "client/cpp/client.h"
#include "client/cpp/local_service.h"
#include "gmock/gmock.h"
#include "gtest/gtest.h"

namespace attnprep::test {

inline absl::Status StatusOf(const absl::Status& status) { return status; }
template <typename T>
const absl::Status& StatusOf(const absl::StatusOr<T>& result) {
  return result.status();
}

#define ASSERT_OK(result) ASSERT_EQ(::attnprep::test::StatusOf(result), absl::OkStatus())
#define EXPECT_OK(result) EXPECT_EQ(::attnprep::test::StatusOf(result), absl::OkStatus())

// Success if `status` has the code, and its message each of the parts.
testing::AssertionResult Fails(const absl::Status& status, absl::StatusCode code,
                               const std::vector<std::string>& parts);
#define EXPECT_FAILS(result, code, ...)                                                           \
  EXPECT_TRUE(::attnprep::test::Fails(::attnprep::test::StatusOf(result), absl::StatusCode::code, \
                                      {__VA_ARGS__}))

// For steps that a test is not about. An error ends the program.
template <typename T>
T Must(absl::StatusOr<T> result) {
  CHECK_OK(result.status());
  return *std::move(result);
}

// Polls until `limit` has passed.
bool Eventually(const std::function<bool()>& condition, absl::Duration limit = absl::Seconds(20));

// $ATTNPREP_BINARY, or where Bazel puts //cli:attnprep for a test that has it as data.
std::string ServiceBinary();

// A folder whose path is short enough for a socket. It is removed with its contents.
class TemporaryFolder {
 public:
  TemporaryFolder() { CHECK(mkdtemp(path_.data()) != nullptr); }
  ~TemporaryFolder() { std::filesystem::remove_all(path_); }

  const std::string& path() const { return path_; }
  std::string operator/(std::string_view name) const { return absl::StrCat(path_, "/", name); }

 private:
  std::string path_ = "/tmp/attnprep-test-XXXXXX";
};

// A client, with a stream and a cache for the main job.
struct Engine {
  explicit Engine(const ClientOptions& options);

  // With inputs, and its stream idle.
  bench::MainJob NewJob(const bench::JobShape& shape, uint64_t seed = 0);
  // Runs the job on new inputs and checks its results.
  absl::Status RunAndCheck(bench::MainJob& job, uint64_t seed);

  std::shared_ptr<Client> client;
  std::unique_ptr<runtime::Stream> stream;
  Cache cache;
};

// A client in a process of its own, which is this program run again. Define one at namespace scope.
class ChildClient : public testing::Environment {
 public:
  // `body` returns the child's exit status.
  static const ChildClient* Define(std::string name, std::function<int(const ClientOptions&)> body);

  std::unique_ptr<ChildProcess> Start(const std::string& address) const;
  // In the child: writes a line for Await, and says whether the parent has not yet called Stop.
  static void Announce();
  static bool Wanted();
  // False if the child ended first.
  static bool Await(ChildProcess& child);

 private:
  void SetUp() override;

  std::string variable_;
  std::function<int(const ClientOptions&)> body_;
};

// Its parameter is the device. It skips "cuda" where there is no GPU. "blocking" is the CPU device
// of blocking_device.h.
class ServiceTest : public testing::TestWithParam<std::string> {
 protected:
  void SetUp() override;
  // Expects a service that still runs to stop cleanly.
  void TearDown() override;

  // Replaces the service. Without a call of this, the first use starts one.
  void Start(std::vector<std::string> flags = {});
  LocalService& service();
  // Never under MPS, where killing a process with work in flight can harm the others.
  void KillService();

  ClientOptions Options(absl::Duration stall_timeout = absl::ZeroDuration());
  std::shared_ptr<Client> Connect() { return Must(Client::Connect(Options())); }
  bool on_gpu() const { return GetParam() == "cuda"; }
  bool on_blocking_device() const { return GetParam() == "blocking"; }
  double Metric(std::string_view series) { return Must(bench::ScrapeMetric(service(), series)); }
  bool MetricBecomes(std::string_view series, double value) {
    return Eventually([&] { return Metric(series) == value; });
  }

 private:
  std::unique_ptr<LocalService> service_;
};

#define ON_BOTH_DEVICES(suite)                                        \
  INSTANTIATE_TEST_SUITE_P(On, suite, testing::Values("cpu", "cuda"), \
                           [](const auto& test) { return test.param; })

// For what a device's blocking could turn into a deadlock. It needs the data :blocking_service.
#define ON_ALL_DEVICES(suite)                                                     \
  INSTANTIATE_TEST_SUITE_P(On, suite, testing::Values("cpu", "blocking", "cuda"), \
                           [](const auto& test) { return test.param; })

}  // namespace attnprep::test

#endif  // ATTNPREP_TESTS_SERVICE_FIXTURE_H_
