#include <cmath>
#include <string>

#include "service/model/parts/compressor.h"
#include "service/model/parts/parts.h"

namespace attnprep::service {
namespace {

constexpr uint32_t kKeyWidth = 128;
constexpr uint32_t kKeyBytes = 132;  // At most, for a key or a query's head, with its scale.
constexpr float kKeyEps = 1e-6F;     // The models fix it, whatever rms_norm_eps says.

const PoolView& AddKeyView(LayerBuilder& layer) {
  PoolView& keys =
      layer.AddView("index", layer.spec().index_format(), 0, layer.layer().index_ratio());
  keys.view.set_hadamard(layer.spec().hadamard());
  return keys;
}

const PoolView& NormKeys(LayerBuilder& layer, auto& op) {
  const PoolView& keys = AddKeyView(layer);
  op->set_eps(kKeyEps);
  op.In("k", "index_k").View(keys);
  if (layer.spec().engine_norms()) return keys;
  op.In("norm_weight", layer.AddWeight("index_norm", {kKeyWidth}));
  op.In("norm_bias", layer.AddWeight("index_norm_bias", {kKeyWidth}));
  return keys;
}

}  // namespace

const PoolView& AddTokenKeys(LayerBuilder& layer) {
  Op<v1::IndexKeyInsert> op(*layer.layer().mutable_prepare());
  const PoolView& keys = NormKeys(layer, op);
  op.Slots(keys);
  if (layer.spec().engine_norms()) return keys;
  op->set_rotation(layer.config().index_rotation());
  layer.Rotate(op);
  return keys;
}

const PoolView& AddPooledKeys(LayerBuilder& layer) {
  Op<v1::PoolIndexKeys> op(*layer.layer().mutable_prepare());
  const PoolView& keys = NormKeys(layer, op);
  op.In("gate", "index_gate").In("ape", layer.AddWeight("index_ape", {keys.ratio, kKeyWidth}));
  op.In("positions");
  AddState(layer, op, keys,
           layer.AddView("index_state", v1::PAGE_FORMAT_STATE, 2 * kKeyWidth, 1,
                         OpenGroupPool(keys.ratio)));
  return keys;
}

const PoolView& AddCompressedKeys(LayerBuilder& layer) {
  const PoolView& keys = AddKeyView(layer);
  AddCompressor(layer, keys, kKeyWidth, "index_");
  return keys;
}

const PoolView& AddLatentKeys(LayerBuilder& layer) {
  const PoolView& keys = AddKeyView(layer);
  v1::OpTemplate& list = *layer.layer().mutable_prepare()->add_variants();
  list.set_selector("index_k");
  Op<v1::IndexKeyInsert> op(list);
  op->set_rms_norm(true);
  op->set_eps(layer.config().rms_norm_eps());
  op->set_ratio(keys.ratio);
  op->set_rotation(layer.config().index_rotation());
  layer.Rotate(op).In("k", "index_k").View(keys).In("slots", AddRowSlots(layer, keys));
  op.In("norm_weight", layer.AddWeight("index_norm", {kKeyWidth}));
  return keys;
}

void AddIndexer(LayerBuilder& layer, const PoolView& keys) {
  const v1::ModelConfig& config = layer.config();
  Op<v1::IndexQuery> query(*layer.layer().mutable_prepare());
  query->set_rotation(config.index_rotation());
  // Not left to the tensor's shape, so that an engine may split the indexer's heads among ranks.
  query->set_head_scale(static_cast<float>(1 / std::sqrt(config.index_n_heads())));
  query.In("q", "index_q").In("weights", "index_weights").View(keys);
  query.Slots(layer.Main(), "valid").Out("values_out", "index_q_out");
  query.Out("weights_out", "index_weights_out");
  if (config.index_rotation() != v1::ROTATION_UNSPECIFIED) layer.Rotate(query);
  if (keys.view.format() == v1::PAGE_FORMAT_INDEX_MXFP4) query.Out("scales_out", "index_q_scales");
  layer.AddTokenBytes(uint64_t{kKeyBytes} * config.index_n_heads());

  v1::OpTemplate& list = *layer.layer().mutable_prefill_keys();
  layer.CheckChunk(list);
  Op<v1::GatherIndexKeys> gather(list);
  gather.Lookup(keys);
  gather.In("requests", "table_rows").In("row_starts", "chunk.key_starts").In("rows", "chunk.keys");
  gather.Out("values_out", "index_keys").Out("scales_out", "index_key_scales");
  layer.AddChunkBytes(kKeyBytes, {"keys"});
}

void AddSelection(LayerBuilder& layer) {
  if (layer.layer().prefill_keys().ops().empty()) return;
  const v1::ModelConfig& config = layer.config();
  const uint32_t index = layer.layer().index(), blocks = config.candidate_topk_blocks();
  const bool gives_candidates = blocks > 0 && index == config.candidate_source_layer_id();
  const bool takes_candidates = blocks > 0 && index > config.candidate_source_layer_id();
  const auto select_in = [&](v1::OpTemplate& list, const std::string& valid) {
    v1::OpTemplate& variant = AddVariant(list, "scores", "top_k", [&](v1::OpTemplate& edited) {
      const auto select = [&](uint32_t count, std::string_view out) {
        Op<v1::SelectTopK> op(edited);
        op->set_top_k(count);
        op->set_ratio(layer.layer().index_ratio());
        op.In("scores").In("positions").Optional("starts", "score_starts").In("valid", valid);
        return op.Out("indices_out", out);
      };
      if (gives_candidates) {
        select(blocks, "candidates_out")->set_block(config.candidate_block_size());
      }
      Op op = select(layer.layer().top_k(), "top_k_out");
      if (takes_candidates) {
        op->set_block(config.candidate_block_size());
        op.In("candidates").Optional("compact_scores", "compact_scores");
      }
      return true;
    });
    for (v1::Hole& hole : *variant.mutable_holes()) {
      if (hole.name() == "top_k") hole.set_name("top_k_out");
    }
  };
  select_in(*layer.layer().mutable_decode(), layer.Main().pool + ".slots");
  select_in(*layer.layer().mutable_prefill(), "token_valid");
  layer.AddChunkBytes(sizeof(int32_t) * (layer.layer().top_k() + (gives_candidates ? blocks : 0)),
                      {"tokens"});
}

}  // namespace attnprep::service
