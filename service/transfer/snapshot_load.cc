#include "service/transfer/snapshot_load.h"

#include <algorithm>
#include <fstream>
#include <map>
#include <utility>
#include <vector>

#include "absl/container/flat_hash_map.h"
#include "absl/crc/crc32c.h"
#include "absl/hash/hash.h"
#include "absl/log/log.h"
#include "absl/status/status_macros.h"
#include "absl/strings/str_cat.h"
#include "base/round.h"
#include "base/text.h"
#include "service/cache/differences.h"
#include "service/model/config.h"
#include "service/model/model.h"
#include "service/transfer/export_format.h"
#include "service/transfer/snapshot_files.h"
#include "service/transfer/transfer.h"

namespace attnprep::service {
namespace {

namespace files = snapshot_files;
namespace fs = std::filesystem;
using PageSet = SequenceTable::PageSet;

absl::Status ImportFile(const files::Extent& from,
                        absl::StatusOr<std::unique_ptr<Importer>> importer) {
  ABSL_RETURN_IF_ERROR(importer.status());
  absl::Status status =
      files::Read(from, [&](std::string_view piece) { return (*importer)->Write(piece); });
  if (status.ok()) status = (*importer)->Finish().status();
  return Prefixed(Quoted(from.path.native()) + ": ", status);
}

// Restores the weights, and returns what made the snapshot's rows.
absl::StatusOr<v1::WeightsIdentity> LoadWeights(const SequenceStore::Handle& handle,
                                                const Snapshot& snapshot) {
  v1::Cache saved;
  ABSL_RETURN_IF_ERROR(files::ReadMessage({snapshot.path() / files::kWeightsFile}, saved));
  const v1::Model& model = *handle.cache->model();
  const std::string differences =
      Differences(StoredPart(saved.info().model().config()), StoredPart(model.config()));
  if (!differences.empty()) {
    return absl::FailedPreconditionError(
        absl::StrCat("the cache is now of another model. From the snapshot to it:\n", differences));
  }
  WeightValues values;
  for (const v1::Layer& layer : model.layers()) {
    for (const std::string& weight : layer.weights()) {
      const std::string name = StoredWeightName(snapshot.request().model(), layer, weight);
      const auto it =
          saved.tensors().find(snapshot.version() == 1 ? LayerName(layer, weight) : name);
      if (it != saved.tensors().end()) values[name] = it->second.data();
    }
  }
  v1::WeightsIdentity made_by =
      snapshot.version() == 1 ? IdentityOf(values) : snapshot.index().weights();
  ABSL_RETURN_IF_ERROR(handle.state->weights.Restore(values, made_by));
  return made_by;
}

// Makes sequences of segments, each of which it reads once.
class SegmentLoader {
 public:
  SegmentLoader(TransferStore& store, const SequenceStore::Handle& handle, const Snapshot& snapshot)
      : store_(store), handle_(handle), managed_(*handle.managed()), snapshot_(snapshot) {
    Pools::Counts pages = {};
    for (const v1::SnapshotSegment& segment : snapshot.index().segments()) {
      for (int p = 0; p < std::min(segment.pools_size(), handle.cache->model()->pools_size());
           ++p) {
        pages[p] += segment.pools(p).indices_size();
      }
    }
    managed_.WithTable([&](SequenceTable& table) { table.Expect(pages); });
  }
  ~SegmentLoader() {
    for (const auto& [number, pages] : loaded_) Drop(pages);
  }

  absl::Status Load(const Snapshot::Sequence& sequence) {
    std::vector<uint32_t> fresh;
    for (const uint32_t segment : sequence.segments) {
      if (!loaded_.contains(segment)) fresh.push_back(segment);
    }
    absl::Status status = Assemble(sequence, fresh);
    for (const uint32_t segment : fresh) {
      // The sequences that follow may need the room.
      if (status.ok() || !loaded_.contains(segment)) continue;
      Drop(loaded_.extract(segment).mapped());
    }
    return status;
  }

 private:
  void Drop(const PageSet& pages) {
    managed_.WithTable([&](SequenceTable& table) { table.Drop(pages); });
  }

