#include "client/cpp/layers.h"

#include <algorithm>
#include <initializer_list>
#include <numeric>
#include <set>
#include <utility>

#include "absl/status/status_macros.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "attnprep/v1/sequences.pb.h"
#include "client/cpp/handles.h"
#include "runtime/chunk_bytes.h"
#include "runtime/ops/dtype.h"

namespace attnprep {
namespace {

absl::Status CheckBatch(const Batch& batch) {
  if (batch.starts.size() == batch.tokens.size() && batch.decode_requests <= batch.tokens.size()) {
    return absl::OkStatus();
  }
  return absl::InvalidArgumentError(absl::StrCat("the batch has ", batch.starts.size(), " starts, ",
                                                 batch.tokens.size(), " token counts and ",
                                                 batch.decode_requests, " decode requests"));
}

// A misspelt output or scale would otherwise be ignored.
absl::Status CheckNames(std::initializer_list<const v1::OpTemplate*> lists, const Values& given) {
  std::set<std::string_view> names;
  for (const v1::OpTemplate* list : lists) {
    for (const v1::Hole& hole : list->holes()) names.insert(hole.name());
  }
  for (const auto& [name, value] : given) {
    if (names.contains(name)) continue;
    return absl::InvalidArgumentError(
        absl::StrCat("\"", name, "\" is none of this list's names: ", absl::StrJoin(names, ", ")));
  }
  return absl::OkStatus();
}

// The batch's values, with the vectors that have an element for each token cut to a range.
Values Cut(const Batch& batch, int64_t first, int64_t count) {
  Values values = batch.values;
  for (auto& [name, value] : values) {
    auto* tensor = std::get_if<v1::Tensor>(&value);
    if (tensor == nullptr || tensor->shape_size() != 1) continue;
    if (name != "positions" && name != "token_to_request" && !name.ends_with(".slots")) continue;
    const int64_t skipped = std::min(first, tensor->shape(0));  // Slots may end early.
    const int64_t stride = tensor->strides().empty() ? 1 : tensor->strides(0);
    tensor->set_offset(tensor->offset() +
                       skipped * stride * runtime::Describe(tensor->dtype()).bytes);
    tensor->set_shape(0, std::min(count, tensor->shape(0) - skipped));
  }
  return values;
}

uint32_t DecodeTokens(const Batch& batch) {
  return std::accumulate(batch.tokens.begin(), batch.tokens.begin() + batch.decode_requests, 0U);
}

// A batch that only decodes keeps its padding, as a CUDA graph needs.
Values DecodeValues(const Batch& batch) {
  return batch.decode_requests == batch.tokens.size() ? batch.values
                                                      : Cut(batch, 0, DecodeTokens(batch));
}

// Without requests, the host has not said how many tokens there are.
bool MayHavePadding(const Batch& batch, uint32_t tokens) {
  if (batch.values.contains("token_count")) return true;
  const auto found = batch.values.find("positions");
  const auto* positions =
      found == batch.values.end() ? nullptr : std::get_if<v1::Tensor>(&found->second);
  return !batch.tokens.empty() && positions != nullptr && positions->shape_size() == 1 &&
         positions->shape(0) > tokens;
}

v1::Tensor Inline(const std::vector<int32_t>& elements) {
  return InlineTensor(v1::DATA_TYPE_INT32, elements);
}

// Grows a chunk by a request at a time.
class ChunkBuilder {
 public:
  ChunkBuilder(const v1::Model& model, const v1::Layer& layer, uint32_t first_request,
               uint32_t first_token)
      : model_(&model),
        layer_(&layer),
        first_request_(first_request),
        query_starts_{static_cast<int32_t>(first_token)} {}

  bool empty() const { return seq_lens_.empty(); }

