#include <cmath>

#include "service/model/parts/compressor.h"
#include "service/model/parts/parts.h"

namespace attnprep::service {
namespace {

constexpr uint32_t kKeyWidth = 128;
constexpr uint32_t kKeyBytes = 132;  // At most, for a key or a query's head, with its scale.
constexpr float kKeyEps = 1e-6F;     // The models fix it, whatever rms_norm_eps says.

const PoolView& AddKeyView(LayerBuilder& layer) {
  PoolView& keys =
      layer.AddView("index", layer.spec().index_format(), 0, layer.config().index_ratio());
  keys.view.set_hadamard(layer.spec().hadamard());
  return keys;
}

template <typename Message>
const PoolView& NormKeys(LayerBuilder& layer, Op& op, Message& m) {
  const PoolView& keys = AddKeyView(layer);
  m.set_eps(kKeyEps);
  op.In("k", "index_k").View(m.mutable_view(), keys);
  if (layer.spec().engine_norms()) return keys;
  op.In("norm_weight", layer.AddWeight("index_norm", {kKeyWidth}));
  op.In("norm_bias", layer.AddWeight("index_norm_bias", {kKeyWidth}));
  return keys;
}

}  // namespace

const PoolView& AddTokenKeys(LayerBuilder& layer) {
  Op op(*layer.layer().mutable_prepare(), "index_key_insert");
  v1::IndexKeyInsert& m = *op->mutable_index_key_insert();
  const PoolView& keys = NormKeys(layer, op, m);
  op.Slots(keys);
  if (layer.spec().engine_norms()) return keys;
  m.set_rotation(layer.config().index_rotation());
  layer.Rotate(op);
  return keys;
}

const PoolView& AddPooledKeys(LayerBuilder& layer) {
  Op op(*layer.layer().mutable_prepare(), "pool_index_keys");
  v1::PoolIndexKeys& m = *op->mutable_pool_index_keys();
  const PoolView& keys = NormKeys(layer, op, m);
  op.In("gate", "index_gate").In("ape", layer.AddWeight("index_ape", {keys.ratio, kKeyWidth}));
  op.In("positions");
  const PoolSpec pool = {.name = absl::StrCat("state", keys.ratio),
                         .page_tokens = keys.ratio,
                         .group = keys.ratio,
                         .history = keys.ratio - 1,
                         .state = true};
  AddState(layer, op, *m.mutable_state(), keys,
           layer.AddView("index_state", v1::PAGE_FORMAT_STATE, 2 * kKeyWidth, 1, pool));
  return keys;
}

const PoolView& AddCompressedKeys(LayerBuilder& layer) {
  const PoolView& keys = AddKeyView(layer);
  AddCompressor(layer, keys, kKeyWidth, "index_");
  return keys;
}

void AddIndexer(LayerBuilder& layer, const PoolView& keys) {
  const v1::ModelConfig& config = layer.config();
  Op query(*layer.layer().mutable_prepare(), "index_query");
  v1::IndexQuery& m = *query->mutable_index_query();
  m.set_rotation(config.index_rotation());
  // Not left to the tensor's shape, so that an engine may split the indexer's heads among ranks.
  m.set_head_scale(static_cast<float>(1 / std::sqrt(config.index_n_heads())));
  query.In("q", "index_q").In("weights", "index_weights").View(m.mutable_view(), keys);
  query.Slots(layer.Main(), "valid").Out("values_out", "index_q_out");
  query.Out("weights_out", "index_weights_out");
  if (config.index_rotation() != v1::ROTATION_UNSPECIFIED) layer.Rotate(query);
  if (keys.view.format() == v1::PAGE_FORMAT_INDEX_MXFP4) query.Out("scales_out", "index_q_scales");
  layer.AddTokenBytes(uint64_t{kKeyBytes} * config.index_n_heads());

  v1::OpTemplate& list = *layer.layer().mutable_prefill_keys();
  layer.CheckChunk(list);
  Op gather(list, "gather_index_keys");
  LayerBuilder::Lookup(gather, *gather->mutable_gather_index_keys(), keys);
  gather.In("requests", "table_rows").In("row_starts", "chunk.key_starts").In("rows", "chunk.keys");
  gather.Out("values_out", "index_keys").Out("scales_out", "index_key_scales");
  layer.AddChunkBytes(kKeyBytes, {"keys"});
}

}  // namespace attnprep::service
