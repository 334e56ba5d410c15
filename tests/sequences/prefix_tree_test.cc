// Which prefixes a new sequence finds.
#include "tests/model/toy_engine.h"
#include "tests/sequences/table_fixture.h"

namespace attnprep::service {
namespace {

using test::Ids;
using test::TokenIds;

TokenIds Joined(TokenIds first, const TokenIds& second) {
  first.insert(first.end(), second.begin(), second.end());
  return first;
}

class PrefixTreeTest : public TableTest {
 protected:
  // Runs a prompt from what is found of it, releases it, and returns how much that was.
  uint32_t Serve(const TokenIds& prompt) {
    const uint64_t id = Must(Create("chat", prompt));
    const uint32_t found = table_->Describe(id).length();
    Extend(id, prompt.size() - found);
    table_->Release(id);
    return found;
  }

  uint32_t Found(v1::CreateSequenceRequest request) {
    request.set_key("probe");
    const uint64_t id = Must(table_->Create(request));
    const uint32_t found = table_->Describe(id).length();
    table_->Release(id);
    return found;
  }
  uint32_t Found(const TokenIds& prompt, const std::string& salt = "") {
    v1::CreateSequenceRequest request;
    request.mutable_token_ids()->Assign(prompt.begin(), prompt.end());
    request.set_salt(salt);
    return Found(request);
  }

