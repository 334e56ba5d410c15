#include <string>

#include "base/round.h"
#include "service/model/parts/parts.h"

namespace attnprep::service {
namespace {

constexpr uint64_t kWindowRowBytes = 512 * sizeof(uint16_t);  // Gathered, or as a query's head.

void MapSelectedRows(LayerBuilder& layer, const PoolView& rows) {
  layer.layer().set_top_k(layer.config().index_topk());
  Op op(*layer.layer().mutable_decode(), "global_topk");
  v1::GlobalTopK& m = *op->mutable_global_topk();
  m.set_pad_to(64);
  m.set_ratio(rows.ratio);
  layer.IndexMap(op, m, rows).In("indices", "top_k").In("positions");
  op.Out("slots_out", "indices").Out("lengths_out", "lengths");
}

void MapAllRows(LayerBuilder& layer, const PoolView& rows) {
  const std::string name = absl::StrCat("ratio", rows.ratio);
  if (HasHole(layer.model().decode_step(), name + "_indices")) return;
  Op op(*layer.model().mutable_decode_step(), "compressed_indices");
  v1::CompressedIndices& m = *op->mutable_compressed_indices();
  m.set_ratio(rows.ratio);
  m.set_width(RoundUp(layer.spec().max_context(), uint64_t{rows.ratio} * kIndexPadding) /
              rows.ratio);
  layer.IndexMap(op, m, rows).In("positions").Optional("width", name + "_width");
  op.Out("slots_out", name + "_indices").Out("lengths_out", name + "_lengths");
}

}  // namespace

void AddWindow(LayerBuilder& layer) {
  const uint32_t history = layer.config().sliding_window() - 1;
  const PoolView& window = layer.AddView(
      "window", layer.spec().kv_format(), 0, 1,
      {.name = "window", .page_tokens = 64, .group = 1, .overlap = history, .history = history});
  Op op(*layer.layer().mutable_prepare(), "qnorm_rope_kv_insert");
  v1::QNormRopeKvInsert& m = *op->mutable_qnorm_rope_kv_insert();
  m.set_eps(layer.config().rms_norm_eps());
  m.set_padded_heads(layer.spec().padded_heads());
  layer.Rotate(op).In("q").In("kv").View(m.mutable_view(), window).Slots(window);
  op.Out("q_out", "q_out");
  if (!layer.spec().engine_norms()) op.In("kv_norm_weight", layer.AddWeight("kv_norm", {512}));
  layer.IfFp8(op, "q_scale_inv");
  layer.IfFp8(op, "kv_scale");
  layer.AddTokenBytes(kWindowRowBytes * m.padded_heads());

  if (HasHole(layer.model().decode_step(), "window_indices")) return;
  Op map(*layer.model().mutable_decode_step(), "window_indices");
  map->mutable_window_indices()->set_window(layer.config().sliding_window());
  layer.IndexMap(map, *map->mutable_window_indices(), window).In("positions");
  map.Out("slots_out", "window_indices").Out("lengths_out", "window_lengths");
}

void AddWindowReads(LayerBuilder& layer) {
  const bool selects = layer.Find("index") != nullptr;
  v1::OpTemplate& list = *layer.layer().mutable_prefill();
  layer.CheckChunk(list);
  if (const PoolView* rows = layer.Find("compressed")) {
    selects ? MapSelectedRows(layer, *rows) : MapAllRows(layer, *rows);
    Op compressed(list, "gather_padded");
    compressed->mutable_gather_padded()->set_ratio(rows->ratio);
    layer.Gather(compressed, *compressed->mutable_gather_padded(), *rows);
    compressed.In("out_rows", "chunk.request_rows");
  }
  Op window(list, "gather_padded");
  layer.Gather(window, *window->mutable_gather_padded(), layer.Main());
  window.In("out_rows", "chunk.request_rows").In("offset", "chunk.window_offset");
  window.In("gather_lens", "chunk.gather_lens");
  layer.AddChunkBytes(kWindowRowBytes, {"requests", "request_rows"});

  Op op(list, "combine_topk_window");
  v1::CombineTopKWindow& m = *op->mutable_combine_topk_window();
  m.set_ratio(layer.layer().ratio());
  m.set_window(layer.config().sliding_window());
  op.In("query_starts", "chunk.query_starts").In("seq_lens", "chunk.seq_lens");
  op.In("gather_lens", "chunk.gather_lens").In("request_rows", "chunk.request_rows");
  op.In("window_offset", "chunk.window_offset").In("valid", "token_valid");
  op.Out("indices_out", "indices").Out("lengths_out", "lengths");
  layer.AddChunkBytes(sizeof(int32_t) * (layer.layer().top_k() + m.window() + kIndexPadding),
                      {"tokens"});
  if (selects) {
    op.In("indices", "top_k");
  } else {
    // A token takes all compressed rows, of which there are at most that many.
    op.In("tokens", "chunk.tokens").In("top_k", "chunk.window_offset");
    layer.AddChunkBytes(sizeof(int32_t), {"tokens", "window_offset"});
  }
}

}  // namespace attnprep::service
