// Keeps a cache's sequences from going on under other weights than those that made them.
#ifndef ATTNPREP_SERVICE_SEQUENCES_WEIGHTS_RECORD_H_
#define ATTNPREP_SERVICE_SEQUENCES_WEIGHTS_RECORD_H_

#include <cstddef>
#include <cstdint>
#include <map>
#include <memory>
#include <span>
#include <string>
#include <string_view>

#include "absl/status/statusor.h"
#include "absl/synchronization/mutex.h"
#include "attnprep/v1/transfer.pb.h"
#include "runtime/device.h"
#include "service/cache/cache.h"
#include "service/sequences/managed_cache.h"

namespace attnprep::service {

// The bytes of weights, by the names that StoredWeightName gives.
using WeightValues = std::map<std::string, std::string>;

// A weight's name in exports and snapshots, which also tells the order of its elements.
std::string StoredWeightName(const v1::ModelSpec& spec, const v1::Layer& layer,
                             std::string_view weight);
// Leaves out the weights that were never set.
v1::WeightsIdentity IdentityOf(const WeightValues& values);

// All tokens of a cache were made by the same weights, and this remembers which. Clients can write
// weights through their mappings, so it reads them again whenever an engine may have changed: from
// an opening of the cache or a Doubt until the next commit. Other steps cost it nothing.
//
// Thread-safe. Its methods need the cache to be alive; its destructor does not.
class WeightsRecord {
 public:
  // While one lives, the cache counts as holding tokens.
  using Admission = std::shared_ptr<const bool>;

  // `stream` never waits for a client.
  // `managed` is null unless the cache is.
  WeightsRecord(const Cache& cache, runtime::Stream& stream, ManagedCache* managed);

  // Takes over what an earlier service knew of a durable cache. DATA_LOSS if that is damaged.
  absl::Status Adopt();

  // As DeclareWeights.
  absl::Status Declare(const std::string& id, bool keep_sequences);
  // Before `data` is copied to `to` in the slab.
  absl::Status CheckWrite(std::span<const std::byte> to, std::string_view data);
  void Doubt();

  // Before a step is scheduled, and before it is committed.
  absl::Status Check();
  // After a commit. What it finds, the next Check reports.
  void Committed();

  // What made the cache's tokens. Without any, what would.
  absl::StatusOr<v1::WeightsIdentity> Identity();
  // Before rows that `made_by` made enter the cache.
  absl::StatusOr<Admission> Admit(const v1::WeightsIdentity& made_by);

  // The weights that are set.
  absl::StatusOr<WeightValues> Read() const;
  // Sets those of `values` that the cache has unset, and that `made_by` does not contradict.
  absl::Status Restore(const WeightValues& values, const v1::WeightsIdentity& made_by);

 private:
  bool Holds() const ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  // Writes the record into a durable cache's journal, if it has changed.
  void Keep() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  // Brings the record up to date with the slab, or says how they conflict.
  absl::Status Refresh() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  // Refuses weights that conflict with the record, unless only cached prefixes are of that. Those
  // then go, with the record.
  absl::Status Allow(const v1::WeightsIdentity& weights) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);

  const Cache& cache_;
  runtime::Stream& stream_;
  ManagedCache* const managed_;
  std::map<std::string, std::span<std::byte>> places_;  // By stored name.

  absl::Mutex mutex_;
  std::string declared_ ABSL_GUARDED_BY(mutex_);
  v1::WeightsIdentity record_ ABSL_GUARDED_BY(mutex_);
  bool binding_ ABSL_GUARDED_BY(mutex_) = false;  // Tokens have been made under the record.
  bool trusted_ ABSL_GUARDED_BY(mutex_) = false;  // The slab need not be read again.
  std::string kept_ ABSL_GUARDED_BY(mutex_);      // What the journal has.
  uint64_t times_opened_ ABSL_GUARDED_BY(mutex_) = 0;
  std::weak_ptr<const bool> admitted_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace attnprep::service

#endif  // ATTNPREP_SERVICE_SEQUENCES_WEIGHTS_RECORD_H_
