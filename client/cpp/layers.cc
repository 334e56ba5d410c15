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

absl::Status CheckBatch(const Batch& batch, uint32_t window) {
  const size_t requests = batch.tokens.size();
  if (batch.starts.size() != requests || batch.decode_requests > requests) {
    return absl::InvalidArgumentError(absl::StrCat("the batch has ", batch.starts.size(),
                                                   " starts, ", requests, " token counts and ",
                                                   batch.decode_requests, " decode requests"));
  }
  if (batch.replay_starts.empty()) return absl::OkStatus();
  if (batch.replay_starts.size() != requests) {
    return absl::InvalidArgumentError(absl::StrCat("the batch has ", batch.replay_starts.size(),
                                                   " replay starts for ", requests, " requests"));
  }
  for (size_t b = 0; b < requests; ++b) {
    // Decode tokens read their whole window.
    const uint32_t before = b < batch.decode_requests && window > 0 ? window - 1 : 0;
    const uint32_t latest = batch.starts[b] - std::min(batch.starts[b], before);
    if (batch.replay_starts[b] <= latest) continue;
    return absl::InvalidArgumentError(absl::StrCat(
        "request ", b, " has replay start ", batch.replay_starts[b], ", but needs rows from ",
        latest, " on; within a window of that start it must be prefill"));
  }
  return absl::OkStatus();
}

