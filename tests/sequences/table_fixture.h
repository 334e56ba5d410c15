// A SequenceTable with no memory behind its pages.
#ifndef ATTNPREP_TESTS_SEQUENCES_TABLE_FIXTURE_H_
#define ATTNPREP_TESTS_SEQUENCES_TABLE_FIXTURE_H_

#include "service/model/model.h"
#include "service/sequences/sequence_table.h"
#include "tests/service/fixture.h"

namespace attnprep::service {

using ::attnprep::test::Must;

inline v1::Model Flash(uint32_t context_pages = 0) {
  v1::ModelSpec spec;
  spec.set_preset("deepseek-v4-flash");
  spec.set_max_sequences(4);
  spec.set_max_draft_tokens(6);
  spec.set_max_context(100'000);
  spec.set_expected_context(100'000);
  v1::Model model = Must(LayOutModel(spec)).model;
  if (context_pages != 0) model.mutable_pools(0)->set_pages(context_pages + 1);
  return model;
}

class TableTest : public testing::Test {
 protected:
  absl::StatusOr<uint64_t> Create(const std::string& key,
                                  const std::vector<uint32_t>& prompt = {}) {
    v1::CreateSequenceRequest request;
    request.set_key(key);
    request.mutable_token_ids()->Assign(prompt.begin(), prompt.end());
    return table_->Create(request);
  }

  v1::AppendRequest Request(const std::vector<std::pair<uint64_t, uint32_t>>& batch) {
    v1::AppendRequest request;
    request.set_step(table_->last_step() + 1);
    for (const auto& [id, tokens] : batch) {
      request.add_sequences(id);
      request.add_tokens(tokens);
    }
    return request;
  }

  absl::StatusOr<v1::CommitResponse> Commit(uint64_t step,
                                            const std::vector<uint32_t>& accepted = {},
                                            bool aborted = false) {
    v1::CommitRequest request;
    request.set_step(step);
    request.mutable_accepted()->Assign(accepted.begin(), accepted.end());
    v1::CommitResponse response;
    ABSL_RETURN_IF_ERROR(table_->Commit(request, response, aborted ? "was cut short" : ""));
    return response;
  }

  // Returns the pages that the step named.
  size_t Extend(uint64_t id, uint32_t tokens, uint32_t checkpoint = 0) {
    v1::AppendRequest request = Request({{id, tokens}});
    request.add_checkpoints(checkpoint);
    const size_t entries = Must(table_->Append(request))->entries.size();
    Must(Commit(request.step()));
    return entries;
  }

  // Of the pools context, window, state4 and state128.
  std::vector<uint32_t> Used() const {
    v1::CacheStatus status;
    for (int p = 0; p < 4; ++p) status.add_pools();
    table_->Report(status);
    std::vector<uint32_t> used;
    for (const v1::PoolStatus& pool : status.pools()) used.push_back(pool.used_pages());
    return used;
  }

  std::optional<SequenceTable> table_{std::in_place, Flash(), 0};
  uint64_t a_ = Must(Create("a"));
  uint64_t b_ = Must(Create("b"));
};

}  // namespace attnprep::service

#endif  // ATTNPREP_TESTS_SEQUENCES_TABLE_FIXTURE_H_