  void Add(uint32_t start, uint32_t tokens) {
    const auto length = static_cast<int32_t>(start + tokens);
    const uint32_t window = model_->config().sliding_window();
    row_starts_.push_back(static_cast<int32_t>(rows_));
    rows_ += length;
    seq_lens_.push_back(length);
    query_starts_.push_back(query_starts_.back() + static_cast<int32_t>(tokens));
    const auto key_ratio = static_cast<int32_t>(model_->config().index_ratio());
    key_starts_.push_back(key_starts_.back() + (key_ratio > 0 ? length / key_ratio : 0));
    if (window == 0) return;
    gather_lens_.push_back(static_cast<int32_t>(tokens + std::min(start, window - 1)));
    window_rows_ = std::max<uint32_t>(window_rows_, gather_lens_.back());
    if (layer_->ratio() > 1)
      compressed_rows_ = std::max(compressed_rows_, length / layer_->ratio());
  }

  runtime::ChunkCounts Counts() const {
    return {{"chunk.requests", seq_lens_.size()},
            {"chunk.tokens", Tokens()},
            {"chunk.keys", key_starts_.back()},
            {"chunk.window_offset", compressed_rows_},
            {"chunk.request_rows", compressed_rows_ + window_rows_},
            {"chunk.rows", rows_}};
  }

  Chunk Finish(const Batch& batch) const {
    Chunk chunk = {.first_request = first_request_,
                   .requests = static_cast<uint32_t>(seq_lens_.size()),
                   .first_token = static_cast<uint32_t>(query_starts_.front()),
                   .tokens = Tokens(),
                   .key_starts = key_starts_};
    chunk.values = Cut(batch, chunk.first_token, chunk.tokens);
    chunk.values.insert({
        {"chunk.seq_lens", Inline(seq_lens_)},
        {"chunk.key_starts", Inline(key_starts_)},
        {"chunk.query_starts", Inline(query_starts_)},
        {"chunk.gather_lens", Inline(gather_lens_)},
        {"chunk.row_starts", Inline(row_starts_)},
    });
    for (const auto& [name, count] : Counts())
      chunk.values.emplace(name, static_cast<uint32_t>(count));
    return chunk;
  }

 private:
  uint32_t Tokens() const { return query_starts_.back() - query_starts_.front(); }