// A misspelt output or scale would otherwise be ignored.
absl::Status CheckNames(absl::Span<const v1::OpTemplate* const> lists, const Values& given) {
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

// Makes one list of a layer's templates, each in the variant that the call selects.
absl::StatusOr<OpList> FillTemplates(const v1::Cache& cache, uint32_t layer,
                                     std::vector<const v1::OpTemplate*> templates,
                                     const Values& shared, const Values& given) {
  for (const v1::OpTemplate*& ops : templates) {
    const auto variant = std::ranges::find_if(
        ops->variants(), [&](const v1::OpTemplate& it) { return given.contains(it.selector()); });
    if (variant != ops->variants().end()) ops = &*variant;
  }
  OpList list;
  std::erase_if(templates, [](const v1::OpTemplate* ops) { return ops->ops().empty(); });
  if (templates.empty()) return list;
  absl::Status status = CheckNames(templates, given);
  for (const v1::OpTemplate* ops : templates)
    status.Update(list.Add(*ops, cache, {&given, &shared}));
  if (status.ok()) return list;
  return absl::Status(status.code(), absl::StrCat("layer ", layer, ": ", status.message()));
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

// The "chunk." values of neighbouring requests. docs/models.md defines them.
struct ChunkValues {
  ChunkValues With(const v1::Layer& layer, uint32_t window, const Batch& batch, uint32_t b) const {
    ChunkValues c = *this;
    const uint32_t start = batch.starts[b], tokens = batch.tokens[b], length = start + tokens;
    const auto rows_of = [&](uint32_t ratio) { return ratio > 0 ? length / ratio : 0; };
    c.row_starts.push_back(static_cast<uint32_t>(rows));
    c.rows += length;
    c.seq_lens.push_back(length);
    c.query_starts.push_back(query_starts.back() + tokens);
    c.key_starts.push_back(key_starts.back() + rows_of(layer.index_ratio()));
    if (window == 0) return c;
    const uint32_t kept = start - (batch.replay_starts.empty() ? 0 : batch.replay_starts[b]);
    c.gather_lens.push_back(tokens + std::min(kept, window - 1));
    c.window_rows = std::max(window_rows, c.gather_lens.back());
    c.compressed_rows = std::max(compressed_rows, rows_of(layer.compressed_ratio()));
    return c;
  }

  uint32_t Tokens() const { return query_starts.back() - query_starts.front(); }

  runtime::ChunkCounts Counts() const {
    return {{"chunk.requests", seq_lens.size()},
            {"chunk.tokens", Tokens()},
            {"chunk.keys", key_starts.back()},
            {"chunk.window_offset", compressed_rows},
            {"chunk.request_rows", compressed_rows + window_rows},
            {"chunk.rows", rows}};
  }

  Chunk Finish(const Batch& batch, uint32_t first_request) const {
    Chunk chunk = {.first_request = first_request,
                   .requests = static_cast<uint32_t>(seq_lens.size()),
                   .first_token = query_starts.front(),
                   .tokens = Tokens(),
                   .key_starts = {key_starts.begin(), key_starts.end()},
                   .values = Cut(batch, query_starts.front(), Tokens())};
    chunk.values.insert({
        {"chunk.seq_lens", InlineTensor(v1::DATA_TYPE_INT32, seq_lens)},
        {"chunk.key_starts", InlineTensor(v1::DATA_TYPE_INT32, key_starts)},
        {"chunk.query_starts", InlineTensor(v1::DATA_TYPE_INT32, query_starts)},
        {"chunk.gather_lens", InlineTensor(v1::DATA_TYPE_INT32, gather_lens)},
        {"chunk.row_starts", InlineTensor(v1::DATA_TYPE_INT32, row_starts)},
        {"chunk.bounded", uint32_t{!batch.replay_starts.empty()}},
    });
    for (const auto& [name, count] : Counts())
      chunk.values.emplace(name, static_cast<uint32_t>(count));
    return chunk;
  }

  std::vector<uint32_t> query_starts;
  std::vector<uint32_t> row_starts;
  std::vector<uint32_t> seq_lens;
  std::vector<uint32_t> gather_lens;
  std::vector<uint32_t> key_starts = {0};
  uint64_t rows = 0;
  uint32_t compressed_rows = 0;
  uint32_t window_rows = 0;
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
  ABSL_RETURN_IF_ERROR(CheckBatch(batch, model().config().sliding_window()));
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
  return FillTemplates(cache_, layer, {&(found->*part)()}, shared, given);
}

absl::StatusOr<OpList> Layers::Prepare(uint32_t layer, const Batch& batch,
                                       const Values& given) const {
  return Fill(layer, &v1::Layer::prepare, batch.values, given);
}

absl::StatusOr<OpList> Layers::PreparePieces(uint32_t layer, const Batch& batch,
                                             const Pieces& pieces, const Values& given) const {
  ABSL_ASSIGN_OR_RETURN(const v1::Layer* found, Find(layer));
  std::vector<const v1::OpTemplate*> templates;
  for (const std::string& name : pieces.names) {
    const auto piece = found->pieces().find(name);
    if (piece == found->pieces().end() || std::ranges::count(templates, &piece->second) > 0) {
      return absl::InvalidArgumentError(absl::StrCat(
          "\"", name,
          "\" is given twice, or is none of the pieces norm, rows, query and index_query"));
    }
    // A compressor keeps no state between ranges.
    if (name == "rows" && (pieces.first_token != 0 || pieces.tokens != Pieces().tokens)) {
      return absl::InvalidArgumentError("rows are stored for all tokens; give them no range");
    }
    templates.push_back(&piece->second);
  }
  return FillTemplates(cache_, layer, std::move(templates),
                       Cut(batch, pieces.first_token, pieces.tokens), given);
}

absl::StatusOr<OpList> Layers::Decode(uint32_t layer, const Batch& batch,
                                      const Values& given) const {
  ABSL_RETURN_IF_ERROR(CheckBatch(batch, model().config().sliding_window()));
  return Fill(layer, &v1::Layer::decode, DecodeValues(batch), given);
}

absl::StatusOr<std::vector<Chunk>> Layers::Chunks(uint32_t layer, const Batch& batch,
                                                  uint64_t bytes) const {
  ABSL_RETURN_IF_ERROR(CheckBatch(batch, model().config().sliding_window()));
  ABSL_ASSIGN_OR_RETURN(const v1::Layer* found, Find(layer));
  std::vector<Chunk> chunks;
  uint32_t token = DecodeTokens(batch);
  for (uint32_t b = batch.decode_requests; b < batch.tokens.size();) {
    const uint32_t first = b;
    ChunkValues chunk = {.query_starts = {token}};
    for (; b < batch.tokens.size(); token += batch.tokens[b++]) {
      auto larger = chunk.With(*found, model().config().sliding_window(), batch, b);
      if (runtime::ChunkBytes(*found, larger.Counts()) > bytes && b > first) break;
      chunk = std::move(larger);
    }
    chunks.push_back(chunk.Finish(batch, first));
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

absl::StatusOr<OpList> Layers::ConcatKeys(uint32_t layer, const Values& given) const {
  return Fill(layer, &v1::Layer::concat_keys, {}, given);
}

absl::StatusOr<OpList> Layers::Finish(uint32_t layer, const Batch& batch,
                                      const Values& given) const {
  return Fill(layer, &v1::Layer::finish, batch.values, given);
}

absl::StatusOr<OpList> Layers::End(bool own_kernels, const v1::Tensor* accepted) const {
  OpList list;
  Values given = {{"own_kernels", uint32_t{own_kernels}}};
  if (accepted != nullptr) given["accepted"] = *accepted;
  ABSL_RETURN_IF_ERROR(list.Add(model().end_step(), cache_, {&given}));
  return list;
}

}  // namespace attnprep
