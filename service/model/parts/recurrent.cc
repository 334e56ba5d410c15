#include "service/model/parts/parts.h"

namespace attnprep::service {

void AddRecurrentState(LayerBuilder& layer) {
  // A sequence goes on from the state after its last token, whatever its length.
  layer.AddView("recurrent", v1::PAGE_FORMAT_OPAQUE, layer.spec().recurrent_state_bytes(), 1,
                {.name = "recurrent",
                 .page_tokens = 1,
                 .group = 1,
                 .overlap = 1,
                 .history = 1,
                 .state = true});
}

}  // namespace attnprep::service
