// Runs a model's preprocessing with one call for each part of a layer. docs/models.md shows a step.
#ifndef ATTNPREP_CLIENT_CPP_MODEL_RUNNER_H_
#define ATTNPREP_CLIENT_CPP_MODEL_RUNNER_H_

#include <cstddef>
#include <cstdint>
#include <map>
#include <memory>
#include <optional>
#include <set>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "absl/status/statusor.h"
#include "client/cpp/client.h"
#include "client/cpp/layers.h"

namespace attnprep {

// A call's leased outputs, by the names of their holes. It keeps them as Results does.
class Outputs {
 public:
  // Null if there is no such output, or the caller gave a tensor for it.
  const v1::Tensor* Find(std::string_view name) const;
  std::byte* data(std::string_view name) const;

 private:
  friend class ModelRunner;

  std::optional<Results> results_;  // None for an empty list.
  std::map<std::string, v1::OutputRef, std::less<>> refs_;
};

// Calls are ordered on one stream, like kernels, and only a layer's first Prepare waits for it.
// Not thread-safe.
class ModelRunner {
 public:
  // `cache` was made from a model.
  static absl::StatusOr<ModelRunner> Create(std::shared_ptr<Client> client, Cache cache,
                                            CUstream_st* stream);

  const Cache& cache() const { return cache_; }
  const Layers& layers() const { return layers_; }

  // `name` is one of the layer's `weights`. A cache keeps its weights when its engine goes.
  absl::Status SetWeight(uint32_t layer, std::string_view name, std::span<const float> values);

  // These do what those of Layers say, for the batch of the last Begin. Its outputs last until End.
  absl::StatusOr<const Outputs*> Begin(Batch batch, const Values& given = {});
  absl::StatusOr<Outputs> Prepare(uint32_t layer, const Values& given);
  absl::StatusOr<Outputs> PreparePieces(uint32_t layer, const Pieces& pieces, const Values& given);
  absl::StatusOr<Outputs> Decode(uint32_t layer, const Values& given);
  // By default a chunk takes up to a quarter of the workspace.
  absl::StatusOr<std::vector<Chunk>> Chunks(uint32_t layer, uint64_t bytes = 0) const;
  absl::StatusOr<Outputs> PrefillKeys(uint32_t layer, const Chunk& chunk, const Values& given = {});
  absl::StatusOr<Outputs> Prefill(uint32_t layer, const Chunk& chunk, const Values& given = {});
  absl::StatusOr<Outputs> ConcatKeys(uint32_t layer, const Values& given);
  absl::StatusOr<Outputs> Finish(uint32_t layer, const Values& given);
  absl::Status End(bool own_kernels = false, const v1::Tensor* accepted = nullptr);

 private:
  ModelRunner(std::shared_ptr<Client> client, Cache cache, Layers layers, CUstream_st* stream)
      : client_(std::move(client)),
        cache_(std::move(cache)),
        layers_(std::move(layers)),
        stream_(stream) {}
  absl::StatusOr<Outputs> Run(absl::StatusOr<OpList> list);
  absl::Status CheckWeights(uint32_t layer);

  std::shared_ptr<Client> client_;
  Cache cache_;
  Layers layers_;
  CUstream_st* stream_;
  Batch batch_;
  Outputs shared_;
  std::set<uint32_t> weighted_;  // The layers whose weights were seen to be set.
};

}  // namespace attnprep

#endif  // ATTNPREP_CLIENT_CPP_MODEL_RUNNER_H_
