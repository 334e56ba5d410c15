#include "tests/model/toy_engine.h"

#include <bit>
#include <cstring>
#include <functional>
#include <numeric>
#include <random>

#include "absl/strings/str_format.h"
#include "tests/service/fixture.h"

namespace attnprep::test {
namespace {

constexpr size_t kNoise = 1 << 17;  // Twice the largest weight.

struct Noise {
  std::vector<float> fp32;
  std::vector<uint16_t> bf16;
};

const Noise& TheNoise() {
  static const Noise kValues = [] {
    std::mt19937 random(1);
    std::normal_distribution<float> normal;
    Noise noise;
    for (size_t i = 0; i < kNoise; ++i) {
      noise.bf16.push_back(std::bit_cast<uint32_t>(normal(random)) >> 16);
      noise.fp32.push_back(std::bit_cast<float>(uint32_t{noise.bf16.back()} << 16));
    }
    return noise;
  }();
  return kValues;
}

std::vector<int32_t> Int32s(const std::string& bytes) {
  std::vector<int32_t> values(bytes.size() / sizeof(int32_t));
  std::memcpy(values.data(), bytes.data(), bytes.size());
  return values;
}

// Row i of a dense int32 tensor, with its axis kept.
v1::Tensor RowOf(const v1::Tensor& tensor, int64_t i) {
  const int64_t width = tensor.shape_size() > 1 ? *tensor.shape().rbegin() : 1;
  const std::vector<int64_t> shape =
      tensor.shape_size() > 1 ? std::vector<int64_t>{1, width} : std::vector<int64_t>{1};
  return runtime::DenseTensor(tensor.region(), i * width * sizeof(int32_t), tensor.dtype(), shape);
}

ModelRunner Attach(const std::shared_ptr<Client>& client, const std::string& name,
                   const v1::ModelSpec& spec) {
  const bool existed = client->OpenCache(name).ok();
  v1::CreateCacheRequest request;
  request.set_name(name);
  request.set_open_existing(true);
  *request.mutable_model() = spec;
  ModelRunner runner =
      Must(ModelRunner::Create(client, Must(client->CreateCache(request)), nullptr));
  if (existed) return runner;
  for (const v1::Layer& layer : runner.layers().model().layers()) {
    for (const std::string& weight : layer.weights()) {
      const v1::Tensor tensor =
          Must(runner.cache().Tensor(absl::StrFormat("layers.%d.%s", layer.index(), weight)));
      const int64_t size =
          std::reduce(tensor.shape().begin(), tensor.shape().end(), 1, std::multiplies());
      CHECK_OK(runner.SetWeight(layer.index(), weight,
                                ToyEngine::Input(layer.index(), weight, 0, size)));
    }
  }
  return runner;
}

}  // namespace

TokenIds Ids(uint32_t first, uint32_t count) {
  TokenIds ids(count);
  std::iota(ids.begin(), ids.end(), first);
  return ids;
}

v1::ModelSpec ToySpec(std::string_view model_type) {
  const bool next = model_type == "glm5_next";
  const char* layers =
      model_type == "deepseek_v4"   ? R"("compress_ratios": [0, 4, 128])"
      : model_type == "glm_moe_dsa" ? R"("index_topk_pattern": "FSF")"
      : next ? R"("layer_types": ["full_attention", "linear_attention", "full_attention"])"
             : R"("index_topk_freq": 1)";
  v1::ModelSpec spec;
  spec.set_config_json(absl::StrFormat(
      R"({"model_type": "%s", "num_hidden_layers": 3, %s, "num_attention_heads": 1, "head_dim": 512,
          "kv_lora_rank": 512, "qk_nope_head_dim": 128, "qk_rope_head_dim": %d, "index_n_heads": 2,
          "index_head_dim": 128, "index_topk": %d, "index_kpool": 4, "sliding_window": 128,
          "rms_norm_eps": 1e-6, "max_position_embeddings": 1024, "rope_theta": 10000,
          "compress_rope_theta": 160000})",
      model_type, layers, next ? 0 : 64, model_type == "deepseek_v4" ? 256 : 1024));
  spec.set_managed(true);
  spec.set_padded_heads(1);
  spec.set_max_draft_tokens(6);
  spec.set_max_sequences(8);
  spec.set_max_step_tokens(1024);
  return spec;
}

