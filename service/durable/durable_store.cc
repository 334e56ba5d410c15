#include "service/durable/durable_store.h"

#include <fcntl.h>
#include <sys/eventfd.h>

#include <cerrno>
#include <random>
#include <set>
#include <utility>

#include "absl/status/status_macros.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "runtime/unnamed_memory.h"

namespace attnprep::service {
namespace {

constexpr std::string_view kSlabPart = "slab";
constexpr std::string_view kRecordsPart = "records";
constexpr std::string_view kDirectoryPart = "directory";

// The first word of the records. Raise it with any change that another release would misread,
// such as one to the calls that TableJournal repeats.
constexpr uint64_t kRecordsVersion = 1;
// The journals follow it. Pages are taken as they are touched, so the sizes cost only addresses.
constexpr uint64_t kJournalBytes = uint64_t{2} << 30;
constexpr int kJournals = static_cast<int>(KeptCache::Section::kSequences) + 1;
constexpr uint64_t kRecordsBytes = sizeof(kRecordsVersion) + kJournals * kJournalBytes;

absl::StatusOr<std::shared_ptr<const Descriptor>> Duplicate(int fd) {
  Descriptor copy(fcntl(fd, F_DUPFD_CLOEXEC, 0));
  if (!copy.valid()) return absl::ErrnoToStatus(errno, "cannot duplicate a descriptor");
  return std::make_shared<Descriptor>(std::move(copy));
}

}  // namespace

KeptCache::KeptCache(DurableStore& store, std::string prefix,
                     std::shared_ptr<const Descriptor> slab,
                     std::shared_ptr<const Descriptor> records)
    : store_(store),
      prefix_(std::move(prefix)),
      name_(prefix_.substr(0, prefix_.find(':'))),
      slab_(std::move(slab)),
      records_(std::move(records)) {
  if (slab_ != nullptr) store_.for_clients_->Put(slab_name(), slab_);
}

KeptCache::~KeptCache() { store_.for_clients_->Drop(slab_name()); }

std::string KeptCache::slab_name() const { return absl::StrCat(prefix_, kSlabPart); }

absl::Status KeptCache::MapJournals(bool fresh) {
  uint64_t version = kRecordsVersion;
  if ((fresh ? pwrite(records_->get(), &version, sizeof(version), 0)
             : pread(records_->get(), &version, sizeof(version), 0)) != sizeof(version)) {
    return absl::DataLossError("its records cannot be reached");
  }
  if (version != kRecordsVersion) {
    return absl::FailedPreconditionError(absl::StrFormat(
        "its records have version %d, but this release has %d", version, kRecordsVersion));
  }
  ABSL_ASSIGN_OR_RETURN(mapping_, runtime::MapUnnamedMemory(records_->get(), kRecordsBytes));
  for (int i = 0; i < kJournals; ++i) {
    journals_.emplace_back(
        mapping_->bytes().subspan(sizeof(version) + i * kJournalBytes, kJournalBytes),
        store_.hook_);
  }
  return absl::OkStatus();
}

void KeptCache::Keep(std::string_view part, std::shared_ptr<const Descriptor> descriptor) {
  store_.link_->Set(absl::StrCat(prefix_, part), std::move(descriptor));
  if (store_.hook_) store_.hook_();
}

void KeptCache::Publish() {
  Keep(kSlabPart, slab_);
  Keep(kRecordsPart, records_);
}

void KeptCache::KeepDirectory(Descriptor lock) {
  Keep(kDirectoryPart, std::make_shared<Descriptor>(std::move(lock)));
  if (deleted_) Keep(kDirectoryPart, nullptr);
}

void KeptCache::Delete() {
  deleted_ = true;
  if (problem_.ok()) journal(Section::kCache).Clear();
  for (const std::string_view part : {kRecordsPart, kSlabPart, kDirectoryPart}) Keep(part, nullptr);
}

absl::StatusOr<std::unique_ptr<DurableStore>> DurableStore::Open(Settings settings, Caches& found) {
  std::unique_ptr<DurableStore> store(new DurableStore(std::move(settings.hook)));
  NamedDescriptors held;
  ABSL_ASSIGN_OR_RETURN(store->link_, KeeperLink::Open(settings.keeper_path, held));
  ABSL_ASSIGN_OR_RETURN(
      store->for_clients_,
      Keeper::Listen(settings.client_path, {.claimable = false, .group = settings.group}));
  store->stop_ = Descriptor(eventfd(0, EFD_CLOEXEC));
  if (!store->stop_.valid()) return absl::ErrnoToStatus(errno, "eventfd");
  store->server_ = std::thread([&self = *store] { self.for_clients_->Serve(self.stop_.get()); });

  std::set<std::string> prefixes;
  for (const auto& [name, descriptor] : held) prefixes.insert(name.substr(0, name.rfind(':') + 1));
  for (const std::string& prefix : prefixes) {
    std::shared_ptr<KeptCache> cache(new KeptCache(*store, prefix,
                                                   held[absl::StrCat(prefix, kSlabPart)],
                                                   held[absl::StrCat(prefix, kRecordsPart)]));
    const bool whole = cache->slab_ != nullptr && cache->records_ != nullptr;
    cache->problem_ = whole ? cache->MapJournals(/*fresh=*/false) : absl::NotFoundError("a part");
    bool gone = !whole;
    if (cache->problem_.ok()) {
      const auto description = cache->journal(KeptCache::Section::kCache).Read();
      gone = description.ok() && description->empty();
    }
    if (gone) {
      cache->Delete();
    } else {
      found.push_back(std::move(cache));
    }
  }
  return store;
}

DurableStore::~DurableStore() {
  if (!server_.joinable()) return;
  eventfd_write(stop_.get(), 1);
  server_.join();
}

absl::StatusOr<std::shared_ptr<KeptCache>> DurableStore::Add(const std::string& name, int slab) {
  ABSL_ASSIGN_OR_RETURN(auto own_slab, Duplicate(slab));
  ABSL_ASSIGN_OR_RETURN(const auto memory, runtime::CreateUnnamedMemory(kRecordsBytes));
  ABSL_ASSIGN_OR_RETURN(auto records, Duplicate(memory->descriptor()));
  std::random_device random;
  std::shared_ptr<KeptCache> cache(
      new KeptCache(*this, absl::StrFormat("%s:%08x%08x:", name, random(), random()),
                    std::move(own_slab), std::move(records)));
  ABSL_RETURN_IF_ERROR(cache->MapJournals(/*fresh=*/true));
  return cache;
}

}  // namespace attnprep::service
