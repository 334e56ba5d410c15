// Runs clients against one service, kills them at random moments, and checks that nothing leaks.
#include <cuda_runtime_api.h>
#include <unistd.h>

#include <atomic>
#include <csignal>
#include <cstdlib>
#include <filesystem>
#include <fstream>
#include <map>
#include <random>
#include <thread>

#include "absl/flags/flag.h"
#include "absl/flags/parse.h"
#include "absl/log/check.h"
#include "absl/strings/match.h"
#include "absl/strings/str_format.h"
#include "bench/report.h"
#include "bench/scrape.h"
#include "client/cpp/local_service.h"
#include "client/cpp/sequences.h"
#include "runtime/shared_memory.h"
#include "tests/service/fixture.h"
#include "tests/soak/worker.h"

ABSL_FLAG(std::string, binary, "bazel-bin/cli/attnprep", "The service's program.");
ABSL_FLAG(std::string, device, "cpu", "cpu or cuda. Never run it under MPS.");
ABSL_FLAG(int, clients, 16, "Clients at a time.");
ABSL_FLAG(int64_t, operations, 1'000'000, "Go on until the service has run this many.");
ABSL_FLAG(int, kills, 200, "And until this many clients have been killed.");
ABSL_FLAG(absl::Duration, lifetime, absl::Seconds(3), "A kill is due within this of attaching.");
ABSL_FLAG(absl::Duration, time_limit, absl::Minutes(10), "Stop then in any case, with status 3.");
ABSL_FLAG(absl::Duration, reclaim_limit, absl::Seconds(1), "For a dead client's memory.");
ABSL_FLAG(uint64_t, seed, 1, "For the inputs and the moments of the kills.");
ABSL_FLAG(int, worker, -1, "Internal: be this client.");
ABSL_FLAG(std::string, address, "", "Internal: a client's service.");
ABSL_FLAG(uint64_t, digest, 0, "Internal: what a client's sequences must hold.");

namespace attnprep::soak {
namespace {

using test::Must;

constexpr std::string_view kImported = R"(attnprep_memory_bytes{use="imported"})";

constexpr char kHeap[] = "heap in use, MiB";
constexpr char kGpu[] = "GPU memory in use, MiB";
constexpr char kResident[] = "resident, MiB";
// What these may grow by. The first is about 25 bytes a call, or 5 KB a kill. The last includes
// free memory that malloc keeps for each thread.
constexpr std::pair<const char*, double> kSlack[] = {{kHeap, 1}, {kGpu, 4}, {kResident, 32}};

using Figures = std::map<std::string, double>;

class Soak {
 public:
  Soak()
      : service_(Must(LocalService::Start(
            absl::GetFlag(FLAGS_binary),
            {"--device=" + absl::GetFlag(FLAGS_device), "--workspace_mib=256"}))),
        client_(Must(Client::Connect({.address = service_->address(), .name = "supervisor"}))),
        status_(client_->channel(), ""),
        digest_(SetUp(client_, absl::GetFlag(FLAGS_clients))) {
    CHECK(!client_->server().device().mps()) << "killing an MPS client can hang the GPU";
    CHECK_OK(client_->Flush());
  }

  int Run() {
    absl::SleepFor(absl::Milliseconds(500));  // Until the set-up's leases are back.
    const Figures before = Held();
    const Figures cold = Pooled();
    const int64_t operations = absl::GetFlag(FLAGS_operations);
    bool finished = Round(operations / 10, /*kills=*/0);
    Settle(before);
    const Figures warm = Pooled();
    finished = Round(operations, absl::GetFlag(FLAGS_kills)) && finished;
    absl::PrintF(
        "Every result was right. %.0f steps of plans; of sequences, %.0f committed and "
        "%.0f cut short.\n",
        Metric("attnprep_plan_steps_total"),
        Metric(R"(attnprep_sequence_steps_total{outcome="committed"})"),
        Metric(R"(attnprep_sequence_steps_total{outcome="failed"})"));

    bool good = ReportReclaims();
    const Figures after = Settle(before);
    for (const auto& [name, value] : before) {
      absl::PrintF("  %-32s %12.0f -> %.0f\n", name, value, after.at(name));
    }
    good = good && after == before;
    const Figures end = Pooled();
    for (const auto& [name, value] : end) {
      absl::PrintF("  %-32s %12.2f -> %.2f when warm -> %.2f\n", name, cold.at(name), warm.at(name),
                   value);
    }
    // ASan has a heap of its own, which holds on to freed memory. There a leak changes the status.
    if (end.at(kHeap) > 0) {
      for (const auto& [name, slack] : kSlack) good = good && end.at(name) <= warm.at(name) + slack;
    }
    CHECK_EQ(service_->process().Stop(), 0) << "the service did not stop cleanly";
    runtime::SharedMemory::RemoveOrphans();
    absl::PrintF("%s\n", !good ? "FAILED" : finished ? "PASSED" : "STOPPED at the time limit");
    return !good ? 1 : finished ? 0 : 3;
  }