void PrintTo(const ToyEngine::Seen& seen, std::ostream* out) {
  const std::hash<std::string> hash;
  *out << absl::StrFormat("%d bytes of rows (hash %x), %d of keys (hash %x)", seen.rows.size(),
                          hash(seen.rows), seen.index_keys.size(), hash(seen.index_keys));
}

ToyEngine::ToyEngine(const std::shared_ptr<Client>& client, const std::string& name,
                     const v1::ModelSpec& spec)
    : client_(client), runner_(Attach(client, name, spec)), sequences_(client->channel(), name) {}

std::span<const float> ToyEngine::Input(uint32_t layer, std::string_view name, uint32_t id,
                                        size_t width) {
  const size_t start =
      std::hash<std::string_view>()(name) + size_t{layer} * 1009 + size_t{id} * 40503;
  return std::span(TheNoise().fp32).subspan(start % (kNoise / 2), width);
}

Values ToyEngine::Inputs(const v1::Layer& layer, const TokenIds& tokens) const {
  // Of one token.
  const std::map<std::string, std::vector<int64_t>> shapes = {
      {"q", {1, 512}},
      {"kv", {512}},
      {"kv_score", {layer.ratio() == 4 ? 2048 : 1024}},
      {"q_nope", {1, 512}},
      {"latent", {512}},
      {"index_kv_score", {512}},
      {"q_rope", {1, 64}},
      {"k_rope", {64}},
      {"index_k", {128}},
      {"index_q", {2, 128}},
      {"index_weights", {2}},
      {"index_gate", {128}}};
  Values values;
  for (const v1::Hole& hole : layer.prepare().holes()) {
    const auto found = shapes.find(hole.name());
    if (found == shapes.end()) continue;
    std::vector<int64_t> shape = found->second;
    const size_t width = std::reduce(shape.begin(), shape.end(), 1, std::multiplies());
    const bool fp32 = hole.name().ends_with("kv_score");
    shape.insert(shape.begin(), std::ssize(tokens));
    v1::Tensor tensor =
        runtime::DenseTensor(0, 0, fp32 ? v1::DATA_TYPE_FLOAT32 : v1::DATA_TYPE_BFLOAT16, shape);
    std::string& data = *tensor.mutable_data();
    for (const uint32_t id : tokens) {
      const float* row = Input(layer.index(), hole.name(), id, width).data();
      const void* bytes =
          fp32 ? static_cast<const void*>(row) : &TheNoise().bf16[row - TheNoise().fp32.data()];
      data.append(static_cast<const char*>(bytes), width * (fp32 ? 4 : 2));
    }
    values.emplace(hole.name(), std::move(tensor));
  }
  return values;
}

// Only each request's last token selects anything.
Values ToyEngine::TopK(const v1::Layer& layer, const Batch& batch, uint32_t first, uint32_t count,
                       size_t rows) const {
  if (layer.top_k() == 0) return {};
  v1::Tensor top_k =
      runtime::DenseTensor(0, 0, v1::DATA_TYPE_INT32, {static_cast<int64_t>(rows), layer.top_k()});
  top_k.mutable_data()->assign(rows * layer.top_k() * sizeof(int32_t), '\xFF');
  for (uint32_t b = first, end = 0; b < first + count; ++b) {
    end += batch.tokens[b];
    const TokenIds all = Ids(
        0, (batch.starts[b] + batch.tokens[b]) / runner_.layers().model().config().index_ratio());
    std::memcpy(top_k.mutable_data()->data() + (end - 1) * sizeof(int32_t) * layer.top_k(),
                all.data(), all.size() * sizeof(int32_t));
  }
  return {{"top_k", top_k}};
}

