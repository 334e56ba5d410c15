// Makes the list of operations for each part of a model's step, whatever the layer's type.
#ifndef ATTNPREP_CLIENT_CPP_LAYERS_H_
#define ATTNPREP_CLIENT_CPP_LAYERS_H_

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "attnprep/v1/cache.pb.h"
#include "client/cpp/op_list.h"

namespace attnprep::v1 {
class Step;
}

namespace attnprep {

// The requests of a step. Those that decode come first.
struct Batch {
  // "positions", "token_to_request", each pool's "<pool>.slots" and "<pool>.table", and once they
  // have been computed the outputs of Layers::Begin. Optionally "token_count".
  Values values;
  // For each request, the position of its first new token, and how many it has.
  std::vector<uint32_t> starts;
  std::vector<uint32_t> tokens;
  uint32_t decode_requests = 0;
  uint64_t step = 0;  // A managed step's ticket. With 0, Begin takes whichever is next.
  // Optional, for a bounded replay: each request's first position that has a window row.
  std::vector<uint32_t> replay_starts;
};

// Neighbouring prefill requests whose KV is gathered together.
struct Chunk {
  uint32_t first_request;
  uint32_t requests;
  uint32_t first_token;
  uint32_t tokens;
  // For each request its first row among the gathered index keys, and then their number.
  std::vector<int32_t> key_starts;
  // The "chunk." values, and the batch's tensors cut to the chunk's tokens.
  Values values;
};

struct Pieces {
  std::vector<std::string> names;  // Of "norm", "rows", "query" and "index_query".
  uint32_t first_token = 0;
  uint32_t tokens = UINT32_MAX;  // At most.
};

// It makes no calls: ModelRunner runs its lists, and a plan takes them as stages. `given` holds the
// layer's tensors, and any outputs that are not to be leased. Thread-safe.
class Layers {
 public:
  // `cache` is open, and was made from a model.
  static absl::StatusOr<Layers> Of(v1::Cache cache);

  const v1::Cache& cache() const { return cache_; }
  const v1::Model& model() const { return cache_.info().model(); }
  // By its number within the whole model.
  absl::StatusOr<const v1::Layer*> Find(uint32_t layer) const;

  // The batch of a managed cache's step.
  Batch BatchOf(const v1::Step& step, std::optional<uint32_t> decode_requests = {}) const;

  // Begins a managed cache's step, and computes the index maps that all layers share.
  absl::StatusOr<OpList> Begin(const Batch& batch, const Values& given = {}) const;
  // All tokens, before top-k selection.
  absl::StatusOr<OpList> Prepare(uint32_t layer, const Batch& batch, const Values& given) const;
  // Only some of that. Queries may be for a range of the batch's tokens.
  absl::StatusOr<OpList> PreparePieces(uint32_t layer, const Batch& batch, const Pieces& pieces,
                                       const Values& given) const;
  // The decode tokens, after it or with it. Empty for a layer that selects nothing, unless it is
  // one of DSpark's.
  absl::StatusOr<OpList> Decode(uint32_t layer, const Batch& batch, const Values& given) const;
  // Splits the prefill requests so that the outputs of one chunk take at most `bytes`, unless it
  // has a single request. Layers of one type have the same chunks.
  absl::StatusOr<std::vector<Chunk>> Chunks(uint32_t layer, const Batch& batch,
                                            uint64_t bytes) const;
  // A chunk, before selection. Empty for a layer without an indexer.
  absl::StatusOr<OpList> PrefillKeys(uint32_t layer, const Chunk& chunk,
                                     const Values& given = {}) const;
  // A chunk, after selection or with it.
  absl::StatusOr<OpList> Prefill(uint32_t layer, const Chunk& chunk,
                                 const Values& given = {}) const;
  // Any of a chunk's gathered rows, after the engine's projection. Empty but for dense MLA.
  absl::StatusOr<OpList> ConcatKeys(uint32_t layer, const Values& given) const;
  // All tokens, after attention. Empty but for V4.
  absl::StatusOr<OpList> Finish(uint32_t layer, const Batch& batch, const Values& given) const;
  // Ends a managed cache's step. Empty for any other cache. The arguments are as in EndStep.
  absl::StatusOr<OpList> End(bool own_kernels = false, const v1::Tensor* accepted = nullptr) const;

 private:
  explicit Layers(v1::Cache cache) : cache_(std::move(cache)) {}
  absl::StatusOr<OpList> Fill(uint32_t layer, const v1::OpTemplate& (v1::Layer::*part)() const,
                              const Values& shared, const Values& given) const;

  v1::Cache cache_;
};

}  // namespace attnprep

#endif  // ATTNPREP_CLIENT_CPP_LAYERS_H_