 private:
  // Starts all clients, and ends them when both numbers are reached. False if time ran out first.
  bool Round(int64_t operations, int kills) {
    const absl::Time start = absl::Now();
    const double earlier = Operations();
    wanted_kills_ = kills;
    stop_ = false;
    std::vector<std::thread> keepers;
    keepers.reserve(absl::GetFlag(FLAGS_clients));
    for (int i = 0; i < absl::GetFlag(FLAGS_clients); ++i) {
      keepers.emplace_back([=, this] { Keep(i); });
    }
    const auto complete = [&] { return Operations() - earlier >= operations && kills_ >= kills; };
    while (!complete() && absl::Now() < deadline_) absl::SleepFor(absl::Milliseconds(100));
    stop_ = true;
    absl::PrintF("%s: %d clients, %.0f operations, %d kills in %.1f s\n",
                 client_->server().device().name(), keepers.size(), Operations() - earlier,
                 kills_.load(), absl::ToDoubleSeconds(absl::Now() - start));
    std::fflush(stdout);
    for (std::thread& keeper : keepers) keeper.join();
    return complete();
  }

  // Gives the service some time to come back to `wanted`.
  Figures Settle(const Figures& wanted) const {
    Figures held;
    for (int i = 0; i < 100 && (held = Held()) != wanted; ++i) {
      absl::SleepFor(absl::Milliseconds(100));
    }
    return held;
  }

  double Metric(std::string_view series) const {
    return Must(bench::ScrapeMetric(*service_, series));
  }
  double Operations() const { return Metric("attnprep_operations_total"); }
  std::string Proc(std::string_view name) const {
    return absl::StrCat("/proc/", service_->process().pid(), "/", name);
  }

  // All that must return to where it began.
  Figures Held() const {
    Figures figures;
    const std::filesystem::directory_iterator descriptors(Proc("fd"));
    figures["descriptors"] = std::distance(begin(descriptors), end(descriptors));
    std::ifstream maps(Proc("maps"));
    for (std::string line; std::getline(maps, line);) {
      figures["shared mappings"] += absl::StrContains(line, "/dev/shm/attnprep");
    }
    for (const char* series :
         {"connections", "regions", "leases", "plans", "queued_work", "workspace_used_bytes",
          "sequences", R"(memory_bytes{use="imported"})", R"(memory_bytes{use="region"})",
          R"(memory_bytes{use="cache"})"}) {
      figures[series] = Metric(absl::StrCat("attnprep_", series));
    }
    const v1::GetStatusResponse status = Must(status_.GetStatus());
    for (const v1::CacheStatus& cache : status.caches()) {
      for (const v1::PoolStatus& pool : cache.pools()) figures["pages"] += pool.used_pages();
    }
    return figures;
  }

  // In MiB. gRPC, malloc and the CUDA driver keep what the busiest moment needed, so these are
  // compared from the end of a first, short round.
  Figures Pooled() const {
    std::ifstream status(Proc("status"));
    std::string word;
    while (status >> word && word != "RssAnon:") {
    }
    double resident_kib = 0;
    status >> resident_kib;
    size_t free = 0;
    size_t total = 0;
    if (client_->server().device().kind() == v1::DEVICE_KIND_CUDA) {
      CHECK_EQ(cudaMemGetInfo(&free, &total), cudaSuccess);
    }
    return {{kHeap, Metric("attnprep_heap_bytes") / (1 << 20)},
            {kGpu, (total - free) >> 20},
            {kResident, resident_kib / 1024}};
  }

