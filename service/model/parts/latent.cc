#include <string>

#include "service/model/parts/parts.h"

namespace attnprep::service {
namespace {

// At most, gathered or as a query's head.
constexpr uint64_t kLatentRowBytes = 576 * sizeof(uint16_t);

bool IsPlain(v1::PageFormat format) {
  return format == v1::PAGE_FORMAT_BF16 || format == v1::PAGE_FORMAT_FP8;
}

Op<v1::RemapIndices> Remap(LayerBuilder& layer, v1::OpTemplate& list, const std::string& valid) {
  const bool pooled = layer.config().index_ratio() > 1;
  if (pooled) {
    Op<v1::ExpandPools> expand(list);
    expand.In("pools", "top_k").In("positions").In("valid", valid);
    expand.Out("indices_out", "top_k_tokens");
  }
  Op<v1::RemapIndices> op(list);
  op->set_pad_to(kIndexPadding);
  op->set_compact(true);
  op.Lookup(layer.Main()).In("token_to_request").In("positions").In("valid", valid);
  op.In("indices", pooled ? "top_k_tokens" : "top_k");
  op.Out("slots_out", "indices").Out("lengths_out", "lengths");
  return op;
}

// An FP8 query must be quantized whole, and so is always copied. Dense prefill has no such query.
void OfferQueryWithoutCopy(LayerBuilder& layer) {
  const bool quantized =
      layer.spec().kv_format() == v1::PAGE_FORMAT_FP8 && layer.type() != v1::LAYER_TYPE_DENSE;
  if (layer.config().qk_rope_head_dim() == 0 || layer.spec().engine_norms() || quantized) return;
  AddVariant(*layer.layer().mutable_prepare(), "q_rope_out", "q_nope", [&](v1::OpTemplate& edited) {
    Op<v1::RotateQuery> op(edited);
    layer.Rotate(op).In("q_rope").Slots(layer.Main(), "valid").Out("q_out", "q_rope_out");
    return false;
  });
}

}  // namespace

void AddLatent(LayerBuilder& layer) {
  const v1::ModelSpec& spec = layer.spec();
  const uint32_t rope_width = layer.config().qk_rope_head_dim();
  const bool plain = IsPlain(spec.kv_format());
  const PoolView& kv = layer.AddView("kv", spec.kv_format(), plain ? 512 + rope_width : 0, 1);
  Op<v1::MlaInsert> insert(*layer.layer().mutable_prepare());
  insert->set_eps(layer.config().rms_norm_eps());
  insert.In("latent").View(kv).Slots(kv);
  if (!spec.engine_norms()) {
    insert.In("norm_weight", layer.AddWeight("kv_norm", {512})).Optional("eps", "kv_norm_eps");
  }
  if (rope_width > 0) insert.In("k_rope");
  if (rope_width > 0 && !spec.engine_norms()) layer.Rotate(insert);
  layer.IfFp8(insert, "kv_scale");

  Op<v1::PackQuery> pack(*layer.layer().mutable_prepare());
  pack->set_padded_heads(spec.padded_heads());
  pack->set_pad_rope(rope_width == 0 && !plain);
  if (spec.kv_format() == v1::PAGE_FORMAT_FP8) pack->set_q_scale(1);
  pack.In("q_nope").Slots(kv, "valid").Out("q_out", "q_out");
  if (rope_width > 0) pack.In("q_rope");
  if (rope_width > 0 && !spec.engine_norms()) layer.Rotate(pack);
  layer.IfFp8(pack, "q_scale");
  layer.AddTokenBytes(kLatentRowBytes * spec.padded_heads());
}

void AddLatentReads(LayerBuilder& layer) {
  OfferQueryWithoutCopy(layer);
  v1::OpTemplate& list = *layer.layer().mutable_prefill();
  layer.CheckChunk(list);
  Op<v1::GatherPacked> gather(list);
  layer.Gather(gather, layer.Main());
  gather.In("row_starts", "chunk.row_starts").In("rows", "chunk.rows");
  layer.AddChunkBytes(kLatentRowBytes, {"rows"});

  const v1::ModelConfig& config = layer.config();
  if (config.index_topk() == 0) return;
  layer.layer().set_top_k(config.index_topk() / config.index_ratio());
  Remap(layer, list, "token_valid")
      .In("prefill_request", "token_places")
      .In("prefill_starts", "chunk.row_starts");
  // Pooled keys are first expanded to tokens, which takes as much again.
  layer.AddChunkBytes(
      sizeof(int32_t) * (config.index_topk() + kIndexPadding) * (config.index_ratio() > 1 ? 2 : 1),
      {"tokens"});

  Op decode = Remap(layer, *layer.layer().mutable_decode(), layer.Main().pool + ".slots");
  // FlashInfer, which reads the plain formats, takes no empty row without a rotary part.
  decode->set_raise_lengths(config.qk_rope_head_dim() == 0 && IsPlain(layer.spec().kv_format()));
  decode.Optional("raise_lengths", "safe_lengths");
  AddSelection(layer);
}

void AddFullKeys(LayerBuilder& layer) {
  Op<v1::ConcatKeys> op(*layer.layer().mutable_concat_keys());
  op.In("k_nope").In("k_rope").Out("k_out", "keys");
  // A long context is expanded a part at a time, so there is room for the chunk's own tokens.
  const uint64_t width = layer.config().qk_nope_head_dim() + layer.config().qk_rope_head_dim();
  layer.AddChunkBytes(sizeof(uint16_t) * width * layer.model().heads(), {"tokens"});
}

}  // namespace attnprep::service
