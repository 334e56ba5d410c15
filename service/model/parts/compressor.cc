#include "service/model/parts/compressor.h"

#include <algorithm>
#include <string>

#include "service/model/parts/parts.h"

namespace attnprep::service {

std::string AddRowSlots(LayerBuilder& layer, const PoolView& rows) {
  std::string slots = absl::StrCat("ratio", rows.ratio, ".slots");
  if (HasHole(layer.model().step(), slots)) return slots;
  Op<v1::CompressedSlots> map(*layer.model().mutable_step());
  map->set_ratio(rows.ratio);
  layer.IndexMap(map, rows).In("positions").Out("slots_out", slots);
  return slots;
}

PoolSpec OpenGroupPool(uint32_t ratio) {
  return {.name = absl::StrCat("state", ratio),
          .page_tokens = ratio,
          .group = ratio,
          .history = ratio - 1,
          .state = true};
}

Op<v1::Compress> AddCompressor(LayerBuilder& layer, const PoolView& rows, uint32_t width,
                               std::string_view prefix) {
  const auto name = [&](std::string_view rest) { return absl::StrCat(prefix, rest); };
  // At ratio 4 a row also takes in the group before its own, so a token brings twice the values.
  const bool overlaps = rows.ratio == 4;
  const bool online = !overlaps && !layer.spec().row_state();
  const uint32_t values = overlaps ? 2 * width : width;
  const uint32_t overlap = overlaps ? rows.ratio : 0;
  const PoolView& state =
      layer.AddView(name("state"), online ? v1::PAGE_FORMAT_ONLINE_STATE : v1::PAGE_FORMAT_STATE,
                    online ? 0 : 2 * values, 1,
                    {.name = absl::StrCat("state", rows.ratio),
                     .page_tokens = online ? 1 : std::min(rows.ratio, 8U),
                     .group = rows.ratio,
                     .overlap = overlap,
                     .history = online ? 1 : rows.ratio + overlap - 1,
                     .state = true});

  Op<v1::Compress> op(*layer.layer().mutable_prepare());
  op->set_ratio(rows.ratio);
  op->set_eps(layer.config().rms_norm_eps());
  op->set_ape_by_member(layer.spec().ape_by_member() && overlaps);
  layer.Rotate(op).In("kv_score", name("kv_score")).View(rows);
  op.In("ape", layer.AddWeight(name("ape"), {rows.ratio, values}));
  op.In("norm_weight", layer.AddWeight(name("compress_norm"), {width}));
  AddState(layer, op, rows, state);
  return op;
}

void AddCompressedKv(LayerBuilder& layer, uint32_t ratio) {
  layer.SetRatio(ratio);
  Op op = AddCompressor(layer, layer.AddView("compressed", layer.spec().kv_format(), 0, ratio), 512,
                        "");
  layer.IfFp8(op, "kv_scale");
}

void AddCompressedLatent(LayerBuilder& layer, uint32_t ratio) {
  constexpr uint32_t kWidth = 512;
  const v1::ModelSpec& spec = layer.spec();
  const bool mixed = spec.compressed_format() != v1::PAGE_FORMAT_UNSPECIFIED;
  layer.SetRatio(ratio);
  const PoolView& rows =
      layer.AddView("compressed", mixed ? spec.compressed_format() : spec.kv_format(), 0, ratio);
  Op<v1::CompressLatent> op(*layer.layer().mutable_prepare());
  op->set_ratio(ratio);
  op->set_eps(layer.config().rms_norm_eps());
  layer.Rotate(op).In("kv_score").View(rows).Out("latent_out", "latent_out");
  op.In("norm_weight", layer.AddWeight("compress_norm", {kWidth}));
  layer.IfFp8(op, "kv_scale");
  layer.AddTokenBytes(kWidth * sizeof(uint16_t));
  if (ratio == 1) {
    op.In("token_to_request").In("slots", AddRowSlots(layer, rows));
    return;
  }
  AddState(layer, op, rows,
           layer.AddView("state", v1::PAGE_FORMAT_STATE, 2 * kWidth, 1, OpenGroupPool(ratio)));
}

}  // namespace attnprep::service
