#include "cli/replay/replayer.h"

#include <cstring>
#include <utility>

#include "absl/status/status_macros.h"
#include "absl/strings/str_format.h"
#include "cli/replay/recording.h"
#include "client/cpp/scratch_cache.h"
#include "runtime/ops/dtype.h"

namespace attnprep::cli {
namespace {

// Rows of a dense tensor.
v1::Tensor Rows(v1::Tensor tensor, int64_t first, int64_t count) {
  const uint64_t row_bytes =
      *runtime::DenseBytes(tensor.dtype(), absl::MakeConstSpan(tensor.shape()).subspan(1));
  tensor.set_offset(tensor.offset() + first * row_bytes);
  tensor.set_shape(0, count);
  return tensor;
}

class Replayer {
 public:
  Replayer(Client& client, Recording& recording)
      : client_(client), recording_(recording), stream_(client.device().BorrowStream(nullptr)) {}

  absl::StatusOr<Safetensors> Run() {
    ABSL_RETURN_IF_ERROR(PlaceTensors());
    ABSL_RETURN_IF_ERROR(PlaceViews());
    ABSL_RETURN_IF_ERROR(stream_->Synchronize());
    ABSL_RETURN_IF_ERROR(recording_.chunks.empty() ? RunOnce() : RunChunks());
    for (const auto& [name, tensor] : recording_.tensors) {
      if (!name.ends_with("out")) continue;
      ABSL_RETURN_IF_ERROR(Save(name, *tensor, region_.data() + tensor->offset()));
    }
    for (const auto& bound : recording_.views) ABSL_RETURN_IF_ERROR(DumpPages(bound));
    return std::move(results_);
  }

 private:
  // Null if the file has none.
  const Array* Find(const std::string& name) const {
    const auto found = recording_.file.tensors.find(name);
    return found == recording_.file.tensors.end() ? nullptr : &found->second;
  }

  absl::Status PlaceTensors() {
    const auto room = [](const Array& array) { return array.data.size() / 256 * 256 + 256; };
    uint64_t bytes = 1;
    for (const auto& [name, tensor] : recording_.tensors) bytes += room(*Find(name));
    ABSL_ASSIGN_OR_RETURN(region_, client_.Allocate(bytes));
    uint64_t offset = 0;
    for (const auto& [name, tensor] : recording_.tensors) {
      const Array& array = *Find(name);
      *tensor = region_.Tensor(array.dtype, array.shape, offset);
      ABSL_RETURN_IF_ERROR(
          stream_->Copy(region_.data() + offset, array.data.data(), array.data.size()));
      offset += room(array);
    }
    return absl::OkStatus();
  }

  absl::Status PlaceViews() {
    v1::CacheLayout layout;
    for (const auto& bound : recording_.views) *layout.add_views() = bound.view;
    ABSL_ASSIGN_OR_RETURN(cache_, CreateScratchCache(client_, layout));
    for (const auto& [prefix, ref, view] : recording_.views) {
      *ref = cache_.View(view.name());
      const Array* pages = Find(view.name());
      if (pages == nullptr) continue;
      if (pages->dtype != v1::DATA_TYPE_UINT8 || pages->shape.size() != 2 ||
          std::cmp_greater(pages->shape[0], view.pages()) ||
          std::cmp_not_equal(pages->shape[1], view.page_stride())) {
        return absl::InvalidArgumentError(
            absl::StrFormat("the tensor %s must be U8 [at most %d pages, a page_stride of %d]",
                            view.name(), view.pages(), view.page_stride()));
      }
      ABSL_RETURN_IF_ERROR(stream_->Copy(cache_.slab().data() + view.offset(), pages->data.data(),
                                         pages->data.size()));
    }
    return absl::OkStatus();
  }

  absl::Status RunOnce() {
    v1::RunRequest call;
    *call.add_ops() = recording_.op;
    ABSL_ASSIGN_OR_RETURN(const Results results, client_.Send(call));
    for (const v1::Output& output : results.response().outputs()) {
      ABSL_RETURN_IF_ERROR(Save(output.ref().name(), output.tensor(), client_.Locate(output)));
    }
    return absl::OkStatus();
  }

