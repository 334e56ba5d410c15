#include "client/cpp/handles.h"

#include <algorithm>

#include "base/text.h"
#include "client/cpp/connection.h"

namespace attnprep {

v1::ViewRef Cache::View(std::string_view name) const {
  v1::ViewRef ref;
  ref.set_cache(slab_.id());
  ref.set_name(name);
  return ref;
}

absl::StatusOr<v1::Tensor> Cache::Tensor(std::string_view name) const {
  const auto found = cache_->tensors().find(name);
  if (found != cache_->tensors().end()) return found->second;
  return absl::NotFoundError("the cache has no table or weight named " + Quoted(name));
}

absl::StatusOr<std::span<std::byte>> Cache::Pages(std::string_view view) const {
  for (const v1::View& candidate : info().layout().views()) {
    if (candidate.name() != view) continue;
    return std::span(slab_.data() + candidate.offset(),
                     candidate.pages() * candidate.page_stride());
  }
  return absl::NotFoundError("the cache has no view named " + Quoted(view));
}

Results& Results::operator=(Results other) noexcept {
  connection_.swap(other.connection_);
  response_.Swap(&other.response_);
  readers_.swap(other.readers_);
  return *this;
}

Results::~Results() {
  if (connection_ != nullptr) connection_->ReleaseLater(response_, readers_);
}

absl::Status Results::WaitOn(CUstream_st* stream) {
  if (std::ranges::count(readers_, stream) == 0) readers_.push_back(stream);
  return connection_->Wait(response_.done(), stream);
}

const v1::Output* Results::Find(uint32_t op, std::string_view name) const {
  return FindOutput(response_.outputs(), op, name);
}

const v1::Output* FindOutput(const google::protobuf::RepeatedPtrField<v1::Output>& outputs,
                             uint32_t op, std::string_view name) {
  for (const v1::Output& output : outputs) {
    if (output.ref().op() == op && output.ref().name() == name) return &output;
  }
  return nullptr;
}

std::byte* Results::data(uint32_t op, std::string_view name) const {
  const v1::Output* output = Find(op, name);
  return output == nullptr || output->lease() == 0 ? nullptr : connection_->Locate(*output);
}

}  // namespace attnprep
