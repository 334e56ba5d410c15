#include "kernels/cuda/prefetch.cuh"
#include "kernels/cuda/row.cuh"
#include "kernels/cuda/specialized.cuh"
#include "kernels/ops/gather/op.h"

namespace attnprep::kernels::cuda {
namespace {

// A gather's warp takes kTile output rows. Its lanes first find one row's slot each.
template <typename P, int kTile>
struct GatherTask : Task<P> {
  static constexpr int32_t kPrefetchWarps = 16;

  explicit GatherTask(const P& params)
      : Task<P>{.blocks = BlocksOfWarps(CeilDiv(params.source.rows, kTile)),
                .prefetch_warps = PrefetchWarps(kPrefetchWarps),
                .p = params} {}

  ATTNPREP_HD void AssumeSource(RowSource::Kind kind, Assumptions& assumptions) {
    RowSource& source = this->p.source;
    assumptions.Is(source.kind, kind);
    assumptions.Dense(source.starts, source.seq_lens, source.gather_lens, source.first_rows,
                      source.requests);
    assumptions.Direct(source.table);
  }

  // The requests' lengths, and the start of each one's row if they are the table's first.
  ATTNPREP_DEVICE void PrefetchFor(int32_t b) const {
    constexpr uint32_t kEntries = 1024;
    const RowSource& source = this->p.source;
    if (b < source.table.requests)
      PrefetchLines(source.table.Row(b), Min(source.table.width, kEntries) * sizeof(int32_t));
    if (b == kPrefetchWarps - 1)
      PrefetchVectors(source.seq_lens, source.gather_lens, source.first_rows, source.requests);
  }

  struct Found {
    int32_t row;
    bool written;
    RowAddress from;  // Null for zeros.
  };

  // This lane's row. Lanes that are kTile apart have the same one.
  ATTNPREP_DEVICE Found Find(const Context& context, uint32_t block) const {
    const RowSource& source = this->p.source;
    const int32_t row = GridWarp(block) * kTile + Lane() % kTile;
    const int32_t slot = row < source.rows
                             ? source.SlotOf(row, this->p.pages, context, Lane() < kTile)
                             : RowSource::kUntouched;
    return {row, slot != RowSource::kUntouched, slot < 0 ? RowAddress{} : this->p.pages.At(slot)};
  }

  ATTNPREP_DEVICE void CheckRequests(const Context& context, uint32_t block) const {
    for (int64_t b = int64_t{block} * kBlockThreads + threadIdx.x; b < this->p.source.batch;
         b += int64_t{this->blocks} * kBlockThreads) {
      this->p.source.CheckRequest(b, context);
    }
  }
};

// A lane's share of a KV row as it lies in its page: its two Vec8s, and one of the 64 values that
// V3.2 appends.
template <typename F>
struct EncodedRow {
  static constexpr int kVecs = std::ranges::max(F::kWidths) > kKvWidth ? 3 : 2;

  uint4 vecs[kVecs] = {};
  typename F::ScaleType::Stored scales[kVecs] = {};

  ATTNPREP_DEVICE static int Column(int k) {
    return k < 2 ? KvRow::Column(k) : kKvWidth + Lane() * kVecWidth;
  }

  ATTNPREP_DEVICE void Load(RowAddress from, int width) {
#pragma unroll
    for (int k = 0; k < kVecs; ++k) {
      const int column = Column(k);
      if (k == 2 && column >= width) continue;
      if (column >= F::kQuantized) {
        vecs[k] = Read<uint4>(F::TailAt(from, column));
        continue;
      }
      const std::byte* at = F::ElementAt(from, column);
      const uint2 bytes = F::IsE4m3() ? Read<uint2>(at) : uint2{Read<uint32_t>(at)};
      vecs[k] = {bytes.x, bytes.y};
      if constexpr (F::HasGroups())
        scales[k] = Read<typename F::ScaleType::Stored>(F::ScaleAt(from, column));
    }
  }

  ATTNPREP_DEVICE void Decode(float view_scale, int width, std::byte* to) const {
#pragma unroll
    for (int k = 0; k < kVecs; ++k) {
      if (k == 2 && Column(k) >= width) continue;
      const float scale = F::HasGroups() ? F::ScaleType::Decode(scales[k]) : view_scale;
      const Vec8 stored =
          F::IsE4m3() ? Vec8::FromE4m3({vecs[k].x, vecs[k].y}) : Vec8::FromE2m1(vecs[k].x);
      const uint4 decoded = stored.Times(scale).Pack();
      Write(to + 2 * Column(k), Column(k) < F::kQuantized ? decoded : vecs[k]);
    }
  }
};

template <typename F, int kInFlight>
struct GatherKvTask : GatherTask<GatherKv, kInFlight> {
  using GatherTask<GatherKv, kInFlight>::GatherTask;

