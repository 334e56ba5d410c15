#ifndef ATTNPREP_TESTS_DURABLE_DURABLE_TEST_H_
#define ATTNPREP_TESTS_DURABLE_DURABLE_TEST_H_

#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "tests/operate/operate_test.h"
#include "tests/service/kept_service.h"

namespace attnprep::test {

inline constexpr bench::JobShape kJob = {.tokens = 4, .heads = 2, .padded_heads = 8, .top_k = 64};

// A service with a keeper.
class DurableTest : public ServiceTest {
 protected:
  void SetUp() override {
    ServiceTest::SetUp();
    if (IsSkipped() || HasFatalFailure()) return;
    if (on_gpu() && Must(runtime::OpenCudaDevice())->info().mps()) {
      GTEST_SKIP() << "no process is killed under MPS";
    }
    kept_.emplace(ServiceBinary(), GetParam()).Start();
  }

  KeptService& kept() { return *kept_; }
  ClientOptions Where() { return {.address = kept_->address(), .rpc_timeout = absl::Minutes(1)}; }
  std::shared_ptr<Client> Join() { return Must(Client::Connect(Where())); }
  void Replace(int signal, std::vector<std::string> flags = {}) {
    EXPECT_EQ(kept_->Stop(signal), signal == SIGKILL ? SIGKILL : 0);
    kept_->Start(std::move(flags));
  }
  double Gauge(std::string_view series) {
    return Must(bench::ScrapeMetric(kept_->service(), series));
  }
  static v1::Tensor Start(const Cache& cache, int64_t bytes) {
    return cache.slab().Tensor(v1::DATA_TYPE_UINT8, {bytes});
  }
  static std::string Peek(runtime::Device& device, const void* from, size_t bytes) {
    std::string text(bytes, '\0');
    const auto stream = Must(device.NewStream());
    CHECK_OK(stream->Copy(text.data(), from, bytes));
    CHECK_OK(stream->Synchronize());
    return text;
  }
  static void Poke(runtime::Device& device, void* to, std::string_view text) {
    const auto stream = Must(device.NewStream());
    CHECK_OK(stream->Copy(to, text.data(), text.size()));
    CHECK_OK(stream->Synchronize());
  }

 private:
  std::optional<KeptService> kept_;
};

}  // namespace attnprep::test

#endif  // ATTNPREP_TESTS_DURABLE_DURABLE_TEST_H_