  const v1::Model* model_;
  const v1::Layer* layer_;
  uint32_t first_request_;
  std::vector<int32_t> query_starts_;
  std::vector<int32_t> row_starts_;
  std::vector<int32_t> seq_lens_;
  std::vector<int32_t> gather_lens_;
  std::vector<int32_t> key_starts_ = {0};
  uint64_t rows_ = 0;
  uint32_t compressed_rows_ = 0;
  uint32_t window_rows_ = 0;
};

}  // namespace

absl::StatusOr<Layers> Layers::Of(v1::Cache cache) {
  if (cache.info().has_model()) return Layers(std::move(cache));
  return absl::FailedPreconditionError(absl::StrCat(
      "cache \"", cache.info().name(), "\" has an explicit layout; create it from a model"));
}

absl::StatusOr<const v1::Layer*> Layers::Find(uint32_t layer) const {
  const auto& layers = model().layers();
  const auto it = std::ranges::lower_bound(layers, layer, {}, &v1::Layer::index);
  if (it != layers.end() && it->index() == layer) return &*it;
  return absl::OutOfRangeError(absl::StrCat("the cache has no layer ", layer,
                                            "; it has those from ", layers.begin()->index(), " to ",
                                            layers.rbegin()->index(), " with sparse attention"));
}

Batch Layers::BatchOf(const v1::Step& step, std::optional<uint32_t> decode_requests) const {
  Batch batch = {.starts = {step.starts().begin(), step.starts().end()},
                 .tokens = {step.tokens().begin(), step.tokens().end()},
                 .decode_requests = decode_requests.value_or(step.decode_sequences()),
                 .step = step.ticket()};
  for (auto [name, tensor] : step.tensors()) {
    tensor.set_region(cache_.region().id());
    batch.values.emplace(name, std::move(tensor));
  }
  for (auto [name, table] : step.tables()) {
    table.mutable_table()->set_region(cache_.region().id());
    batch.values.emplace(name, std::move(table));
  }
  return batch;
}

absl::StatusOr<OpList> Layers::Begin(const Batch& batch, const Values& given) const {
  ABSL_RETURN_IF_ERROR(CheckBatch(batch));
  ABSL_RETURN_IF_ERROR(CheckNames({&model().step(), &model().decode_step()}, given));
  const uint32_t tokens = std::reduce(batch.tokens.begin(), batch.tokens.end());
  const Values told = {{"batch.step", batch.step}, {"batch.tokens", tokens}};
  const Values decoding = DecodeValues(batch);
  const bool only_decodes = batch.decode_requests == batch.tokens.size();
  OpList list;
  ABSL_RETURN_IF_ERROR(list.Add(model().begin_step(), cache_, {&told}));
  // Cut to the decode tokens, the slots have no padding, and must not be replaced by all.
  if (!only_decodes && batch.decode_requests > 0) {
    ABSL_RETURN_IF_ERROR(list.Add(model().decode_step(), cache_, {&given, &decoding}));
  }
  if (MayHavePadding(batch, tokens)) {
    ABSL_RETURN_IF_ERROR(list.Add(model().padding(), cache_, {&told, &batch.values}));
  }
  ABSL_RETURN_IF_ERROR(list.Add(model().step(), cache_, {&given, &batch.values}));
  if (only_decodes) {
    ABSL_RETURN_IF_ERROR(list.Add(model().decode_step(), cache_, {&given, &decoding}));
  }
  return list;
}

absl::StatusOr<OpList> Layers::Fill(uint32_t layer,
                                    const v1::OpTemplate& (v1::Layer::*part)() const,
                                    const Values& shared, const Values& given) const {
  ABSL_ASSIGN_OR_RETURN(const v1::Layer* found, Find(layer));
  const v1::OpTemplate& ops = (found->*part)();
  OpList list;
  if (ops.ops().empty()) return list;
  absl::Status status = CheckNames({&ops}, given);
  if (status.ok()) status = list.Add(ops, cache_, {&given, &shared});
  if (status.ok()) return list;
  return absl::Status(status.code(), absl::StrCat("layer ", layer, ": ", status.message()));
}

absl::StatusOr<OpList> Layers::Prepare(uint32_t layer, const Batch& batch,
                                       const Values& given) const {
  return Fill(layer, &v1::Layer::prepare, batch.values, given);
}

absl::StatusOr<OpList> Layers::Decode(uint32_t layer, const Batch& batch,
                                      const Values& given) const {
  ABSL_RETURN_IF_ERROR(CheckBatch(batch));
  return Fill(layer, &v1::Layer::decode, DecodeValues(batch), given);
}

absl::StatusOr<std::vector<Chunk>> Layers::Chunks(uint32_t layer, const Batch& batch,
                                                  uint64_t bytes) const {
  ABSL_RETURN_IF_ERROR(CheckBatch(batch));
  ABSL_ASSIGN_OR_RETURN(const v1::Layer* found, Find(layer));
  std::vector<Chunk> chunks;
  uint32_t token = DecodeTokens(batch);
  for (uint32_t b = batch.decode_requests; b < batch.tokens.size();) {
    ChunkBuilder chunk(model(), *found, b, token);
    for (; b < batch.tokens.size(); token += batch.tokens[b++]) {
      ChunkBuilder larger = chunk;
      larger.Add(batch.starts[b], batch.tokens[b]);
      if (runtime::ChunkBytes(*found, larger.Counts()) > bytes && !chunk.empty()) break;
      chunk = std::move(larger);
    }
    chunks.push_back(chunk.Finish(batch));
  }
  return chunks;
}

absl::StatusOr<OpList> Layers::PrefillKeys(uint32_t layer, const Chunk& chunk,
                                           const Values& given) const {
  return Fill(layer, &v1::Layer::prefill_keys, chunk.values, given);
}

absl::StatusOr<OpList> Layers::Prefill(uint32_t layer, const Chunk& chunk,
                                       const Values& given) const {
  return Fill(layer, &v1::Layer::prefill, chunk.values, given);
}

absl::StatusOr<OpList> Layers::End(bool own_kernels) const {
  OpList list;
  const Values given = {{"own_kernels", uint32_t{own_kernels}}};
  ABSL_RETURN_IF_ERROR(list.Add(model().end_step(), cache_, {&given}));
  return list;
}

}  // namespace attnprep
