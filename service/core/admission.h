#ifndef ATTNPREP_SERVICE_CORE_ADMISSION_H_
#define ATTNPREP_SERVICE_CORE_ADMISSION_H_

#include <algorithm>
#include <array>
#include <atomic>
#include <cstdint>
#include <numeric>
#include <string_view>

#include "absl/status/status.h"
#include "absl/strings/str_format.h"

namespace attnprep::service {

// Decides which RPCs may start: none past a limit, and fewer as the service stops. Thread-safe.
class Admission {
 public:
  enum class Phase : uint8_t {
    kOpen,
    kFinishingSteps,  // Nothing new begins, but steps that are scheduled can be run and committed.
    kClosed,
  };

  explicit Admission(uint32_t limit) : limit_(limit) {}

  void set_phase(Phase phase) { phase_ = phase; }
  // As kFinishingSteps, but an operator can take it back.
  void set_drained(bool drained) { drained_ = drained; }
  bool drained() const { return drained_; }
  bool open() const { return phase_ == Phase::kOpen && !drained_; }

  absl::Status Check(std::string_view method) const {
    static constexpr std::string_view kBeginnings[] = {
        "GetServerInfo", "Connect", "CreateCache", "CreatePlan",    "CreateSequence", "Fork",
        "Append",        "Import",  "ImportFrom",  "OpenDirectory", "WatchDirectory"};
    const Phase phase = phase_;
    if (open() || method == "Release" ||
        (phase != Phase::kClosed && std::ranges::count(kBeginnings, method) == 0)) {
      return absl::OkStatus();
    }
    return absl::UnavailableError(
        phase == Phase::kOpen
            ? "the service is drained, and takes no new work until `attnprep drain --resume`"
            : "the service is stopping and takes no new work");
  }

  // Call Leave afterwards, whatever it returns. The limit does not hold for one that is `exempt`.
  absl::Status Enter(std::string_view method, bool exempt) {
    // Probes must get through, or a busy service would be restarted.
    if (++running_[KindOf(method)] > limit_ && !exempt && method != "GetServerInfo" &&
        method != "GetDrained") {
      return absl::ResourceExhaustedError(absl::StrFormat(
          "%d such RPCs are in progress, the most that --max_rpcs allows; try again", limit_));
    }
    return Check(method);
  }
  void Leave(std::string_view method) { --running_[KindOf(method)]; }
  uint32_t running() const { return std::accumulate(running_.begin(), running_.end(), 0U); }

 private:
  // By what an RPC may wait for. Each kind has the whole limit, so that those which wait never keep
  // out the one that they wait for.
  enum Kind : uint8_t { kNothing, kWork, kStep, kLayer, kStream, kChange, kKinds };

  static Kind KindOf(std::string_view method) {
    static constexpr std::pair<std::string_view, Kind> kWaiting[] = {{"Run", kWork},
                                                                     {"WriteTensor", kWork},
                                                                     {"ReadTensor", kWork},
                                                                     {"UnregisterRegions", kWork},
                                                                     {"Commit", kStep},
                                                                     {"WaitLayer", kLayer},
                                                                     {"Export", kStream},
                                                                     {"Import", kStream},
                                                                     {"WatchDirectory", kChange}};
    const auto* found =
        std::ranges::find(kWaiting, method, [](const auto& pair) { return pair.first; });
    return found != std::end(kWaiting) ? found->second : kNothing;
  }

  const uint32_t limit_;
  std::atomic<Phase> phase_ = Phase::kOpen;
  std::atomic<bool> drained_ = false;
  std::array<std::atomic<uint32_t>, kKinds> running_ = {};
};

}  // namespace attnprep::service

#endif  // ATTNPREP_SERVICE_CORE_ADMISSION_H_
