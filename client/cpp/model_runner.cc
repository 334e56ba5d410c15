#include "client/cpp/model_runner.h"

#include <algorithm>
#include <cmath>
#include <cstring>
#include <utility>

#include "absl/status/status_macros.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "base/text.h"

namespace attnprep {

const v1::Tensor* Outputs::Find(std::string_view name) const {
  const auto ref = refs_.find(name);
  if (ref == refs_.end()) return nullptr;
  const v1::Output* output = results_->Find(ref->second.op(), ref->second.name());
  return output != nullptr ? &output->tensor() : nullptr;
}

std::byte* Outputs::data(std::string_view name) const {
  if (Find(name) == nullptr) return nullptr;
  const v1::OutputRef& ref = refs_.find(name)->second;
  return results_->data(ref.op(), ref.name());
}

absl::StatusOr<ModelRunner> ModelRunner::Create(std::shared_ptr<Client> client, Cache cache,
                                                CUstream_st* stream) {
  ABSL_ASSIGN_OR_RETURN(Layers layers, Layers::Of(cache.proto()));
  return ModelRunner(std::move(client), std::move(cache), std::move(layers), stream);
}

absl::Status ModelRunner::SetWeight(uint32_t layer, std::string_view name,
                                    std::span<const float> values) {
  ABSL_ASSIGN_OR_RETURN(const v1::Layer* found, layers_.Find(layer));
  if (std::ranges::count(found->weights(), name) == 0) {
    return absl::InvalidArgumentError(
        absl::StrCat("layer ", layer, " has no weight ", Quoted(name),
                     ", but: ", absl::StrJoin(found->weights(), ", ")));
  }
  const std::string full_name = absl::StrCat("layers.", layer, ".", name);
  ABSL_ASSIGN_OR_RETURN(const v1::Tensor tensor, cache_.Tensor(full_name));
  return Prefixed(
      absl::StrCat(full_name, " is fp32 [", absl::StrJoin(tensor.shape(), ", "), "]: "),
      client_->Write(tensor, {reinterpret_cast<const char*>(values.data()), values.size_bytes()}));
}

// Weights start as NaN.
absl::Status ModelRunner::CheckWeights(uint32_t layer) {
  if (weighted_.contains(layer)) return absl::OkStatus();
  ABSL_ASSIGN_OR_RETURN(const v1::Layer* found, layers_.Find(layer));
  ABSL_RETURN_IF_ERROR(client_->Synchronize(stream_));
  for (const std::string& name : found->weights()) {
    ABSL_ASSIGN_OR_RETURN(const v1::Tensor tensor,
                          cache_.Tensor(absl::StrCat("layers.", layer, ".", name)));
    ABSL_ASSIGN_OR_RETURN(const std::string bytes, client_->Read(tensor));
    std::vector<float> values(bytes.size() / sizeof(float));
    std::memcpy(values.data(), bytes.data(), bytes.size());
    if (std::ranges::any_of(values, [](float x) { return std::isnan(x); })) {
      return absl::FailedPreconditionError(
          absl::StrCat("layer ", layer, "'s weight ", Quoted(name), " is not set; call SetWeight"));
    }
  }
  weighted_.insert(layer);
  return absl::OkStatus();
}

absl::StatusOr<Outputs> ModelRunner::Run(absl::StatusOr<OpList> list) {
  ABSL_RETURN_IF_ERROR(list.status());
  Outputs outputs;
  if (list->ops.empty()) return outputs;
  v1::RunRequest call;
  *call.mutable_ops() = std::move(list->ops);
  ABSL_ASSIGN_OR_RETURN(outputs.results_, client_->Run(call, stream_));
  outputs.refs_ = std::move(list->outputs);
  return outputs;
}

absl::StatusOr<const Outputs*> ModelRunner::Begin(Batch batch, const Values& given) {
  batch_ = {};
  shared_ = {};  // After a step that was cut off, it holds a dead service's workspace.
  ABSL_ASSIGN_OR_RETURN(shared_, Run(layers_.Begin(batch, given)));
  batch_ = std::move(batch);
  for (const auto& [name, ref] : shared_.refs_) {
    const v1::Tensor* leased = shared_.Find(name);
    if (leased != nullptr) {
      batch_.values[name] = *leased;
    } else if (const auto own = given.find(name); own != given.end()) {
      batch_.values[name] = own->second;
    }
  }
  return &shared_;
}

absl::StatusOr<Outputs> ModelRunner::Prepare(uint32_t layer, const Values& given) {
  ABSL_ASSIGN_OR_RETURN(OpList list, layers_.Prepare(layer, batch_, given));
  ABSL_RETURN_IF_ERROR(CheckWeights(layer));
  return Run(std::move(list));
}

absl::StatusOr<Outputs> ModelRunner::PreparePieces(uint32_t layer, const Pieces& pieces,
                                                   const Values& given) {
  ABSL_ASSIGN_OR_RETURN(OpList list, layers_.PreparePieces(layer, batch_, pieces, given));
  ABSL_RETURN_IF_ERROR(CheckWeights(layer));
  return Run(std::move(list));
}

absl::StatusOr<Outputs> ModelRunner::Decode(uint32_t layer, const Values& given) {
  return Run(layers_.Decode(layer, batch_, given));
}

absl::StatusOr<std::vector<Chunk>> ModelRunner::Chunks(uint32_t layer, uint64_t bytes) const {
  return layers_.Chunks(layer, batch_, bytes != 0 ? bytes : client_->workspace_bytes() / 4);
}

absl::StatusOr<Outputs> ModelRunner::PrefillKeys(uint32_t layer, const Chunk& chunk,
                                                 const Values& given) {
  return Run(layers_.PrefillKeys(layer, chunk, given));
}

absl::StatusOr<Outputs> ModelRunner::Prefill(uint32_t layer, const Chunk& chunk,
                                             const Values& given) {
  return Run(layers_.Prefill(layer, chunk, given));
}

absl::StatusOr<Outputs> ModelRunner::ConcatKeys(uint32_t layer, const Values& given) {
  return Run(layers_.ConcatKeys(layer, given));
}

absl::StatusOr<Outputs> ModelRunner::Finish(uint32_t layer, const Values& given) {
  return Run(layers_.Finish(layer, batch_, given));
}

absl::Status ModelRunner::End(bool own_kernels, const v1::Tensor* accepted) {
  batch_ = {};
  shared_ = {};
  return Run(layers_.End(own_kernels, accepted)).status();
}

}  // namespace attnprep
