#ifndef ATTNPREP_SERVICE_MODEL_PIECES_H_
#define ATTNPREP_SERVICE_MODEL_PIECES_H_

#include "attnprep/v1/model.pb.h"

namespace attnprep::service {

// Makes the layer's `pieces`: those of its `prepare`, which is complete, and the norm that comes
// before the query projections.
void AddPieces(const v1::ModelConfig& config, v1::Layer& layer);

}  // namespace attnprep::service

#endif  // ATTNPREP_SERVICE_MODEL_PIECES_H_
