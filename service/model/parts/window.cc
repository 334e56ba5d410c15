#include <string>

#include "base/round.h"
#include "service/model/parts/parts.h"
#include "service/model/spec.h"

namespace attnprep::service {
namespace {

constexpr uint64_t kWindowRowBytes = 512 * sizeof(uint16_t);  // Gathered, or as a query's head.

// All but the rows themselves.
Op<v1::QNormRopeKvInsert> InsertWindowRows(LayerBuilder& layer, v1::OpTemplate& list) {
  Op<v1::QNormRopeKvInsert> op(list);
  op->set_eps(layer.config().rms_norm_eps());
  layer.Rotate(op).View(layer.Main()).Slots(layer.Main());
  if (!layer.spec().engine_norms()) op.In("kv_norm_weight", LayerName(layer.layer(), "kv_norm"));
  layer.IfFp8(op, "kv_scale");
  return op;
}

void MapSelectedRows(LayerBuilder& layer, const PoolView& rows) {
  layer.layer().set_top_k(layer.config().index_topk());
  Op<v1::GlobalTopK> op(*layer.layer().mutable_decode());
  op->set_pad_to(64);
  op->set_ratio(rows.ratio);
  layer.IndexMap(op, rows).In("indices", "top_k").In("positions");
  op.Out("slots_out", "indices").Out("lengths_out", "lengths");
}

void MapAllRows(LayerBuilder& layer, const PoolView& rows) {
  const std::string name = absl::StrCat("ratio", rows.ratio);
  if (HasHole(layer.model().decode_step(), name + "_indices")) return;
  Op<v1::CompressedIndices> op(*layer.model().mutable_decode_step());
  op->set_ratio(rows.ratio);
  op->set_width(RoundUp(layer.spec().max_context(), uint64_t{rows.ratio} * kIndexPadding) /
                rows.ratio);
  layer.IndexMap(op, rows).In("positions").Optional("width", name + "_width");
  op.Out("slots_out", name + "_indices").Out("lengths_out", name + "_lengths");
}

}  // namespace

void AddWindow(LayerBuilder& layer, QueryNorm norm) {
  // A token counts towards its own window, but a block does not.
  const uint32_t history = layer.config().sliding_window() - !layer.config().block_window();
  const PoolView& window = layer.AddView(
      "window", layer.spec().kv_format(), 0, 1,
      {.name = "window", .page_tokens = 64, .group = 1, .overlap = history, .history = history});
  if (!layer.spec().engine_norms()) layer.AddWeight("kv_norm", {512});
  Op op = InsertWindowRows(layer, *layer.layer().mutable_prepare());
  op->set_padded_heads(layer.spec().padded_heads());
  op->set_skip_q_norm(norm == QueryNorm::kNone);
  op.In("q").In("kv").Out("q_out", "q_out");
  layer.IfFp8(op, "q_scale_inv");
  layer.AddTokenBytes(kWindowRowBytes * op->padded_heads());

  Op<v1::UnrotateOutput> finish(*layer.layer().mutable_finish());
  layer.Rotate(finish).In("attention").Slots(window, "valid");
  for (const char* name : {"group_heads", "scale_group", "packed_scales", "bf16"}) {
    finish.Optional(name, name);
  }
  finish.Out("values_out", "values_out").Out("scales_out", "scales_out");

  if (HasHole(layer.model().decode_step(), "window_indices")) return;
  Op<v1::WindowIndices> map(*layer.model().mutable_decode_step());
  map->set_window(layer.config().sliding_window());
  layer.IndexMap(map, window).In("positions");
  map.Out("slots_out", "window_indices").Out("lengths_out", "window_lengths");
}

void AddDraftBlocks(LayerBuilder& layer) {
  AddVariant(*layer.layer().mutable_prepare(), "context_kv", "kv", [&](v1::OpTemplate& edited) {
    InsertWindowRows(layer, edited).In("kv", "context_kv");
    return false;
  });
  Op<v1::BlockWindowIndices> map(*layer.layer().mutable_decode());
  map->set_window(layer.config().sliding_window());
  map->set_max_block(kMaxDraftTokens);
  layer.IndexMap(map, layer.Main()).In("positions").Optional("max_block", "max_block");
  map.Out("slots_out", "indices").Out("lengths_out", "lengths");
}

void AddWindowReads(LayerBuilder& layer) {
  const bool selects = layer.Find("index") != nullptr;
  v1::OpTemplate& list = *layer.layer().mutable_prefill();
  layer.CheckChunk(list);
  if (const PoolView* rows = layer.Find("compressed")) {
    selects ? MapSelectedRows(layer, *rows) : MapAllRows(layer, *rows);
    Op<v1::GatherPadded> compressed(list);
    compressed->set_ratio(rows->ratio);
    layer.Gather(compressed, *rows);
    compressed.In("out_rows", "chunk.request_rows");
  }
  Op<v1::GatherPadded> window(list);
  layer.Gather(window, layer.Main());
  window.In("out_rows", "chunk.request_rows").In("offset", "chunk.window_offset");
  window.In("gather_lens", "chunk.gather_lens");
  layer.AddChunkBytes(kWindowRowBytes, {"requests", "request_rows"});

  Op<v1::CombineTopKWindow> op(list);
  op->set_ratio(layer.layer().ratio());
  op->set_window(layer.config().sliding_window());
  op.In("query_starts", "chunk.query_starts").In("seq_lens", "chunk.seq_lens");
  op.In("gather_lens", "chunk.gather_lens").In("request_rows", "chunk.request_rows");
  op.In("window_offset", "chunk.window_offset").In("valid", "token_valid");
  op.Optional("bounded", "chunk.bounded");
  op.Out("indices_out", "indices").Out("lengths_out", "lengths");
  layer.AddChunkBytes(sizeof(int32_t) * (layer.layer().top_k() + op->window() + kIndexPadding),
                      {"tokens"});
  if (selects) {
    op.In("indices", "top_k");
    AddSelection(layer);
  } else {
    // A token takes all compressed rows, of which there are at most that many.
    op.In("tokens", "chunk.tokens").In("top_k", "chunk.window_offset");
    layer.AddChunkBytes(sizeof(int32_t), {"tokens", "window_offset"});
  }
}

}  // namespace attnprep::service