  void UseV32(uint32_t pages) {
    v1::ModelSpec spec;
    spec.set_preset("deepseek-v3.2");
    v1::Model model = Must(LayOutModel(spec)).model;
    model.mutable_pools(0)->set_pages(pages + 1);
    table_.emplace(model, 0);
  }
};

TEST_F(PrefixTreeTest, FindsTheLongestPrefixThatCanGoOn) {
  EXPECT_EQ(Serve(Ids(1, 1000)), 0);
  EXPECT_THAT(Used(), testing::Each(0));
  EXPECT_EQ(Found(Ids(1, 1001)), 1000);
  EXPECT_EQ(Found(Ids(1, 1000)), 768);  // The last token must run.
  EXPECT_EQ(Found(Joined(Ids(1, 600), Ids(5000, 600))), 512);
  EXPECT_EQ(Found(Ids(1, 256)), 0);
  EXPECT_EQ(Found(Ids(2, 1001)), 0);
  EXPECT_EQ(Found(Ids(1, 1001), "another tenant"), 0);
  const PrefixTree::Counts counts = table_->prefixes().TakeCounts();
  EXPECT_EQ(counts.hits, 3);
  EXPECT_EQ(counts.misses, 4);
  EXPECT_EQ(counts.found_tokens, 1000 + 768 + 512);
}

TEST_F(PrefixTreeTest, OnlyCommittedBlocksAreFound) {
  const uint64_t id = Must(Create("chat", Ids(1, 1000)));
  Extend(id, 300);
  Must(table_->Append(Request({{id, 700}})));
  EXPECT_EQ(Found(Ids(1, 1001)), 256);
  table_->Recover();
  EXPECT_EQ(Found(Ids(1, 1001)), 256);
  Extend(id, 700);
  EXPECT_EQ(Found(Ids(1, 1001)), 768);
}

TEST_F(PrefixTreeTest, RowsAfterATruncationAreNotTakenForThePrompt) {
  const uint64_t id = Must(Create("chat", Ids(1, 1000)));
  Extend(id, 300);
  ASSERT_OK(table_->Truncate(id, 0));
  Extend(id, 900);
  table_->Release(id);
  EXPECT_EQ(Found(Ids(1, 1001)), 256);
}

TEST_F(PrefixTreeTest, ASequenceWithoutAPromptLeavesNothing) {
  Extend(a_, 600);
  v1::RecordTokensRequest record;
  record.set_sequence(a_);
  for (const uint32_t id : Ids(1, 600)) record.add_token_ids(id);
  ASSERT_OK(table_->RecordTokens(record));
  table_->Release(a_);
  EXPECT_FALSE(table_->HasRows());
}

TEST_F(PrefixTreeTest, BlockHashesServeAsTokensDo) {
  v1::CreateSequenceRequest request;
  request.set_key("chat");
  for (const char* hash : {"one", "two"}) request.add_block_hashes(hash);
  const uint64_t id = Must(table_->Create(request));
  Extend(id, 800);
  v1::RecordTokensRequest record;
  record.set_sequence(id);
  record.set_start(256);
  record.add_block_hashes("other");
  EXPECT_FAILS(table_->RecordTokens(record), kFailedPrecondition, "cannot change");
  record.set_start(512);
  ASSERT_OK(table_->RecordTokens(record));
  EXPECT_THAT(table_->CommittedContent(id).block_hashes,
              testing::ElementsAre("one", "two", "other"));
  request.add_block_hashes("three");
  EXPECT_EQ(Found(request), 512);
  request.set_max_length(511);
  EXPECT_EQ(Found(request), 256);
  request.add_block_hashes("");
  EXPECT_FAILS(table_->Create(request), kInvalidArgument, "1 to 48");
}

TEST_F(PrefixTreeTest, EvictsTheLeastRecentlyUsedFromItsEnd) {
  UseV32(/*pages=*/12);
  for (const uint32_t first : {1000, 2000, 3000}) Serve(Ids(first, 256));
  EXPECT_EQ(Found(Ids(1000, 257)), 256);
  Serve(Ids(4000, 128));
  EXPECT_EQ(table_->prefixes().TakeCounts().evicted_blocks, 2);
  EXPECT_EQ(Found(Ids(2000, 257)), 128);
  EXPECT_EQ(Found(Ids(1000, 257)), 256);
  EXPECT_EQ(Found(Ids(3000, 257)), 256);
}

TEST_F(PrefixTreeTest, AStepThatCannotFitEvictsNothing) {
  UseV32(/*pages=*/12);
  Serve(Ids(1000, 256));
  const uint64_t big = Must(Create("big")), other = Must(Create("other"));
  Extend(big, 512);
  EXPECT_FAILS(table_->Append(Request({{other, 320}})), kResourceExhausted, "is missing 1");
  EXPECT_EQ(Found(Ids(1000, 257)), 256);
  EXPECT_OK(table_->Append(Request({{other, 256}})));
}

TEST_F(PrefixTreeTest, APromptThatRanTwiceAtOnceDoesNotHoldBothCopies) {
  UseV32(/*pages=*/8);
  const uint64_t one = Must(Create("one", Ids(1, 256))), two = Must(Create("two", Ids(1, 256)));
  Extend(one, 256);
  Extend(two, 256);
  table_->Release(one);
  Extend(two, 256);
  EXPECT_EQ(Found(Ids(1, 257)), 256);
}

TEST_F(PrefixTreeTest, APromptFitsWhereItsTokensAloneDo) {
  for (const v1::PageFormat format : {v1::PAGE_FORMAT_KV584, v1::PAGE_FORMAT_BF16}) {
    v1::ModelSpec spec;
    spec.set_preset("deepseek-v4-flash");
    spec.set_managed(true);
    spec.set_kv_format(format);
    spec.set_max_sequences(1);
    spec.set_max_context(kernels::kStepSlots * 8191);
    table_.emplace(Must(LayOutModel(spec)).model, 0);
    const uint64_t id = Must(Create("chat", Ids(1, spec.max_context())));
    for (int step = 0; step < kernels::kStepSlots; ++step) {
      EXPECT_OK(table_->Append(Request({{id, 8191}}))) << format << ", step " << step;
    }
  }
}

TEST_F(PrefixTreeTest, ASharedSystemPromptOutlastsTheChats) {
  v1::ModelSpec spec;
  spec.set_preset("deepseek-v4-flash");
  spec.set_managed(true);
  spec.set_max_context(4096);
  spec.set_budget_bytes(250'000'000);
  table_.emplace(Must(LayOutModel(spec)).model, 0);
  for (uint32_t chat = 0; chat < 50; ++chat) {
    EXPECT_EQ(Serve(Joined(Ids(1, 1100), Ids(10'000 * (chat + 1), 900))), chat == 0 ? 0 : 1024);
  }
  EXPECT_GT(table_->prefixes().TakeCounts().evicted_blocks, 100);
}

}  // namespace
}  // namespace attnprep::service
