#include "service/model/pieces.h"

#include <string>
#include <string_view>
#include <utility>

#include "service/model/layer_builder.h"

namespace attnprep::service {
namespace {

constexpr std::string_view kRowsPiece = "rows", kQueryPiece = "query",
                           kIndexQueryPiece = "index_query";

// V4's insert has both the rows and the query.
bool IsInPiece(const v1::Operation& op, std::string_view piece) {
  if (op.has_qnorm_rope_kv_insert()) return piece != kIndexQueryPiece;
  if (op.has_pack_query() || op.has_rotate_query()) return piece == kQueryPiece;
  return piece == (op.has_index_query() ? kIndexQueryPiece : kRowsPiece);
}

// Whether that insert keeps a hole. Its query takes the slots only to tell padding.
bool FitHole(v1::Hole& hole, std::string_view piece) {
  std::string& field = *hole.mutable_path(1);
  if (field == "slots" && piece == kQueryPiece) field = "valid";
  return !field.starts_with(piece == kQueryPiece ? "kv" : "q");
}

v1::OpTemplate PieceOf(const v1::OpTemplate& list, std::string_view piece) {
  v1::OpTemplate result;
  result.set_selector(list.selector());
  for (uint32_t i = 0; const v1::Operation& op : list.ops()) {
    const uint32_t place = i++;
    if (!IsInPiece(op, piece)) continue;
    for (v1::Hole hole : list.holes()) {
      if (hole.op() != place || (op.has_qnorm_rope_kv_insert() && !FitHole(hole, piece))) continue;
      hole.set_op(result.ops_size());
      *result.add_holes() = std::move(hole);
    }
    *result.add_ops() = op;
  }
  return result;
}

}  // namespace

void AddPieces(const v1::ModelConfig& config, v1::Layer& layer) {
  Op<v1::RmsNorm> norm((*layer.mutable_pieces())["norm"]);
  norm->set_eps(config.rms_norm_eps());
  norm.In("x", "q_lora").In("weight", "q_norm").Optional("eps", "q_norm_eps");
  norm.Optional("scale_layout", "scale_layout");
  norm.Out("out", "q_lora_out").Out("scales_out", "q_lora_scales");
  for (const std::string_view name : {kRowsPiece, kQueryPiece, kIndexQueryPiece}) {
    v1::OpTemplate& piece = (*layer.mutable_pieces())[name] = PieceOf(layer.prepare(), name);
    for (const v1::OpTemplate& whole : layer.prepare().variants()) {
      v1::OpTemplate variant = PieceOf(whole, name);
      if (HasHole(variant, variant.selector())) *piece.add_variants() = std::move(variant);
    }
  }
}

}  // namespace attnprep::service
