#ifndef ATTNPREP_TESTS_MODEL_TOY_TEST_H_
#define ATTNPREP_TESTS_MODEL_TOY_TEST_H_

#include <memory>
#include <string_view>

#include "absl/strings/str_cat.h"
#include "kernels/common/context.h"
#include "tests/model/toy_engine.h"
#include "tests/service/fixture.h"

namespace attnprep::test {

// A service, with a client for toy engines.
class ToyTest : public ServiceTest {
 protected:
  const std::shared_ptr<Client>& client() {
    if (client_ == nullptr) client_ = Connect();
    return client_;
  }
  void Restart() {
    client_.reset();
    Start();
  }
  void TearDown() override {
    client_.reset();
    ServiceTest::TearDown();
  }

  double Faults(std::string_view kind) {
    return Metric(absl::StrCat("attnprep_faults_total{kind=\"", kind, "\"}"));
  }
  void ExpectNoFaults() {
    for (const std::string_view kind : kernels::kFaultNames) EXPECT_EQ(Faults(kind), 0) << kind;
  }

 private:
  std::shared_ptr<Client> client_;
};

}  // namespace attnprep::test

#endif  // ATTNPREP_TESTS_MODEL_TOY_TEST_H_