  absl::Status ReadSegment(uint32_t number) {
    PageSet pages;
    for (const v1::SnapshotPages& pool :
         snapshot_.index().segments(static_cast<int>(number)).pools()) {
      auto& live = pages.emplace_back();
      for (int i = 0; i < std::min({pool.indices_size(), pool.firsts_size(), pool.ends_size()});
           ++i) {
        live.push_back({.index = pool.indices(i), .first = pool.firsts(i), .end = pool.ends(i)});
      }
    }
    if (std::ssize(pages) != handle_.cache->model()->pools_size()) {
      return absl::FailedPreconditionError("the cache now has other layers");
    }
    ABSL_RETURN_IF_ERROR(
        managed_.WithTable([&](SequenceTable& table) { return table.Take(pages); }));
    return ImportFile(snapshot_.SegmentAt(number),
                      Importer::Open(store_, handle_, loaded_[number] = std::move(pages)));
  }

  absl::Status Assemble(const Snapshot::Sequence& sequence, const std::vector<uint32_t>& fresh) {
    const v1::ExportedSequence& description = sequence.record.sequence();
    ABSL_ASSIGN_OR_RETURN(PageSet needed, managed_.WithTable([&](const SequenceTable& table) {
      return table.PagesNeeded(description);
    }));
    for (const uint32_t segment : fresh) ABSL_RETURN_IF_ERROR(ReadSegment(segment));
    for (size_t p = 0; p < needed.size(); ++p) {
      for (const uint32_t segment : sequence.segments) {
        for (const SequenceTable::LivePage& stored : loaded_.at(segment)[p]) {
          const auto it = std::ranges::lower_bound(needed[p], stored.index, {},
                                                   &SequenceTable::LivePage::index);
          if (it != needed[p].end() && it->index == stored.index && stored.first <= it->first &&
              it->end <= stored.end) {
            it->page = stored.page;
          }
        }
      }
      if (std::ranges::count(needed[p], 0, &SequenceTable::LivePage::page) > 0) {
        return absl::DataLossError("the snapshot lacks rows that it needs");
      }
    }
    return managed_.WithTable([&](SequenceTable& table) -> absl::Status {
      ABSL_ASSIGN_OR_RETURN(const uint64_t id,
                            table.Adopt(description, /*appendable=*/true, needed));
      table.Restored(id, sequence.record.owns_tail());
      table.Drop(needed);
      return absl::OkStatus();
    });
  }

  TransferStore& store_;
  const SequenceStore::Handle& handle_;
  ManagedCache& managed_;
  const Snapshot& snapshot_;
  std::map<uint32_t, PageSet> loaded_;
};

// Version 1 stores a shared page once for each sequence. This finds such pages by their contents,
// so that what fitted when it was saved fits again.
class ExportLoader {
 public:
  ExportLoader(TransferStore& store, const SequenceStore::Handle& handle)
      : store_(store), handle_(handle), managed_(*handle.managed()) {}

  absl::Status Load(const v1::ExportedSequence& description, const fs::path& path) {
    ABSL_ASSIGN_OR_RETURN(PageSet pages, managed_.WithTable([&](const SequenceTable& table) {
      return table.PagesNeeded(description);
    }));
    ABSL_ASSIGN_OR_RETURN(const auto contents, ReadContents(pages, path));
    bool owns_tail = true;
    for (size_t p = 0; p < pages.size(); ++p) {
      const uint32_t page_tokens = handle_.cache->model()->pools(static_cast<int>(p)).page_tokens();
      for (size_t i = 0; i < pages[p].size(); ++i) {
        const auto it = loaded_.find(contents[p][i]);
        if (it == loaded_.end()) continue;
        pages[p][i].page = it->second;
        owns_tail &= pages[p][i].end == page_tokens;
      }
    }
    ABSL_ASSIGN_OR_RETURN(const uint64_t id, managed_.WithTable([&](SequenceTable& table) {
      return table.Adopt(description, /*appendable=*/true, pages);
    }));
    // A shared page is written again, with the bytes that it has.
    absl::Status status = ImportFile({path}, Importer::Open(store_, handle_, pages));
    managed_.WithTable([&](SequenceTable& table) {
      table.Restored(id, owns_tail);
      if (!status.ok()) table.Release(id);
      table.Drop(pages);
    });
    for (size_t p = 0; status.ok() && p < pages.size(); ++p) {
      for (size_t i = 0; i < pages[p].size(); ++i) loaded_[contents[p][i]] = pages[p][i].page;
    }
    return status;
  }