// Decodes the rows at a token's slots, by taking its indices for a block table.
std::string ToyEngine::RowsAt(const v1::Layer& layer, std::string_view role, const Outputs& outputs,
                              const std::string& prefix, uint32_t token) {
  const v1::Tensor length = RowOf(*outputs.Find(prefix + "lengths"), token);
  v1::RunRequest call;
  v1::GatherPadded& gather = *call.add_ops()->mutable_gather_padded();
  *gather.mutable_view() =
      runner_.cache().View(absl::StrFormat("layers.%d.%s", layer.index(), role));
  *gather.mutable_block_table()->mutable_table() = RowOf(*outputs.Find(prefix + "indices"), token);
  gather.mutable_block_table()->set_page_rows(1);
  *gather.mutable_seq_lens() = length;
  gather.set_out_rows(Int32s(Must(client_->Read(length)))[0]);
  call.set_reply(v1::REPLY_DATA);
  return Must(client_->Send(call)).response().outputs(0).tensor().data();
}

void ToyEngine::LookInDecode(const v1::Layer& layer, const Batch& batch, const Outputs& shared,
                             std::vector<Sight>& sights) {
  if (batch.decode_requests == 0) return;
  const size_t rows =
      batch.decode_requests == batch.tokens.size()
          ? std::get<v1::Tensor>(batch.values.at("positions")).shape(0)
          : std::reduce(batch.tokens.begin(), batch.tokens.begin() + batch.decode_requests);
  const Outputs outputs =
      Must(runner_.Decode(layer.index(), TopK(layer, batch, 0, batch.decode_requests, rows)));
  for (uint32_t b = 0, end = 0; b < batch.decode_requests; ++b) {
    end += batch.tokens[b];
    std::string& seen = sights[b].emplace_back().rows;
    if (runner_.layers().model().config().sliding_window() == 0) {
      seen = RowsAt(layer, "kv", outputs, "", end - 1);
      continue;
    }
    if (layer.ratio() == 4) seen = RowsAt(layer, "compressed", outputs, "", end - 1);
    if (layer.ratio() == 128) seen = RowsAt(layer, "compressed", shared, "ratio128_", end - 1);
    seen += RowsAt(layer, "window", shared, "window_", end - 1);
  }
}

void ToyEngine::LookInPrefill(const v1::Layer& layer, const Batch& batch, uint64_t chunk_bytes,
                              std::vector<Sight>& sights) {
  for (const Chunk& chunk : Must(runner_.Chunks(layer.index(), chunk_bytes))) {
    const Outputs keys = Must(runner_.PrefillKeys(layer.index(), chunk));
    const Outputs outputs = Must(
        runner_.Prefill(layer.index(), chunk,
                        TopK(layer, batch, chunk.first_request, chunk.requests, chunk.tokens)));
    const v1::Tensor& gathered = *outputs.Find("gathered_kv");
    const std::string kv = Must(client_->Read(gathered));
    const size_t row_bytes = 2 * *gathered.shape().rbegin();
    for (uint32_t i = 0, end = 0; i < chunk.requests; ++i) {
      end += batch.tokens[chunk.first_request + i];
      Seen& seen = sights[chunk.first_request + i].emplace_back();
      std::vector<int32_t> indices =
          Int32s(Must(client_->Read(RowOf(*outputs.Find("indices"), end - 1))));
      indices.resize(Int32s(Must(client_->Read(RowOf(*outputs.Find("lengths"), end - 1))))[0]);
      for (const int32_t row : indices) seen.rows += kv.substr(row * row_bytes, row_bytes);
      for (const char* name : {"index_keys", "index_key_scales"}) {
        const v1::Tensor* tensor = keys.Find(name);
        if (tensor == nullptr) continue;
        seen.index_keys +=
            Must(client_->Read(*tensor))
                .substr(chunk.key_starts[i] * tensor->shape(1),
                        (chunk.key_starts[i + 1] - chunk.key_starts[i]) * tensor->shape(1));
      }
    }
  }
}

