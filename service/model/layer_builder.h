#ifndef ATTNPREP_SERVICE_MODEL_LAYER_BUILDER_H_
#define ATTNPREP_SERVICE_MODEL_LAYER_BUILDER_H_

#include <cstdint>
#include <deque>
#include <initializer_list>
#include <string>
#include <string_view>

#include "absl/functional/function_ref.h"
#include "absl/status/status.h"
#include "service/model/model.h"
#include "service/model/op.h"

namespace attnprep::service {

// See Pool in model.proto. The first view in a pool decides its numbers.
struct PoolSpec {
  std::string name;
  uint32_t page_tokens = 0;
  uint32_t group = 0;
  uint32_t overlap = 0;
  uint32_t history = 0;
  bool state = false;
};

// Adds a layer to a model whose spec is complete. Its parts declare views, weights and operations
// through this.
class LayerBuilder {
 public:
  LayerBuilder(ModelLayout& layout, uint32_t index);

  v1::Model& model() { return layout_.model; }
  v1::Layer& layer() { return layer_; }
  v1::LayerType type() const { return layer_.type(); }
  const v1::ModelSpec& spec() const { return layout_.model.spec(); }
  const v1::ModelConfig& config() const { return layout_.model.config(); }

  // With `width` 0, the format's own. Without `pool`, in the context pool.
  PoolView& AddView(std::string_view role, v1::PageFormat format, uint32_t width, uint32_t ratio,
                    const PoolSpec& pool = {std::string(kContextPoolName)});
  // Reads an earlier layer's view of the context pool as its own. Finish fails if the cache lacks
  // that layer.
  const PoolView& ShareView(std::string_view role, uint32_t source, uint32_t ratio);
  // It reads compressed rows of so many tokens.
  void SetRatio(uint32_t ratio) {
    layer_.set_ratio(ratio);
    layer_.set_compressed_ratio(ratio);
  }
  // Returns its name within the cache.
  std::string AddWeight(std::string_view name, std::initializer_list<int64_t> shape);
  // Call it before any part that rotates.
  void UseRope(std::string_view name, const v1::RopeSpec& frequencies);
  // These count the outputs of `prepare`, and those of a chunk. See Layer in model.proto.
  void AddTokenBytes(uint64_t bytes) { layer_.set_token_bytes(layer_.token_bytes() + bytes); }
  void AddChunkBytes(uint64_t bytes, std::initializer_list<std::string_view> factors);

  // The first view. Every token but padding has a slot in it.
  const PoolView& Main() const { return views_.front(); }
  // Null if the layer has no view in that role, of its own or shared.
  const PoolView* Find(std::string_view role) const;

  // The holes that operations share.
  auto& Rotate(auto& op) const { return op.In("positions").In("rope_table", layer_.rope_table()); }
  void IfFp8(auto& op, std::string_view scale) const {
    if (spec().kv_format() == v1::PAGE_FORMAT_FP8) op.Optional(scale, scale);
  }
  auto& IndexMap(auto& op, const PoolView& view) const {
    return op.Lookup(view).In("token_to_request").Slots(Main(), "valid");
  }
  void Gather(auto& op, const PoolView& view) const {
    op.Lookup(view).Out("out", "gathered_kv");
    op.In("requests", "table_rows").In("seq_lens", "chunk.seq_lens");
    IfFp8(op, "kv_scale");
  }
  // The first operation of a chunk's list.
  void CheckChunk(v1::OpTemplate& list);

  // Puts the views into the layout.
  absl::Status Finish();

 private:
  v1::Pool& PoolNamed(std::string_view name);

  ModelLayout& layout_;
  v1::Layer& layer_;
  std::deque<PoolView> views_;
  std::deque<PoolView> shared_views_;
  absl::Status status_;
};

// Whether an operation of `list` has that hole. Layers of a type have the same pages and rows, so
// the first one's index maps serve them all.
bool HasHole(const v1::OpTemplate& list, std::string_view name);

// Adds a variant to `list`, which is complete. It has the same operations, but for the first with
// the hole `name`: in its place `edit` adds operations, and says whether that one follows them.
v1::OpTemplate& AddVariant(v1::OpTemplate& list, std::string_view selector, std::string_view name,
                           absl::FunctionRef<bool(v1::OpTemplate&)> edit);

}  // namespace attnprep::service

#endif  // ATTNPREP_SERVICE_MODEL_LAYER_BUILDER_H_