 private:
  // Two independent hashes of a page's place and of its bytes in all views.
  using Contents = std::pair<size_t, uint32_t>;

  absl::StatusOr<std::vector<std::vector<Contents>>> ReadContents(const PageSet& pages,
                                                                  const fs::path& path) const {
    std::vector<std::vector<Contents>> contents(pages.size());
    for (size_t p = 0; p < pages.size(); ++p) {
      for (const SequenceTable::LivePage& live : pages[p]) {
        contents[p].emplace_back(absl::HashOf(p, live.index, live.first, live.end), 0);
      }
    }
    std::ifstream file(path, std::ios::binary);
    std::string bytes(kPreambleBytes, '\0');
    file.read(bytes.data(), std::ssize(bytes));
    ABSL_ASSIGN_OR_RETURN(const size_t prologue, PrologueBytes(bytes));
    file.seekg(static_cast<std::streamoff>(prologue));
    // If the file is short or of other views, the import says so.
    const auto& pools = handle_.cache->model()->pools();
    for (const v1::Buffer& buffer : ListBuffers(*handle_.cache)) {
      const auto pool = std::ranges::find(pools, buffer.pool(), &v1::Pool::name);
      bytes.resize(RoundUp(buffer.page_bytes(), sizeof(kernels::PageVector)));
      for (auto& [hash, crc] : contents[pool - pools.begin()]) {
        file.read(bytes.data(), std::ssize(bytes));
        hash = absl::HashOf(hash, bytes, file.good());
        crc = static_cast<uint32_t>(absl::ExtendCrc32c(absl::crc32c_t{crc}, bytes));
      }
    }
    return contents;
  }

  TransferStore& store_;
  const SequenceStore::Handle& handle_;
  ManagedCache& managed_;
  absl::flat_hash_map<Contents, int32_t> loaded_;  // Their sequences hold them.
};

}  // namespace

absl::Status LoadSnapshot(TransferStore& store, Snapshot& snapshot,
                          absl::FunctionRef<absl::Status()> check) {
  ABSL_RETURN_IF_ERROR(snapshot.problem());
  ABSL_ASSIGN_OR_RETURN(const SequenceStore::Handle handle,
                        store.sequences().OpenManaged(snapshot.request().name()));
  ABSL_ASSIGN_OR_RETURN(const v1::WeightsIdentity made_by, LoadWeights(handle, snapshot));
  ABSL_ASSIGN_OR_RETURN(const auto admission, handle.state->weights.Admit(made_by));

  SegmentLoader segments(store, handle, snapshot);
  ExportLoader exports(store, handle);
  for (const uint32_t n : snapshot.In(Snapshot::State::kStored)) {
    ABSL_RETURN_IF_ERROR(check());
    const Snapshot::Sequence& sequence = snapshot.sequences()[n];
    const std::string& key = sequence.record.sequence().key();
    absl::Status status = sequence.problem;
    if (handle.managed()->WithTable([&](SequenceTable& table) { return table.Find(key).ok(); })) {
      // An adopted cache has gone on from it: any other use of its key would have withdrawn it.
      if (!handle.cache->adopted()) {
        status = absl::AlreadyExistsError("a newer snapshot has its key");
        status.Update(snapshot.Withdraw({&n, 1}));
      }
    } else if (status.ok()) {
      status = snapshot.version() == 1
                   ? exports.Load(sequence.record.sequence(),
                                  files::Numbered(snapshot.path(), n, files::kExport))
                   : segments.Load(sequence);
    }
    if (status.ok()) snapshot.SetLoaded(n);
    LOG_IF(WARNING, !status.ok()) << "Skipped sequence "
                                  << (key.empty() ? absl::StrCat(n) : Quoted(key)) << " of "
                                  << snapshot.path() << ": " << status.message();
  }
  return absl::OkStatus();
}

}  // namespace attnprep::service
