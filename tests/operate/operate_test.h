#ifndef ATTNPREP_TESTS_OPERATE_OPERATE_TEST_H_
#define ATTNPREP_TESTS_OPERATE_OPERATE_TEST_H_

#include <sys/wait.h>

#include <cstdlib>
#include <filesystem>
#include <string>
#include <vector>

#include "absl/strings/match.h"
#include "tests/model/toy_test.h"

namespace attnprep::test {

#define ON_THE_GPU(suite)                                      \
  INSTANTIATE_TEST_SUITE_P(On, suite, testing::Values("cuda"), \
                           [](const auto& test) { return test.param; })

struct Ended {
  int exit_code;  // -1 after a signal.
  std::string output;
};

// Runs a program to its end, and takes its errors with its output.
inline Ended RunProgram(std::vector<std::string> arguments) {
  arguments.insert(arguments.begin(), {"/bin/sh", "-c", R"(exec "$@" 2>&1 </dev/null)", "sh"});
  const auto child = Must(ChildProcess::Start(std::move(arguments)));
  std::string output;
  for (auto line = child->ReadLine(); line.ok(); line = child->ReadLine()) output += *line + "\n";
  const int status = child->Stop();
  return {WIFEXITED(status) ? WEXITSTATUS(status) : -1, output};
}

// Success if `serve` refuses to start with `flags`, and says `why`.
inline testing::AssertionResult RefusesToStart(std::vector<std::string> flags,
                                               std::string_view why) {
  const TemporaryFolder folder;
  flags.insert(flags.begin(), {ServiceBinary(), "serve", "--device=cpu", "--metrics_address=",
                               "--staging_mib=1", "--address=" + folder / "socket"});
  // A service that does start is stopped again, and fails this.
  flags.insert(flags.begin(), {"timeout", "60"});
  const Ended ended = RunProgram(flags);
  if (ended.exit_code == 1 && absl::StrContains(ended.output, why)) {
    return testing::AssertionSuccess();
  }
  return testing::AssertionFailure() << "status " << ended.exit_code << ": " << ended.output;
}

}  // namespace attnprep::test

#endif  // ATTNPREP_TESTS_OPERATE_OPERATE_TEST_H_
