// What outlives a service: for each cache its slab and its journals, which a keeper holds.
#ifndef ATTNPREP_SERVICE_DURABLE_DURABLE_STORE_H_
#define ATTNPREP_SERVICE_DURABLE_DURABLE_STORE_H_

#include <atomic>
#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <thread>
#include <vector>

#include "absl/status/statusor.h"
#include "runtime/device.h"
#include "service/durable/journal.h"
#include "service/durable/keeper_link.h"
#include "service/keeper/keeper.h"

namespace attnprep::service {

class DurableStore;

// One cache's share. The keeper knows its parts as "CACHE:ID:PART". All that changes is in the
// journals, so a keeper that has missed a message can lose a cache, but never revive a stale one.
//
// Thread-safe, but each journal has one user. Destroying it leaves the keeper's parts alone.
class KeptCache {
 public:
  enum class Section : uint8_t { kCache, kPrefixes, kWeights, kSequences };

  KeptCache(const KeptCache&) = delete;
  KeptCache& operator=(const KeptCache&) = delete;
  ~KeptCache();

  const std::string& name() const { return name_; }
  // Why its journals cannot be used. Then it can only be deleted.
  const absl::Status& problem() const { return problem_; }
  int slab() const { return slab_->get(); }
  // What a client asks for, to get that descriptor. No other cache ever has the same.
  std::string slab_name() const;
  Journal& journal(Section section) { return journals_[static_cast<int>(section)]; }

  // From now on the next service will find it.
  void Publish();
  // Has the keeper hold the lock on the prefix directory's file, in place of any earlier one.
  void KeepDirectory(Descriptor lock);
  // No later service will find it. It stays usable here.
  void Delete();
  bool deleted() const { return deleted_; }

 private:
  friend class DurableStore;

  KeptCache(DurableStore& store, std::string prefix, std::shared_ptr<const Descriptor> slab,
            std::shared_ptr<const Descriptor> records);
  absl::Status MapJournals(bool fresh);
  void Keep(std::string_view part, std::shared_ptr<const Descriptor> descriptor);

  DurableStore& store_;
  const std::string prefix_;  // "CACHE:ID:".
  const std::string name_;
  const std::shared_ptr<const Descriptor> slab_;
  const std::shared_ptr<const Descriptor> records_;
  std::unique_ptr<runtime::Memory> mapping_;  // Of records_.
  std::vector<Journal> journals_;
  absl::Status problem_;
  std::atomic<bool> deleted_ = false;
};

// Thread-safe. It must outlive its caches.
class DurableStore {
 public:
  struct Settings {
    std::string keeper_path;
    std::string client_path;  // Where clients fetch the slabs' descriptors.
    std::optional<gid_t> group;
    WriteHook hook;
  };
  using Caches = std::vector<std::shared_ptr<KeptCache>>;

  // Adds the caches that earlier services left to `found`, and frees what they were making or
  // deleting when they died. UNAVAILABLE as KeeperLink::Open.
  static absl::StatusOr<std::unique_ptr<DurableStore>> Open(Settings settings, Caches& found);
  ~DurableStore();

  // With empty journals. Clients can fetch `slab` at once, but it is kept only after Publish.
  absl::StatusOr<std::shared_ptr<KeptCache>> Add(const std::string& name, int slab);
  bool keeper_connected() const { return link_->connected(); }

 private:
  friend class KeptCache;

  explicit DurableStore(WriteHook hook) : hook_(std::move(hook)) {}

  const WriteHook hook_;
  std::unique_ptr<KeeperLink> link_;
  std::unique_ptr<Keeper> for_clients_;  // So that they need not reach the keeper, or it be alive.
  Descriptor stop_;
  std::thread server_;
};

}  // namespace attnprep::service

#endif  // ATTNPREP_SERVICE_DURABLE_DURABLE_STORE_H_
