// An engine without a model: each token's inputs follow from its id, and attention only copies out
// the rows that it is pointed to.
#ifndef ATTNPREP_TESTS_MODEL_TOY_ENGINE_H_
#define ATTNPREP_TESTS_MODEL_TOY_ENGINE_H_

#include <cstdint>
#include <memory>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "client/cpp/model_runner.h"
#include "client/cpp/sequences.h"

namespace attnprep::test {

using TokenIds = std::vector<uint32_t>;

// The ids first, first + 1, and so on.
TokenIds Ids(uint32_t first, uint32_t count);

// A managed cache for three layers, one head and 1,024 positions, whose top-k selects every row.
// `model_type` is as in config.json. V4's layers have the ratios 0, 4 and 128. Of the others, layer
// 1 shares an index in GLM-5 and has linear attention in GLM-5.3-Flash.
v1::ModelSpec ToySpec(std::string_view model_type = "deepseek_v4");

// Any failure ends the process.
class ToyEngine {
 public:
  // What a request's last token finds in one layer.
  struct Seen {
    bool operator==(const Seen&) const = default;
    friend void PrintTo(const Seen& seen, std::ostream* out);

    std::string rows;  // In bf16: the selected or compressed ones, oldest first, then the window.
    std::string index_keys;  // Only in prefill.
  };
  using Sight = std::vector<Seen>;  // By the layer's place in the cache.

  struct Options {
    bool look = false;
    uint32_t decode_requests = 0;
    uint64_t chunk_bytes = 0;
    int layers = 1 << 20;           // With fewer than all, the step is left unfinished.
    std::vector<int32_t> accepted;  // For EndStep.
  };

  // Opens the cache, or creates it and sets its weights.
  ToyEngine(const std::shared_ptr<Client>& client, const std::string& name,
            const v1::ModelSpec& spec);

  // The row of an input for the token `id`, which bf16 holds exactly; or with id 0 a weight.
  static std::span<const float> Input(uint32_t layer, std::string_view name, uint32_t id,
                                      size_t width);

  ModelRunner& runner() { return runner_; }
  Sequences& sequences() { return sequences_; }
  absl::Status Synchronize() { return client_->Synchronize(nullptr); }

  // `tokens` has the new ones of each request. With `look`, returns what each sees.
  std::vector<Sight> Run(const Batch& batch, const std::vector<TokenIds>& tokens,
                         const Options& options);
  std::vector<Sight> Run(const v1::Step& step, const std::vector<TokenIds>& tokens,
                         const Options& options);
  // These schedule, run and commit a step of one sequence. Peek accepts none of it.
  void Extend(uint64_t sequence, const TokenIds& tokens, uint32_t checkpoint = 0);
  // As Extend, but a failure is returned.
  absl::Status TryExtend(uint64_t sequence, const TokenIds& tokens);
  Sight Peek(uint64_t sequence, const TokenIds& tokens);
  // Writes `byte` over all pages but those that are never handed out.
  void FillPages(char byte);
  // What the layer's Prepare takes.
  Values Inputs(const v1::Layer& layer, const TokenIds& tokens) const;

 private:
  std::string RowsAt(const v1::Layer& layer, std::string_view role, const Outputs& outputs,
                     const std::string& prefix, uint32_t token);
  void LookInDecode(const v1::Layer& layer, const Batch& batch, const Outputs& shared,
                    std::vector<Sight>& sights);
  void LookInPrefill(const v1::Layer& layer, const Batch& batch, uint64_t chunk_bytes,
                     std::vector<Sight>& sights);
  Values TopK(const v1::Layer& layer, const Batch& batch, uint32_t first, uint32_t count,
              size_t rows) const;

  std::shared_ptr<Client> client_;
  ModelRunner runner_;
  Sequences sequences_;
};

}  // namespace attnprep::test

#endif  // ATTNPREP_TESTS_MODEL_TOY_ENGINE_H_