  // Keeps one client running.
  void Keep(int worker) {
    std::mt19937_64 random(absl::GetFlag(FLAGS_seed) * 1000 + worker);
    std::uniform_real_distribution<double> share;
    const auto spawn = [&] {
      return Must(ChildProcess::Start(
          {std::filesystem::read_symlink("/proc/self/exe"), absl::StrCat("--worker=", worker),
           "--address=" + service_->address(), absl::StrCat("--seed=", random()),
           absl::StrCat("--digest=", digest_)}));
    };
    while (true) {
      const absl::Time start = absl::Now();
      const auto child = spawn();
      Must(child->ReadLine());
      ++attached_;
      const absl::Duration attaching = std::min(absl::Now() - start, absl::Seconds(1));
      absl::SleepFor(absl::GetFlag(FLAGS_lifetime) * share(random));
      {
        const absl::MutexLock lock(kill_mutex_);
        if (WantsKills()) {
          --attached_;
          Kill(*child, worker);
          if (!WantsKills() || random() % 8 != 0) continue;
          const auto newborn = spawn();
          absl::SleepFor(attaching * share(random));
          Kill(*newborn, worker);
          continue;
        }
      }
      while (!stop_) absl::SleepFor(absl::Milliseconds(20));
      --attached_;
      CHECK_EQ(child->Stop(), 0) << WorkerName(worker) << " failed";
      return;
    }
  }

  bool WantsKills() const { return !stop_ && kills_ < wanted_kills_; }

  // Returns once the service has closed the client's connection and unmapped its memory.
  void Kill(ChildProcess& child, int worker) {
    const absl::Time signalled = absl::Now();
    CHECK_EQ(child.Stop(SIGKILL), SIGKILL) << WorkerName(worker) << " failed";
    const absl::Time dead = absl::Now();
    while (true) {
      const v1::GetStatusResponse status = Must(status_.GetStatus());
      if (std::ranges::count(status.connections(), WorkerName(worker),
                             &v1::ConnectionStatus::client_name) == 0 &&
          Metric(kImported) <= attached_ * kImportedBytes) {
        break;
      }
      CHECK_LT(absl::Now() - dead, absl::Minutes(1)) << "a dead client's memory stays mapped";
      absl::SleepFor(absl::Milliseconds(5));
    }
    dying_ms_.push_back(absl::ToDoubleMilliseconds(dead - signalled));
    reclaim_ms_.push_back(absl::ToDoubleMilliseconds(absl::Now() - dead));
    ++kills_;
  }

  bool ReportReclaims() const {
    if (reclaim_ms_.empty()) return true;
    const double longest = bench::Quantile(reclaim_ms_, 1);
    absl::PrintF("A killed client ended in a median %.0f ms, at most %.0f.\n",
                 bench::Quantile(dying_ms_, 0.5), bench::Quantile(dying_ms_, 1));
    absl::PrintF("Its memory was free a median %.0f ms later, at most %.0f.\n",
                 bench::Quantile(reclaim_ms_, 0.5), longest);
    return absl::Milliseconds(longest) <= absl::GetFlag(FLAGS_reclaim_limit);
  }

  const std::unique_ptr<LocalService> service_;
  const std::shared_ptr<Client> client_;
  const Sequences status_;
  const uint64_t digest_;
  const absl::Time deadline_ = absl::Now() + absl::GetFlag(FLAGS_time_limit);
  int wanted_kills_ = 0;
  std::atomic<bool> stop_ = false;
  std::atomic<int> attached_ = 0;  // Living clients that are known to have registered memory.
  std::atomic<int> kills_ = 0;
  absl::Mutex kill_mutex_;  // Kills come one at a time, so that each can be timed.
  std::vector<double> dying_ms_;
  std::vector<double> reclaim_ms_;
};

}  // namespace
}  // namespace attnprep::soak

int main(int argc, char** argv) {
  absl::ParseCommandLine(argc, argv);
  // For the service. What is free in a thread's cache would count as in use.
  setenv("GLIBC_TUNABLES", "glibc.malloc.tcache_count=0", /*replace=*/1);
  if (absl::GetFlag(FLAGS_worker) < 0) return attnprep::soak::Soak().Run();
  attnprep::soak::Work(absl::GetFlag(FLAGS_address), absl::GetFlag(FLAGS_worker),
                       absl::GetFlag(FLAGS_seed), absl::GetFlag(FLAGS_digest));
}
