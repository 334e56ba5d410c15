#include "service/transfer/snapshot_save.h"

#include <fcntl.h>

#include <algorithm>
#include <climits>
#include <map>
#include <random>
#include <utility>
#include <vector>

#include "absl/container/flat_hash_map.h"
#include "absl/status/status_macros.h"
#include "absl/strings/str_cat.h"
#include "attnprep/v1/snapshot.pb.h"
#include "base/files.h"
#include "service/transfer/snapshot_files.h"
#include "service/transfer/transfer.h"

namespace attnprep::service {
namespace {

namespace files = snapshot_files;
namespace fs = std::filesystem;

// Making a file takes as long as writing 100 kB, so beyond this many, sequences share files.
constexpr uint32_t kMostFiles = 512;

// Sorts pages by the set of sequences that hold them. A segment has the pages of one such set, so
// that releasing sequences frees whole segments, and damage to one hits only those that need it.
class Segmenter {
 public:
  struct Segment {
    SequenceTable::PageSet pages;
    std::vector<uint32_t> sequences;
  };

  explicit Segmenter(size_t pools) : pools_(pools) {}

  void Add(uint32_t sequence, const SequenceTable::PageSet& held) {
    absl::flat_hash_map<uint32_t, uint32_t> grown;  // From a set to that set with `sequence`.
    for (size_t p = 0; p < held.size(); ++p) {
      for (const SequenceTable::LivePage& live : held[p]) {
        Page& page = pools_[p].try_emplace(live.page, Page{live}).first->second;
        page.live.first = std::min(page.live.first, live.first);
        page.live.end = std::max(page.live.end, live.end);
        const auto [it, added] = grown.try_emplace(page.holders, sets_.size());
        if (added) sets_.push_back({.last = sequence, .rest = page.holders});
        page.holders = it->second;
      }
    }
  }

  std::vector<Segment> Finish() const {
    std::map<uint32_t, Segment> by_set;
    for (size_t p = 0; p < pools_.size(); ++p) {
      for (const auto& [number, page] : pools_[p]) {
        SequenceTable::PageSet& pages = by_set[page.holders].pages;
        pages.resize(pools_.size());
        pages[p].push_back(page.live);
      }
    }
    std::vector<Segment> segments;
    for (auto& [set, segment] : by_set) {
      for (uint32_t s = set; s != 0; s = sets_[s].rest) segment.sequences.push_back(sets_[s].last);
      for (auto& pages : segment.pages)
        std::ranges::sort(pages, {}, &SequenceTable::LivePage::index);
      segments.push_back(std::move(segment));
    }
    return segments;
  }

 private:
  struct Set {
    uint32_t last;  // Its highest sequence.
    uint32_t rest;  // The set without that one.
  };
  struct Page {
    SequenceTable::LivePage live;  // The tokens that any holder needs.
    uint32_t holders = 0;
  };

  std::vector<Set> sets_ = {Set{}};  // The first is the empty set.
  std::vector<absl::flat_hash_map<int32_t, Page>> pools_;
};

absl::Status SaveModel(const SequenceStore::Handle& handle, const fs::path& folder) {
  ABSL_RETURN_IF_ERROR(files::WriteFile(folder / files::kVersionFile, [](files::Sink sink) {
    return sink(absl::StrCat(files::kCurrentVersion, "\n"));
  }));
  v1::CreateCacheRequest request;
  request.set_name(handle.cache->name());
  *request.mutable_model() = handle.cache->source();
  ABSL_RETURN_IF_ERROR(files::WriteMessage(folder / files::kCacheFile, request));

  v1::Cache weights;
  *weights.mutable_info()->mutable_model()->mutable_config() = handle.cache->model()->config();
  ABSL_ASSIGN_OR_RETURN(const WeightValues values, handle.state->weights.Read());
  for (const auto& [name, bytes] : values) (*weights.mutable_tensors())[name].set_data(bytes);
  return files::WriteMessage(folder / files::kWeightsFile, weights);
}

void DescribeSegment(const Segmenter::Segment& segment, v1::SnapshotSegment& out) {
  out.mutable_sequences()->Assign(segment.sequences.begin(), segment.sequences.end());
  for (const auto& pool : segment.pages) {
    v1::SnapshotPages& pages = *out.add_pools();
    for (const SequenceTable::LivePage& live : pool) {
      pages.add_indices(live.index);
      pages.add_firsts(live.first);
      pages.add_ends(live.end);
    }
  }
}

}  // namespace

absl::StatusOr<uint32_t> SaveSnapshot(TransferStore& store, const SequenceStore::Handle& handle,
                                      const fs::path& folder, v1::SnapshotIndex index) {
  // One wait for the disk at the end, since one for each file takes longer than writing it.
  ABSL_ASSIGN_OR_RETURN(const auto disk, File::Open(folder, O_RDONLY | O_DIRECTORY));
  ABSL_RETURN_IF_ERROR(SaveModel(handle, folder));
  std::random_device random;
  index.set_id(uint64_t{random()} << 32 | random());
  ABSL_ASSIGN_OR_RETURN(*index.mutable_weights(), handle.state->weights.Identity());

  Segmenter segmenter(handle.cache->model()->pools_size());
  ABSL_RETURN_IF_ERROR(handle.managed()->WithTable([&](SequenceTable& table) -> absl::Status {
    const v1::ListSequencesResponse list = table.List("", INT_MAX);
    index.set_per_file(list.sequences_size() / kMostFiles + 1);
    files::SeriesWriter records(folder, files::kRecord, index.per_file(),
                                *index.mutable_record_ends());
    for (const v1::Sequence& sequence : list.sequences()) {
      v1::SnapshotSequence record;
      record.set_owns_tail(table.OwnsTail(sequence.id()));
      ABSL_ASSIGN_OR_RETURN(const auto held, table.Hold(sequence.id(), *record.mutable_sequence()));
      segmenter.Add(index.sequences(), held);
      table.Drop(held);  // Nothing else runs, so the pages stay as they are.
      ABSL_RETURN_IF_ERROR(
          records.Add([&](files::Sink sink) { return sink(files::Framed(record)); }));
      index.set_sequences(index.sequences() + 1);
    }
    return records.Finish();
  }));

  files::SeriesWriter segments(folder, files::kExport, index.per_file(),
                               *index.mutable_segment_ends());
  for (const Segmenter::Segment& segment : segmenter.Finish()) {
    ABSL_ASSIGN_OR_RETURN(const auto exporter, Exporter::Open(store, handle, segment.pages));
    ABSL_RETURN_IF_ERROR(segments.Add([&](files::Sink sink) { return exporter->Stream(sink); }));
    DescribeSegment(segment, *index.add_segments());
  }
  ABSL_RETURN_IF_ERROR(segments.Finish());
  ABSL_RETURN_IF_ERROR(files::WriteMessage(folder / files::kIndexFile, index));
  ABSL_RETURN_IF_ERROR(disk->SyncFileSystem());
  return index.sequences();
}

}  // namespace attnprep::service
