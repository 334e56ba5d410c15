#include "cli/target.h"

#include <unistd.h>

#include <chrono>
#include <cstdlib>
#include <filesystem>
#include <vector>

#include "absl/flags/flag.h"
#include "absl/flags/reflection.h"
#include "absl/status/status_macros.h"
#include "absl/strings/str_cat.h"
#include "grpcpp/grpcpp.h"

ABSL_FLAG(std::string, address, "",
          "The service's socket, as unix:PATH. Without it, demo, replay and bench start a service "
          "of their own, and the others take $ATTNPREP_ADDRESS or unix:/tmp/attnprep-UID.sock.");
ABSL_FLAG(std::string, out, "", "The file to write.");

namespace attnprep::cli {

std::string DefaultAddress() { return absl::StrCat("unix:/tmp/attnprep-", getuid(), ".sock"); }

std::string ServiceAddress() {
  std::string address = absl::GetFlag(FLAGS_address);
  if (const char* given = std::getenv("ATTNPREP_ADDRESS"); address.empty() && given != nullptr) {
    address = given;
  }
  if (address.empty()) return DefaultAddress();
  return address.starts_with('/') ? "unix:" + address : address;
}

absl::StatusOr<std::unique_ptr<LocalService>> StartOwnService() {
  std::vector<std::string> flags;
  for (const auto& [name, flag] : absl::GetAllFlags()) {
    if (flag->Filename().ends_with("cli/serve.cc") &&
        flag->CurrentValue() != flag->DefaultValue()) {
      flags.push_back(absl::StrCat("--", name, "=", flag->CurrentValue()));
    }
  }
  return LocalService::Start(std::filesystem::read_symlink("/proc/self/exe"), flags);
}

std::string Target::DeviceName() const { return runtime::Describe(client->server().device()); }

absl::StatusOr<Target> OpenTarget(std::string_view client_name) {
  Target target;
  ClientOptions options = {.address = ServiceAddress(), .name = std::string(client_name)};
  if (absl::GetFlag(FLAGS_address).empty()) {
    ABSL_ASSIGN_OR_RETURN(target.own_service, StartOwnService());
    options.address = target.own_service->address();
  }
  ABSL_ASSIGN_OR_RETURN(target.client, Client::Connect(options));
  return target;
}

}  // namespace attnprep::cli