std::vector<ToyEngine::Sight> ToyEngine::Run(const Batch& batch,
                                             const std::vector<TokenIds>& tokens,
                                             const Options& options) {
  TokenIds all;
  for (const TokenIds& ids : tokens) all.insert(all.end(), ids.begin(), ids.end());
  all.resize(std::get<v1::Tensor>(batch.values.at("positions")).shape(0));
  std::vector<Sight> sights(tokens.size());
  const Outputs* shared = Must(runner_.Begin(batch));
  for (int done = 0; const v1::Layer& layer : runner_.layers().model().layers()) {
    if (done++ == options.layers) return sights;
    Must(runner_.Prepare(layer.index(), Inputs(layer, all)));
    if (!options.look) continue;
    LookInDecode(layer, batch, *shared, sights);
    LookInPrefill(layer, batch, options.chunk_bytes, sights);
  }
  v1::Tensor accepted =
      runtime::DenseTensor(0, 0, v1::DATA_TYPE_INT32, {std::ssize(options.accepted)});
  accepted.set_data(options.accepted.data(), std::span(options.accepted).size_bytes());
  CHECK_OK(runner_.End(false, options.accepted.empty() ? nullptr : &accepted));
  return sights;
}

std::vector<ToyEngine::Sight> ToyEngine::Run(const v1::Step& step,
                                             const std::vector<TokenIds>& tokens,
                                             const Options& options) {
  return Run(runner_.layers().BatchOf(step, options.decode_requests), tokens, options);
}

void ToyEngine::FillPages(char byte) {
  constexpr uint64_t kPiece = 1 << 20;
  const v1::Model& model = runner_.layers().model();
  CHECK_GT(model.shared_bytes(), 0);
  uint64_t at = std::ranges::max(model.pools(), {}, &v1::Pool::page_bytes).page_bytes();
  for (; at < model.shared_bytes(); at += kPiece) {
    const std::string piece(std::min(kPiece, model.shared_bytes() - at), byte);
    CHECK_OK(client_->Write(
        runner_.cache().slab().Tensor(v1::DATA_TYPE_UINT8, {std::ssize(piece)}, at), piece));
  }
}

void ToyEngine::Extend(uint64_t sequence, const TokenIds& tokens, uint32_t checkpoint) {
  const v1::Step step =
      Must(sequences_.Append({{sequence, static_cast<uint32_t>(tokens.size()), checkpoint}}));
  Run(step, {tokens}, {});
  Must(sequences_.Commit(step.step()));
}

absl::Status ToyEngine::TryExtend(uint64_t sequence, const TokenIds& tokens) {
  ABSL_ASSIGN_OR_RETURN(const v1::Step step,
                        sequences_.Append({{sequence, static_cast<uint32_t>(tokens.size())}}));
  ABSL_RETURN_IF_ERROR(runner_.Begin(runner_.layers().BatchOf(step, 0)).status());
  for (const v1::Layer& layer : runner_.layers().model().layers()) {
    ABSL_RETURN_IF_ERROR(runner_.Prepare(layer.index(), Inputs(layer, tokens)).status());
  }
  ABSL_RETURN_IF_ERROR(runner_.End());
  return sequences_.Commit(step.step()).status();
}

ToyEngine::Sight ToyEngine::Peek(uint64_t sequence, const TokenIds& tokens) {
  const v1::Step step = Must(sequences_.Append({{sequence, static_cast<uint32_t>(tokens.size())}}));
  Sight sight = Run(step, {tokens}, {.look = true})[0];
  Must(sequences_.Commit(step.step(), {0}));
  return sight;
}

}  // namespace attnprep::test
