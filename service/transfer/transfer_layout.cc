#include "service/transfer/transfer_layout.h"

#include <algorithm>
#include <bit>
#include <map>
#include <optional>
#include <string>
#include <utility>

#include "absl/container/flat_hash_set.h"
#include "absl/status/status_macros.h"
#include "absl/strings/str_cat.h"
#include "base/text.h"
#include "runtime/ops/view.h"

namespace attnprep::service {
namespace {

using kernels::PackPages;
using PoolPages = std::map<std::string, std::vector<PackPages::Page>, std::less<>>;

struct PoolSize {
  uint64_t pages;
  uint32_t page_tokens;
};

// In an explicit layout each view is a pool, and each row a token.
std::optional<PoolSize> FindPool(const Cache& cache, std::string_view name) {
  if (cache.model() == nullptr) {
    const v1::View* view = cache.FindView(name);
    if (view != nullptr) return PoolSize{view->pages(), view->page_rows()};
    return std::nullopt;
  }
  for (const v1::Pool& pool : cache.model()->pools()) {
    if (pool.name() == name) return PoolSize{pool.pages(), pool.page_tokens()};
  }
  return std::nullopt;
}

absl::StatusOr<TransferLayout> LayOut(const Cache& cache, const PoolPages& pools) {
  TransferLayout layout;
  std::map<std::string_view, uint32_t> first_pages;
  for (const auto& [name, pages] : pools) {
    first_pages[name] = layout.pages.size();
    layout.pages.insert(layout.pages.end(), pages.begin(), pages.end());
  }
  if (layout.pages.size() > TransferLayout::kMaxPages) {
    return absl::ResourceExhaustedError(absl::StrCat("the transfer has ", layout.pages.size(),
                                                     " pages, but the limit is ",
                                                     TransferLayout::kMaxPages));
  }
  if (cache.model() != nullptr) *layout.header.mutable_config() = cache.model()->config();

  for (const v1::Buffer& buffer : ListBuffers(cache)) {
    const auto pool = pools.find(buffer.pool());
    // A sequence lists all views, so that even an empty one is refused by another layout.
    if (pool == pools.end()) continue;
    const v1::View& view = *cache.FindView(buffer.view());
    v1::ExportedView& exported = *layout.header.add_views();
    *exported.mutable_view() = view;
    exported.mutable_view()->clear_pages();
    exported.mutable_view()->clear_offset();
    exported.mutable_view()->clear_page_stride();
    exported.set_layer(buffer.layer());
    exported.set_pages(pool->second.size());
    if (layout.layers.empty() || layout.layers.back().index != buffer.layer()) {
      layout.layers.push_back({.index = buffer.layer(), .end = layout.vectors()});
    }
    if (pool->second.empty()) continue;

    const kernels::Pages pages = runtime::ToPages(view, cache.slab().data());
    const auto page_vectors = static_cast<uint32_t>(
        kernels::CeilDiv(static_cast<int64_t>(buffer.page_bytes()), sizeof(kernels::PageVector)));
    const uint32_t ratio = FindPool(cache, buffer.pool())->page_tokens / view.page_rows();
    layout.runs.push_back({
        .begin = layout.vectors(),
        .end = layout.vectors() + pool->second.size() * page_vectors,
        .base = pages.base,
        .page_stride = view.page_stride(),
        .page_vectors = page_vectors,
        .first_page = first_pages[buffer.pool()],
        .checksum = static_cast<uint32_t>(layout.layers.size() - 1),
        .ratio_shift = static_cast<uint32_t>(std::countr_zero(ratio)),
        .page_rows = view.page_rows(),
        .row_stride = static_cast<uint32_t>(pages.row_stride),
        .value_bytes = static_cast<uint32_t>(pages.row.values),
        .scale_bytes = static_cast<uint32_t>(pages.row.scales),
        .dense = pages.row_stride == pages.row.values &&
                 buffer.page_bytes() % sizeof(kernels::PageVector) == 0,
    });
    layout.layers.back().end = layout.vectors();
  }
  return layout;
}

absl::StatusOr<PoolPages> ReadLists(const Cache& cache, const PageLists& lists,
                                    std::string_view field, bool written) {
  if (cache.model() != nullptr && cache.model()->spec().managed()) {
    return absl::FailedPreconditionError(absl::StrCat(
        field, " names pages, but the service manages those of cache ", Quoted(cache.name())));
  }
  PoolPages pools;
  for (int i = 0; i < lists.size(); ++i) {
    const v1::Pages& list = lists[i];
    const auto invalid = [&](const auto&... parts) {
      return absl::InvalidArgumentError(absl::StrCat(field, "[", i, "].", parts...));
    };
    const std::optional<PoolSize> size = FindPool(cache, list.pool());
    if (!size) {
      return invalid("pool is ", Quoted(list.pool()), ", which is no ",
                     cache.model() != nullptr ? "pool" : "view", " of the cache");
    }
    if (pools.contains(list.pool())) return invalid("pool names ", Quoted(list.pool()), " again");
    if (std::cmp_greater(list.pages_size(), TransferLayout::kMaxPages)) {
      return invalid("pages has ", list.pages_size(), " entries, but the limit is ",
                     TransferLayout::kMaxPages);
    }
    std::vector<PackPages::Page>& pages = pools[list.pool()];
    absl::flat_hash_set<int32_t> seen;
    for (const int32_t page : list.pages()) {
      if (page < 0 || std::cmp_greater_equal(page, size->pages)) {
        return invalid("pages holds ", page, ", but the pool has ", size->pages, " pages");
      }
      if (written && !seen.insert(page).second) return invalid("pages holds ", page, " twice");
      pages.push_back({.page = page, .first = 0, .end = size->page_tokens});
    }
  }
  return pools;
}

}  // namespace

std::vector<v1::Buffer> ListBuffers(const Cache& cache) {
  std::vector<v1::Buffer> buffers;
  const auto add = [&](const v1::View& view, uint32_t layer, const std::string& pool) {
    v1::Buffer& buffer = buffers.emplace_back();
    buffer.set_view(view.name());
    buffer.set_layer(layer);
    buffer.set_pool(pool);
    buffer.set_offset(view.offset());
    buffer.set_length(runtime::ViewEnd(view) - view.offset());
    buffer.set_page_bytes(runtime::PagePayload(view));
    buffer.set_page_stride(view.page_stride());
  };
  if (cache.model() == nullptr) {
    for (const v1::View& view : cache.layout().views()) add(view, 0, view.name());
    return buffers;
  }
  for (const v1::Layer& layer : cache.model()->layers()) {
    for (const v1::LayerView& view : layer.views()) {
      add(*cache.FindView(view.name()), layer.index(), view.pool());
    }
  }
  return buffers;
}

absl::StatusOr<TransferLayout> LayOutSequence(const Cache& cache,
                                              const SequenceTable::PageSet& held) {
  PoolPages pools;
  for (size_t p = 0; p < held.size(); ++p) {
    std::vector<PackPages::Page>& pages = pools[cache.model()->pools(static_cast<int>(p)).name()];
    for (const SequenceTable::LivePage& live : held[p]) {
      pages.push_back({.page = live.page, .first = live.first, .end = live.end});
    }
  }
  return LayOut(cache, pools);
}

absl::StatusOr<TransferLayout> LayOutPages(const Cache& cache, const PageLists& lists,
                                           std::string_view field, bool written) {
  ABSL_ASSIGN_OR_RETURN(const PoolPages pools, ReadLists(cache, lists, field, written));
  return LayOut(cache, pools);
}

absl::StatusOr<TransferLayout> LayOutCopy(const Cache& cache, const v1::CopyPagesRequest& request) {
  ABSL_ASSIGN_OR_RETURN(PoolPages from, ReadLists(cache, request.sources(), "sources", false));
  ABSL_ASSIGN_OR_RETURN(PoolPages to,
                        ReadLists(cache, request.destinations(), "destinations", true));
  for (const auto& [name, pages] : to) from.try_emplace(name);
  for (auto& [name, sources] : from) {
    const std::vector<PackPages::Page>& destinations = to[name];
    if (sources.size() != destinations.size()) {
      return absl::InvalidArgumentError(absl::StrCat("sources has ", sources.size(), " pages of ",
                                                     Quoted(name), ", but destinations has ",
                                                     destinations.size()));
    }
    absl::flat_hash_set<int32_t> read;
    for (const PackPages::Page& source : sources) read.insert(source.page);
    for (size_t i = 0; i < sources.size(); ++i) {
      sources[i].destination = destinations[i].page;
      if (!read.contains(destinations[i].page)) continue;
      return absl::InvalidArgumentError(absl::StrCat("destinations holds page ",
                                                     destinations[i].page, " of ", Quoted(name),
                                                     ", which is a source too"));
    }
  }
  return LayOut(cache, from);
}

}  // namespace attnprep::service
