#include "service/durable/journal.h"

#include <random>

#include "tests/service/fixture.h"

namespace attnprep::test {
namespace {

using service::Journal;
using Records = std::vector<std::string>;

absl::StatusOr<Records> RecordsIn(std::vector<uint64_t> memory) {
  const auto records = Journal(std::as_writable_bytes(std::span(memory))).Read();
  if (!records.ok()) return records.status();
  return Records(records->begin(), records->end());
}

TEST(JournalTest, AtEveryPointOfAWriteItHoldsTheStateBeforeOrAfter) {
  std::mt19937 random(1);
  std::vector<uint64_t> memory(128);
  std::vector<Records> seen;
  Journal journal(std::as_writable_bytes(std::span(memory)),
                  [&] { seen.push_back(Must(RecordsIn(memory))); });
  Records expected;
  size_t longest = 0;
  for (int i = 0; i < 2000; ++i) {
    const Records before = expected;
    const std::string record(random() % 60, static_cast<char>(random()));
    seen.clear();
    if (!journal.Append(record, /*limit=*/random() % 600)) {
      ASSERT_TRUE(journal.Reset(record));
      expected.clear();
    }
    expected.push_back(record);
    ASSERT_THAT(seen, testing::ElementsAre(before, expected));
    longest = std::max(longest, expected.size());
  }
  EXPECT_GT(longest, 8);
}

TEST(JournalTest, ACheckpointThatDoesNotFitLeavesNothingStale) {
  std::vector<uint64_t> memory(16);
  Journal journal(std::as_writable_bytes(std::span(memory)));
  ASSERT_TRUE(journal.Reset("small"));
  EXPECT_FALSE(journal.Reset(std::string(100, 'x')));
  EXPECT_FALSE(journal.Append("more", 1000));
  EXPECT_THAT(Must(RecordsIn(memory)), testing::IsEmpty());
}

TEST(JournalTest, NoFlippedBitGivesOtherRecords) {
  std::vector<uint64_t> memory(16);
  Journal journal(std::as_writable_bytes(std::span(memory)));
  ASSERT_TRUE(journal.Reset("checkpoint"));
  ASSERT_TRUE(journal.Append("a change", 1000));
  int refused = 0;
  for (size_t bit = 0; bit < 64 * memory.size(); ++bit) {
    std::vector<uint64_t> damaged = memory;
    damaged[bit / 64] ^= uint64_t{1} << bit % 64;
    const absl::StatusOr<Records> records = RecordsIn(damaged);
    refused += absl::IsDataLoss(records.status());
    // The word has no checksum, so a flip may move the end to that of an earlier record.
    if (!records.ok() || bit < 64) continue;
    EXPECT_THAT(*records, testing::ElementsAre("checkpoint", "a change")) << bit;
  }
  EXPECT_GE(refused, 8 * 34);
}

}  // namespace
}  // namespace attnprep::test
