// For the parts whose rows are made of several tokens.
#ifndef ATTNPREP_SERVICE_MODEL_PARTS_COMPRESSOR_H_
#define ATTNPREP_SERVICE_MODEL_PARTS_COMPRESSOR_H_

#include <cstdint>
#include <string>
#include <string_view>

#include "service/model/layer_builder.h"

namespace attnprep::service {

// Has each step compute the slots of `rows`, and returns their name.
std::string AddRowSlots(LayerBuilder& layer, const PoolView& rows);

// The pool of the saved tokens of a group that is not complete.
PoolSpec OpenGroupPool(uint32_t ratio);

// Gives `op` the slots of `rows`, and the `state` that it keeps for a row that is not complete.
void AddState(LayerBuilder& layer, auto& op, const PoolView& rows, const PoolView& state) {
  op->mutable_state()->set_rollback_tokens(layer.spec().max_draft_tokens());
  op->mutable_state()->set_prefix_block(layer.model().pools(0).page_tokens());
  op->mutable_state()->mutable_view()->set_name(state.view.name());
  op.Own("state.view.cache", "cache").Slots(state, "state.slots").Table(state, "state.block_table");
  op.In("token_to_request").In("slots", AddRowSlots(layer, rows));
}

// Fills `rows`, each of `width` values. `prefix` starts the names of its input, weights and state.
Op<v1::Compress> AddCompressor(LayerBuilder& layer, const PoolView& rows, uint32_t width,
                               std::string_view prefix);

}  // namespace attnprep::service

#endif  // ATTNPREP_SERVICE_MODEL_PARTS_COMPRESSOR_H_
