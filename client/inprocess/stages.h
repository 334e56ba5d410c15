#ifndef ATTNPREP_CLIENT_INPROCESS_STAGES_H_
#define ATTNPREP_CLIENT_INPROCESS_STAGES_H_

#include <cstdint>
#include <memory>
#include <optional>
#include <span>
#include <thread>
#include <vector>

#include "absl/status/statusor.h"
#include "absl/synchronization/notification.h"
#include "client/inprocess/session.h"
#include "runtime/handshake.h"

namespace attnprep::inprocess {

// The client's side of a plan. attnprep.h describes the methods. Thread-safe.
class Stages {
 public:
  // `session` must outlive the result.
  static absl::StatusOr<std::unique_ptr<Stages>> Create(const Session& session,
                                                        const v1::CreatePlanRequest& request,
                                                        const v1::Plan& plan,
                                                        std::span<std::byte> workspace,
                                                        Regions regions);
  ~Stages();

  absl::Status Signal(uint32_t stage, CUstream_st* stream) const;
  absl::Status Wait(uint32_t stage, CUstream_st* stream) const;
  absl::Status Run(uint32_t stage, CUstream_st* stream) const;
  absl::Status status() const;
  const Session& session() const { return session_; }
  void Reset();

 private:
  explicit Stages(const Session& session) : session_(session) {}
  absl::Status MapWords(const v1::Plan& plan, std::span<std::byte> workspace);
  absl::Status Enqueue(uint32_t stage, CUstream_st* stream, bool signal, bool wait) const;
  absl::Status RunHandshake(uint32_t stage, runtime::Stream& stream, bool signal, bool wait) const;
  // Releases the waits of a stream that has no timeout of its own.
  void Watch();

  const Session& session_;
  absl::Duration timeout_;
  uint64_t serial_ = 0;
  std::vector<std::optional<Program>> local_;  // By stage. Empty for one that the service runs.
  runtime::PlanWords* plan_words_ = nullptr;
  runtime::StageWords* stage_words_ = nullptr;
  runtime::ClientWords* client_words_ = nullptr;
  std::unique_ptr<runtime::Memory> client_memory_;
  std::unique_ptr<runtime::Memory> shared_;  // The stages' words, if they are in host memory.
  std::unique_ptr<runtime::Memory> pin_;
  absl::Notification stopping_;
  std::thread watcher_;
};

}  // namespace attnprep::inprocess

#endif  // ATTNPREP_CLIENT_INPROCESS_STAGES_H_
