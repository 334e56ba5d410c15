// What a layer is made of. Each part adds its views, its weights and its operations. A family calls
// one of AddWindow and AddLatent first, and the matching reads last.
#ifndef ATTNPREP_SERVICE_MODEL_PARTS_PARTS_H_
#define ATTNPREP_SERVICE_MODEL_PARTS_PARTS_H_

#include <cstdint>

#include "service/model/layer_builder.h"

namespace attnprep::service {

// The most that a row of indices is rounded up by.
inline constexpr uint32_t kIndexPadding = 128;

enum class QueryNorm : uint8_t { kRms, kNone };

// The KV of the last sliding_window tokens, in the view "window", and the queries.
void AddWindow(LayerBuilder& layer, QueryNorm norm = QueryNorm::kRms);
// Indices and gathers for attention over the window and any compressed rows: with index keys those
// that were selected, and otherwise all.
void AddWindowReads(LayerBuilder& layer);
// Makes a window layer one of DSpark's: it also stores rows that have no query, and its decode
// tokens are blocks that see each other. The config has block_window.
void AddDraftBlocks(LayerBuilder& layer);

// Every token's latent, in the view "kv", and the queries.
void AddLatent(LayerBuilder& layer);
// Gathers for attention over the latents. If the config has an index_topk, also the indices of what
// this or an earlier layer selected.
void AddLatentReads(LayerBuilder& layer);
// The keys of a prefill that expands the gathered latents to whole heads.
void AddFullKeys(LayerBuilder& layer);

// A row for each `ratio` tokens, which is 4 or 128, in the view "compressed".
void AddCompressedKv(LayerBuilder& layer, uint32_t ratio);
// The same for a ratio of 1 or 2, with the rows' latents as an output.
void AddCompressedLatent(LayerBuilder& layer, uint32_t ratio);

// These add the view "index", with a key for each index_ratio tokens.
const PoolView& AddTokenKeys(LayerBuilder& layer);
const PoolView& AddPooledKeys(LayerBuilder& layer);
const PoolView& AddCompressedKeys(LayerBuilder& layer);
// The engine projects these from the latents, so they come with a `prepare` of their own.
const PoolView& AddLatentKeys(LayerBuilder& layer);
// The indexer's queries, and the gather of its keys.
void AddIndexer(LayerBuilder& layer, const PoolView& keys);
// Lets a layer with an indexer be given its scores in place of their top-k. The reads end with it.
void AddSelection(LayerBuilder& layer);

// All of a layer with linear attention: the engine's state after a token, in the view "recurrent".
void AddRecurrentState(LayerBuilder& layer);

}  // namespace attnprep::service

#endif  // ATTNPREP_SERVICE_MODEL_PARTS_PARTS_H_
