// Keeps a SequenceTable in a journal, from which the next service makes the same table.
#ifndef ATTNPREP_SERVICE_SEQUENCES_TABLE_JOURNAL_H_
#define ATTNPREP_SERVICE_SEQUENCES_TABLE_JOURNAL_H_

#include <cstdint>
#include <map>
#include <memory>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "absl/status/statusor.h"
#include "attnprep/v1/journal.pb.h"
#include "service/durable/journal.h"
#include "service/sequences/sequence_table.h"

namespace attnprep::service {

// A step is logged as its request and the pages that it got, which costs a copy, and is scheduled
// and committed again on adoption. So a release that changes which pages a step wants, or what a
// commit does with them, must raise the records' version. All else is logged as the sequences and
// tree nodes that it left. References and free pages follow from those, so the pages that a dead
// service's transfers held are free again. Not thread-safe.
class TableJournal {
 public:
  // Pages whose numbers have changed, and whose bytes may yet have to follow.
  struct Moves {
    bool done() const { return copies >= 2 * all.size(); }

    std::vector<Pools::Move> all;
    uint32_t copies = 0;  // That have ended. A move has two: aside if need be, and to its place.
  };

  // Makes `table` what `journal` says, without the imports that were unfinished, and follows it
  // from then on. One of the two must be empty. An error leaves the journal as it was, and the
  // table unusable.
  static absl::StatusOr<std::unique_ptr<TableJournal>> Attach(const v1::Model& model,
                                                              SequenceTable& table,
                                                              Journal& journal);

  // Writes the changes since the last call, as one. Call it before a client or the device hears of
  // them.
  void Flush();
  // Replaces the log with a checkpoint.
  void Compact();
  v1::JournalRecord Checkpoint() const;

  // The first before any byte moves, and the second after each copy, before the next begins. The
  // next service can then make that one again.
  void BeginMoves(std::span<const Pools::Move> moves);
  void Copied();
  const Moves& moves() const { return moves_; }

 private:
  friend class SequenceTable;
  class Reader;

  TableJournal(SequenceTable& table, Journal& journal) : table_(table), journal_(journal) {}

  // The table calls these. The first may come before the change; the others follow it.
  void Changes(uint32_t row) { rows_.push_back(row); }
  void Appended(const v1::AppendRequest& request, const SequenceTable::StepDescriptor& step);
  void Committed(const v1::CommitRequest& request, std::string_view objection,
                 std::span<const kernels::StepRun> runs);
  void Cancelled() { record_.add_calls()->set_cancel(true); }
  void Recorded(const v1::RecordTokensRequest& request);

  void Describe(uint32_t row, v1::JournalSequence& out) const;
  void Forget();

  SequenceTable& table_;
  Journal& journal_;
  Moves moves_;
  // Since the last Flush.
  v1::JournalRecord record_;
  std::vector<uint32_t> rows_;
  PrefixTree::Changes nodes_;
  uint64_t last_node_ = 0;  // The nodes up to this id are in the journal.
  std::string bytes_;
  bool overflowed_ = false;
};

}  // namespace attnprep::service

#endif  // ATTNPREP_SERVICE_SEQUENCES_TABLE_JOURNAL_H_
