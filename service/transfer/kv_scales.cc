#include "service/transfer/kv_scales.h"

#include <algorithm>
#include <cmath>
#include <vector>

#include "absl/status/status_macros.h"
#include "absl/strings/str_cat.h"
#include "base/text.h"
#include "kernels/common/view_record.h"
#include "runtime/ops/view.h"

namespace attnprep::service {
namespace {

// On the device. There is one for each view.
kernels::ViewRecord* Records(const Cache& cache) {
  return reinterpret_cast<kernels::ViewRecord*>(
      cache.slab().data() + cache.tensors().at(std::string(runtime::kRecordsTensor)).offset());
}

}  // namespace

absl::StatusOr<KvScales> ReadKvScales(const Cache& cache, runtime::Stream& stream) {
  KvScales scales;
  const auto& views = cache.layout().views();
  if (std::ranges::count(views, v1::PAGE_FORMAT_FP8, &v1::View::format) == 0) return scales;
  std::vector<kernels::ViewRecord> records(views.size());
  ABSL_RETURN_IF_ERROR(
      stream.Copy(records.data(), Records(cache), std::span(records).size_bytes()));
  ABSL_RETURN_IF_ERROR(stream.Synchronize());
  for (int v = 0; v < views.size(); ++v) {
    if (records[v].scale != 0) scales[views[v].name()] = records[v].scale;
  }
  return scales;
}

absl::Status WriteKvScales(const Cache& cache, runtime::Stream& stream, const KvScales& scales) {
  if (scales.empty()) return absl::OkStatus();
  const auto& views = cache.layout().views();
  absl::Status status;
  for (int v = 0; v < views.size(); ++v) {
    const auto it = scales.find(views[v].name());
    if (it == scales.end()) continue;
    status.Update(stream.Copy(&Records(cache)[v].scale, &it->second, sizeof(float)));
  }
  status.Update(stream.Synchronize());
  return status;
}

void PutKvScales(const KvScales& scales, v1::ExportHeader& header) {
  for (v1::ExportedView& view : *header.mutable_views()) {
    const auto it = scales.find(view.view().name());
    if (it != scales.end() && view.pages() > 0) view.set_kv_scale(it->second);
  }
}

KvScales TakeKvScales(v1::ExportHeader& header) {
  KvScales scales;
  for (v1::ExportedView& view : *header.mutable_views()) {
    // Any other value stays, and the header then fits no cache.
    if (view.view().format() != v1::PAGE_FORMAT_FP8 || !std::isnormal(view.kv_scale()) ||
        view.kv_scale() < 0) {
      continue;
    }
    scales[view.view().name()] = view.kv_scale();
    view.clear_kv_scale();
  }
  return scales;
}

absl::Status CheckKvScales(const KvScales& incoming, const KvScales& own) {
  for (const auto& [view, scale] : incoming) {
    const auto it = own.find(view);
    if (it == own.end() || it->second == scale) continue;
    return absl::FailedPreconditionError(absl::StrCat("the rows of ", Quoted(view),
                                                      " were written with a kv_scale of ", scale,
                                                      ", but the cache's with ", it->second));
  }
  return absl::OkStatus();
}

}  // namespace attnprep::service