  ATTNPREP_HD void Assume(Assumptions& assumptions) {
    this->AssumeSource(LatentFormats::kHas<F> ? RowSource::Kind::kPacked : RowSource::Kind::kPadded,
                       assumptions);
  }

  template <typename T>
  ATTNPREP_DEVICE static T* OfRow(T* pointer, int i) {
    return kInFlight > 1 ? FromLane(pointer, i) : pointer;
  }

  ATTNPREP_DEVICE void Run(const Context& context, uint32_t block) const {
    const GatherKv& p = this->p;
    const auto found = this->Find(context, block);
    EncodedRow<F> rows[kInFlight];
#pragma unroll
    for (int i = 0; i < kInFlight; ++i) {
      const RowAddress from = {OfRow(found.from.values, i), OfRow(found.from.scales, i)};
      if (from.values) rows[i].Load(from, p.pages.width);
    }
    std::byte* mine = found.written ? p.source.Place(p.out, found.row) : nullptr;
    const float kv_scale = F::kViewScale ? p.Scale() : 1;
    this->CheckRequests(context, block);
#pragma unroll
    for (int i = 0; i < kInFlight; ++i) {
      if (std::byte* to = OfRow(mine, i)) rows[i].Decode(kv_scale, p.pages.width, to);
    }
  }
};

// One lane takes a row's scales, and kRowLanes lanes its values, in kLoads rounds.
template <int kRowLanes, int kLoads>
struct GatherIndexKeysTask : GatherTask<GatherIndexKeys, kLoads * kWarpLanes / kRowLanes> {
  using GatherTask<GatherIndexKeys, kLoads * kWarpLanes / kRowLanes>::GatherTask;

  ATTNPREP_HD void Assume(Assumptions& assumptions) {
    this->AssumeSource(RowSource::Kind::kPacked, assumptions);
  }

  ATTNPREP_DEVICE void Run(const Context& context, uint32_t block) const {
    constexpr int kTile = kLoads * kWarpLanes / kRowLanes;
    const GatherIndexKeys& p = this->p;
    const int at = 16 * (Lane() % kRowLanes);
    const auto finder = [](int i) { return (i * kWarpLanes + Lane()) / kRowLanes; };
    const auto found = this->Find(context, block);
    const uint32_t scales = found.from.values ? Read<uint32_t>(found.from.scales) : 0;
    uint4 values[kLoads];
#pragma unroll
    for (int i = 0; i < kLoads; ++i) {
      const std::byte* from = FromLane(found.from.values, finder(i));
      values[i] = from ? Read<uint4>(from + at) : uint4{};
    }
    const uint32_t written = __ballot_sync(kAllLanes, found.written);
    this->CheckRequests(context, block);
    if (found.written && Lane() < kTile) Write(p.scales_out.At(found.row), scales);
#pragma unroll
    for (int i = 0; i < kLoads; ++i) {
      if (written >> finder(i) & 1)
        Write(p.values_out.At(found.row - Lane() % kTile + finder(i)) + at, values[i]);
    }
  }
};

// Up to this many warps are on the GPU at once.
constexpr int32_t kFewWarps = 2048;

template <typename F>
cudaError_t LaunchKv(const GatherKv& p, const LaunchTarget& to) {
  return p.source.rows <= kFewWarps ? LaunchSpecializedOrGeneral(to, GatherKvTask<F, 1>(p))
                                    : LaunchSpecializedOrGeneral(to, GatherKvTask<F, 4>(p));
}

template <int kRowLanes>
cudaError_t LaunchIndexKeys(const GatherIndexKeys& p, const LaunchTarget& to) {
  if (p.source.rows > 2 * kFewWarps * kWarpLanes / kRowLanes)
    return LaunchTasks(to, GatherIndexKeysTask<kRowLanes, kRowLanes>(p));
  return LaunchSpecializedOrGeneral(to, GatherIndexKeysTask<kRowLanes, 2>(p));
}

}  // namespace

int Launch(const GatherKv& p, const LaunchTarget& to) {
  int error = cudaErrorInvalidValue;
  KvFormats::Visit(p.pages.encoding.format, [&]<typename F>(F) { error = LaunchKv<F>(p, to); });
  return error;
}

int Launch(const GatherIndexKeys& p, const LaunchTarget& to) {
  int error = cudaErrorInvalidValue;
  IndexFormats::Visit(p.pages.encoding.format, [&]<typename F>(F) {
    static_assert(F::kScalesApart && F::ScaleBytes() == sizeof(uint32_t));
    error = LaunchIndexKeys<F::ElementBytes(kIndexWidth) / 16>(p, to);
  });
  return error;
}

}  // namespace attnprep::kernels::cuda
