// Runs operations in the client's own process. attnprep.h is the C interface to this.
#ifndef ATTNPREP_CLIENT_INPROCESS_SESSION_H_
#define ATTNPREP_CLIENT_INPROCESS_SESSION_H_

#include <cstddef>
#include <cstdint>
#include <memory>
#include <span>
#include <vector>

#include "absl/container/flat_hash_map.h"
#include "absl/status/statusor.h"
#include "absl/synchronization/mutex.h"
#include "attnprep/v1/cache.pb.h"
#include "attnprep/v1/plans.pb.h"
#include "client/inprocess/attnprep.h"
#include "runtime/device.h"
#include "runtime/ops/bound_views.h"

namespace attnprep::inprocess {

using Regions = std::span<const attnprep_region>;

// Checked operations. It points into memory that it does not own.
struct Program {
  kernels::Program code;  // Null if it was given too little scratch.
  kernels::Context context;
  std::vector<v1::Output> outputs;  // Those in the scratch.
  uint64_t scratch_bytes = 0;
};

// The caches that a process has mapped. Thread-safe.
class Session {
 public:
  static absl::StatusOr<std::unique_ptr<Session>> Open(const v1::DeviceInfo& device);

  runtime::Device& device() const { return *device_; }

  absl::StatusOr<std::byte*> Map(std::string_view address, const v1::Cache& cache);
  void Unmap(const void* slab);

  absl::Status Attach(const v1::Cache& cache, std::byte* slab);
  void Detach(uint64_t id);

  absl::StatusOr<Program> Compile(const v1::Stage& stage, Regions regions,
                                  std::span<std::byte> scratch) const;
  // For a stage of a plan, in the parts of the workspace that the service set aside.
  absl::StatusOr<Program> Compile(const v1::Stage& stage, Regions regions,
                                  const v1::PlannedStage& planned,
                                  std::span<std::byte> workspace) const;

  absl::Status Launch(const Program& program, CUstream_st* stream) const;

 private:
  class Binder;
  struct Attached {
    std::span<std::byte> slab;
    kernels::Counters* counters;
    std::unique_ptr<v1::CacheLayout> layout;
    runtime::BoundViews views;
  };

  Session() = default;

  std::unique_ptr<runtime::Device> device_;
  std::unique_ptr<runtime::Memory> own_counters_;  // For programs that touch no cache.
  mutable absl::Mutex mutex_;
  absl::flat_hash_map<uint64_t, Attached> caches_ ABSL_GUARDED_BY(mutex_);
  absl::flat_hash_map<const void*, std::unique_ptr<runtime::Memory>> mapped_
      ABSL_GUARDED_BY(mutex_);
};

// Refuses what another release of attnprep has laid out.
absl::Status CheckLayoutVersion(uint32_t version, std::string_view what);

}  // namespace attnprep::inprocess

#endif  // ATTNPREP_CLIENT_INPROCESS_SESSION_H_
