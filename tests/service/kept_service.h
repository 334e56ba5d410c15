#ifndef ATTNPREP_TESTS_SERVICE_KEPT_SERVICE_H_
#define ATTNPREP_TESTS_SERVICE_KEPT_SERVICE_H_

#include <csignal>
#include <filesystem>
#include <memory>
#include <string>
#include <vector>

#include "base/descriptor.h"
#include "runtime/shared_memory.h"
#include "tests/service/fixture.h"

namespace attnprep::test {

// A keeper, and one service after another at one address. Any failure ends the process.
class KeptService {
 public:
  // The keeper's program is beside `binary`, or where Bazel puts it.
  KeptService(std::string binary, const std::string& device) : binary_(std::move(binary)) {
    flags_ = {"--device=" + device, "--address=" + address(), "--keeper=" + keeper_address(),
              "--workspace_mib=64", "--staging_mib=16",       "--drain_timeout=0"};
    StartKeeper();
  }
  ~KeptService() {
    service_.reset();
    keeper_.reset();
    runtime::SharedMemory::RemoveOrphans();
  }

  const std::string& folder() const { return folder_.path(); }
  std::string address() const { return "unix:" + folder_ / "socket"; }
  std::string keeper_path() const { return folder_ / "socket.keeper"; }
  std::string keeper_address() const { return "unix:" + keeper_path(); }
  LocalService& service() { return *service_; }
  ChildProcess& keeper() { return *keeper_; }

  void Start(std::vector<std::string> flags = {}) {
    flags.insert(flags.begin(), flags_.begin(), flags_.end());
    service_ = Must(LocalService::Start(binary_, flags));
  }
  // Returns its status as waitpid gives it.
  int Stop(int signal) { return std::exchange(service_, nullptr)->process().Stop(signal); }

  void StartKeeper() {
    const std::filesystem::path bin = std::filesystem::path(binary_).parent_path();
    std::string program = bin / "attnprep-keeper";
    if (!std::filesystem::exists(program)) {
      program = bin.parent_path() / "service/keeper/attnprep-keeper";
    }
    keeper_ = Must(ChildProcess::Start({program, keeper_address(), "--until_stdin_closes"}));
    Must(keeper_->ReadLine());
  }

  // The names of the descriptors that the keeper holds.
  std::vector<std::string> Kept() const {
    const Descriptor keeper = Must(ConnectPacketSocket(keeper_path()));
    std::vector<std::string> names;
    while (true) {
      const std::string after = names.empty() ? "" : names.back();
      const Packet reply = Must(ExchangePackets(keeper.get(), "next " + after));
      if (reply.text == "no") return names;
      names.push_back(reply.text.substr(std::size("ok")));
    }
  }

 private:
  const std::string binary_;
  const TemporaryFolder folder_;
  std::vector<std::string> flags_;
  std::unique_ptr<ChildProcess> keeper_;
  std::unique_ptr<LocalService> service_;
};

}  // namespace attnprep::test

#endif  // ATTNPREP_TESTS_SERVICE_KEPT_SERVICE_H_
