#ifndef ATTNPREP_SERVICE_OPTIONS_H_
#define ATTNPREP_SERVICE_OPTIONS_H_

#include <cstdint>
#include <string>

#include "absl/time/time.h"

namespace attnprep::service {

// Every setting and limit of a service. cli/serve.cc has a flag with help for each.
struct Options {
  std::string address;
  std::string socket_group;
  std::string tcp_address;
  std::string tls_cert;
  std::string tls_key;
  std::string tls_client_ca;
  bool insecure_tcp = false;
  absl::Duration tcp_keepalive = absl::Seconds(10);
  absl::Duration slow_call = absl::Seconds(1);
  std::string metrics_address = "127.0.0.1:9464";
  std::string device = "auto";
  std::string gpu = "0";
  uint32_t workspace_mib = 0;  // 0 for the default, which must then cover every cache's limits.
  uint32_t staging_mib = 128;
  uint32_t lanes = 16;
  absl::Duration stall_timeout = absl::Seconds(30);
  std::string caches;
  std::string snapshot_dir;
  std::string keeper;
  absl::Duration memory_wait = absl::Minutes(10);

  uint32_t max_message_mib = 32;
  uint32_t max_connections = 256;
  uint32_t max_rpcs = 1024;
  uint32_t max_caches = 64;
  uint32_t max_ops = 1024;  // In a call, or in a plan.
  // The rest hold for each connection.
  uint32_t max_regions = 4096;
  uint32_t max_leases = 65536;
  uint32_t max_plans = 128;
  uint32_t max_queued = 1024;
};

// Covers every preset's default limits.
inline constexpr uint32_t kDefaultWorkspaceMib = 4096;

constexpr uint64_t MiB(uint64_t count) { return count << 20; }

}  // namespace attnprep::service

#endif  // ATTNPREP_SERVICE_OPTIONS_H_
