// For the parts whose rows are made of several tokens.
#ifndef ATTNPREP_SERVICE_MODEL_PARTS_COMPRESSOR_H_
#define ATTNPREP_SERVICE_MODEL_PARTS_COMPRESSOR_H_

#include <cstdint>
#include <string_view>

#include "service/model/layer_builder.h"

namespace attnprep::service {

// Gives `op` the slots of `rows`, and the `state` that it keeps for a row that is not complete.
void AddState(LayerBuilder& layer, Op& op, v1::CompressorState& m, const PoolView& rows,
              const PoolView& state);

// Fills `rows`, each of `width` values. `prefix` starts the names of its input, weights and state.
Op AddCompressor(LayerBuilder& layer, const PoolView& rows, uint32_t width,
                 std::string_view prefix);

}  // namespace attnprep::service

#endif  // ATTNPREP_SERVICE_MODEL_PARTS_COMPRESSOR_H_