  absl::Status RunChunks() {
    const v1::Compress& whole = recording_.op.compress();
    int64_t first = 0;
    for (const int64_t count : recording_.chunks) {
      v1::RunRequest call;
      auto& slots = *(*call.add_ops() = recording_.slots_op).mutable_compressed_slots();
      auto& step = *(*call.add_ops() = recording_.op).mutable_compress();
      for (v1::Tensor* tensor :
           {step.mutable_kv_score(), step.mutable_positions(), step.mutable_token_to_request(),
            step.mutable_state()->mutable_slots()}) {
        *tensor = Rows(*tensor, first, count);
      }
      *slots.mutable_positions() = step.positions();
      *slots.mutable_token_to_request() = step.token_to_request();
      *slots.mutable_view() = whole.view();
      slots.set_ratio(whole.ratio());
      step.mutable_slots()->mutable_output()->set_name("slots_out");
      ABSL_RETURN_IF_ERROR(client_.Send(call).status());
      first += count;
    }
    return absl::OkStatus();
  }

  absl::Status Save(const std::string& field, const v1::Tensor& tensor, const std::byte* data) {
    const auto renamed = recording_.renames.find(field);
    Array& array = results_.tensors[renamed == recording_.renames.end() ? field : renamed->second];
    array = {tensor.dtype(), {tensor.shape().begin(), tensor.shape().end()}};
    ABSL_ASSIGN_OR_RETURN(const uint64_t bytes, runtime::DenseBytes(array.dtype, array.shape));
    array.data.resize(bytes);
    ABSL_RETURN_IF_ERROR(stream_->Copy(array.data.data(), data, bytes));
    return stream_->Synchronize();
  }

  absl::Status DumpPages(const Recording::BoundView& bound) {
    const std::string name = bound.prefix + "dump_pages";
    const Array* list = Find(name);
    if (list == nullptr) return absl::OkStatus();
    if (list->shape.size() != 1 ||
        (list->dtype != v1::DATA_TYPE_INT32 && list->dtype != v1::DATA_TYPE_INT64)) {
      return absl::InvalidArgumentError(
          absl::StrCat("the tensor ", name, " must be I32 or I64 [n]"));
    }
    const v1::View& view = bound.view;
    const int64_t stride = view.page_stride();
    if (std::cmp_greater(list->shape[0], kMaxMadeBytes / stride)) {
      return absl::ResourceExhaustedError(
          absl::StrFormat("%s asks for more than %d bytes", name, kMaxMadeBytes));
    }
    Array& dump = results_.tensors[view.name()];
    dump = {v1::DATA_TYPE_UINT8, {list->shape[0], stride}, std::string(list->shape[0] * stride, 0)};
    const int width = runtime::Describe(list->dtype).bytes;
    for (int64_t i = 0; i < list->shape[0]; ++i) {
      int64_t page = list->data[(i + 1) * width - 1] & 0x80 ? -1 : 0;  // Extends the sign.
      std::memcpy(&page, &list->data[i * width], width);
      if (page < 0 || std::cmp_greater_equal(page, view.pages())) {
        return absl::InvalidArgumentError(absl::StrFormat(
            "%s[%d] is %d, but the cache has %d pages", name, i, page, view.pages()));
      }
      ABSL_RETURN_IF_ERROR(stream_->Copy(
          &dump.data[i * stride], cache_.slab().data() + view.offset() + page * stride, stride));
    }
    return stream_->Synchronize();
  }

  Client& client_;
  Recording& recording_;
  const std::unique_ptr<runtime::Stream> stream_;
  Region region_;
  Cache cache_;
  Safetensors results_;
};

}  // namespace

absl::StatusOr<Safetensors> ReplayCall(Client& client, Safetensors file) {
  Recording recording;
  recording.file = std::move(file);
  ABSL_RETURN_IF_ERROR(Interpret(recording));
  return Replayer(client, recording).Run();
}

}  // namespace attnprep::cli
