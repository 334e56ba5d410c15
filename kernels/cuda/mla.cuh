// Tasks that prepare the query and store the latent of V3.2 and GLM.
#ifndef ATTNPREP_KERNELS_CUDA_MLA_CUH_
#define ATTNPREP_KERNELS_CUDA_MLA_CUH_

#include "kernels/cuda/attention_inputs.cuh"

namespace attnprep::kernels::cuda {

// One block for each token. A thread holds up to kChunks chunks, a block's width apart.
struct RmsNormTask : Task<RmsNorm> {
  static constexpr int kChunks = RmsNorm::kMaxWidth / kChunk / kThreads;

  RmsNormTask() = default;
  explicit RmsNormTask(const Params& params)
      : Task{.blocks = static_cast<uint32_t>(params.tokens), .p = params} {}

  ATTNPREP_HD void Describe(Form&) {}

  ATTNPREP_DEVICE void Run(const Context&, uint32_t token) const {
    const auto column = [](int i) { return static_cast<int>(i * kThreads + threadIdx.x) * kChunk; };
    uint4 packed[kChunks] = {};
    Loaded4 weights[kChunks][2];
#pragma unroll
    for (int i = 0; i < kChunks; ++i) {
      if (column(i) >= p.width) continue;
      packed[i] = Read<uint4>(p.x.At<uint16_t>(token) + column(i));
      weights[i][0] = {p.norm.weight, column(i)};
      weights[i][1] = {p.norm.weight, column(i) + 4};
    }
    float squares = 0;
#pragma unroll
    for (int i = 0; i < kChunks; ++i) {
      const Chunk x = Chunk::Unpack(packed[i]);
#pragma unroll
      for (const float value : x.v) squares = fmaf(value, value, squares);
    }
    const float gain = rsqrtf(SumOverBlock(squares) / p.width + p.norm.eps);
#pragma unroll
    for (int i = 0; i < kChunks; ++i) {
      const bool bf16 = p.norm.weight.bf16;
      const Chunk weight = Chunk::Join(weights[i][0].Get(bf16), weights[i][1].Get(bf16));
      Chunk x = Chunk::Unpack(packed[i]).Times(gain);
#pragma unroll
      for (int j = 0; j < kChunk; ++j) x.v[j] *= weight.v[j];
      if (column(i) < p.width) Write(p.out.At<uint16_t>(token) + column(i), x.Pack());
    }
  }

 private:
  ATTNPREP_DEVICE static float SumOverBlock(float x) {
    static_assert(kThreads == 4 * kWarpLanes);
    __shared__ float sums[4];
    x = SumOver<kWarpLanes>(x);
    if (Lane() == 0) sums[Warp()] = x;
    __syncthreads();
    return (sums[0] + sums[1]) + (sums[2] + sums[3]);
  }
};

// This lane's chunk of a 64-value rotary part in bf16, rotated if there is a table.
ATTNPREP_DEVICE uint4 Rotated(uint4 packed, const RopeTable& rope, const Angles& angles) {
  return rope.data ? Rotated(packed, angles) : packed;
}

// The same in fp32, rounded to bf16 unless `round_once`.
ATTNPREP_DEVICE Chunk Rotated(uint4 packed, const RopeTable& rope, const Angles& angles,
                              bool round_once) {
  Chunk chunk = Chunk::Unpack(packed);
  if (rope.data) chunk.Rotate(angles);
  return round_once ? chunk : Chunk::Unpack(chunk.Pack());
}

// One warp for each token.
struct MlaInsertTask : Task<MlaInsert> {
  MlaInsertTask() = default;
  explicit MlaInsertTask(const Params& params)
      : Task{.blocks = BlocksOfWarps(params.tokens),
             .prefetch_warps = PrefetchWarps(params.tokens),
             .p = params} {}

  ATTNPREP_HD void Describe(Form& form) {
    form.Dense(p.positions, p.slots);
    form.Encodes(p.pages.encoding, PageFormat::kKv656);
    form.Fp32(p.rope);
  }

  ATTNPREP_DEVICE void PrefetchFor(int32_t t) const {
    PrefetchForInsert(p, t, p.norm.weight, kKvWidth);
  }

  ATTNPREP_DEVICE void Run(const Context& context, uint32_t block) const {
    const int32_t t = GridWarp(block);
    if (t >= p.tokens) return;
    const int64_t position = p.positions.Or(t, 0), slot = p.slots.Or(t, kNone);
    const auto packed = KvRow::Packed::Load(p.latent.At(t));
    const bool has_rotary = p.k_rope.data && Lane() < KvRow::kRopeLanes;
    const uint4 packed_rotary = has_rotary ? Read<uint4>(p.k_rope.At<uint4>(t) + Lane()) : uint4{};
    const KvRow::Weights weight(p.norm.weight);
    const Pages::Bans bans = p.pages.BansOf(context);
    const Angles angles = KvRow::LoadAngles(p.rope, position);
    const RowAddress to = Placement::Of(p, position, slot, bans, context, Lane() == 0).to;
    const bool round_once = p.pages.encoding.round_once;
    KvRow row = packed.Unpack();
    if (p.norm.weight.data) {
      row.RmsNorm(p.norm.eps);
      row.Multiply(weight.Get());
      if (!round_once) row.Round();
    }
    // Without k_rope, and in the other lanes, these are zeros.
    const Chunk rotary = Rotated(packed_rotary, p.rope, angles, round_once);
    if (p.latent_out.data) row.Pack().Store(p.latent_out.At(t));
    if (p.k_rope_out.data && Lane() < KvRow::kRopeLanes)
      Write(p.k_rope_out.At<uint4>(t) + Lane(), p.rope.Covers(position) ? rotary.Pack() : uint4{});
    if (!to.values) return;
    StoreLatent(row, rotary, p.pages, p.kv_scale, to.values);
    const bool finite = AllOver<kWarpLanes>(IsFinite(MaxOrNan(row.LaneAmax(), rotary.Amax())));
    context.CountIf(!finite & (Lane() == 0), Fault::kNonFinite);
  }
};

// One warp for each four heads.
struct RotateQueryTask : QueryTask<RotateQuery> {
  static constexpr int kLanes = KvRow::kRopeLanes;

  RotateQueryTask() = default;
  explicit RotateQueryTask(const Params& params)
      : QueryTask(params, params.heads, kWarpLanes / kLanes) {}

  ATTNPREP_HD void Describe(Form& form) {
    form.Dense(p.positions);
    form.Fp32(p.rope);
  }

  ATTNPREP_DEVICE void Run(const Context& context, uint32_t block) const {
    const auto [t, first] = groups.Of(block);
    if (t >= p.tokens) return;
    const int32_t head = first + Lane() / kLanes, place = Lane() % kLanes;
    const uint4* q = p.q.At<uint4>(t, head) + place;
    uint4* out = p.q_out.At<uint4>(t, head) + place;
    const int64_t position = p.positions[t];
    const uint4 packed = head < p.heads ? Read<uint4>(q) : uint4{};
    const Angles angles = KvRow::LoadAngles(p.rope, position);
    const bool covered = p.rope.Covers(position);
    const uint4 rotated = covered ? Rotated(packed, angles) : uint4{};
    if (head < p.heads) Write(out, rotated);
    const bool finite = AllOver<kLanes>(IsFinite(AmaxOfPair(LargestMagnitudes(rotated))));
    if ((finite & covered) || !p.live(t)) return;
    context.CountIf(!finite & (head < p.heads) & (place == 0), Fault::kNonFinite);
    context.CountIf(!covered & (head == 0) & (place == 0), Fault::kPosition);
  }
};

// One warp for each two heads. Eight lanes take each head's rotary part.
struct PackQueryTask : QueryTask<PackQuery> {
  static constexpr int kHeads = 2;

  PackQueryTask() = default;
  explicit PackQueryTask(const Params& params) : QueryTask(params, params.padded_heads, kHeads) {}

  ATTNPREP_HD void Describe(Form& form) {
    form.Dense(p.positions);
    form.Fp32(p.rope);
  }

  ATTNPREP_DEVICE void Run(const Context& context, uint32_t block) const {
    const auto [t, first] = groups.Of(block);
    if (t >= p.tokens) return;
    const int64_t position = p.positions.Or(t, 0);
    KvRow::Packed packed[kHeads];
#pragma unroll
    for (int i = 0; i < kHeads; ++i)
      packed[i] = KvRow::Packed::Load(p.q_nope.At(t, first + i), first + i < p.heads);
    const int own = Lane() / KvRow::kRopeLanes, place = Lane() % KvRow::kRopeLanes;
    const bool has_rotary = p.q_rope.data && own < kHeads && first + own < p.heads;
    const uint4 packed_rotary =
        has_rotary ? Read<uint4>(p.q_rope.At<uint4>(t, first + own) + place) : uint4{};
    const Angles angles = KvRow::LoadAngles(p.rope, position);
    const bool covered = p.rope.Covers(position);
    if (!covered && first == 0 && Lane() == 0 && p.live(t)) context.Count(Fault::kPosition);

    uint32_t non_finite = 0;  // A bit for each head.
#pragma unroll
    for (int i = 0; i < kHeads; ++i) {
      if (first + i >= p.padded_heads) break;
      const KvRow::Packed row = covered ? packed[i] : KvRow::Packed{};
      Store(row.halves[0], t, first + i, KvRow::Column(0));
      Store(row.halves[1], t, first + i, KvRow::Column(1));
      non_finite |= !IsFinite(AmaxOfPair(LargerMagnitudes(LargestMagnitudes(row.halves[0]),
                                                          LargestMagnitudes(row.halves[1]))))
                    << i;
    }
    if (p.rope_out && own < kHeads && first + own < p.padded_heads) {
      const uint4 rotary = has_rotary && covered ? Rotated(packed_rotary, p.rope, angles) : uint4{};
      const int column = kKvWidth + place * kChunk;
      if (p.round_once && has_rotary && covered) {
        StoreFp8(Rotated(packed_rotary, p.rope, angles, true), t, first + own, column);
      } else {
        Store(rotary, t, first + own, column);
      }
      non_finite |= !IsFinite(AmaxOfPair(LargestMagnitudes(rotary))) << own;
    }
    non_finite = __reduce_or_sync(kAllLanes, non_finite);
    if (non_finite != 0 && Lane() == 0 && p.live(t))
      context.Count(Fault::kNonFinite, __popc(non_finite));
  }

 private:
  ATTNPREP_DEVICE void Store(uint4 chunk, int32_t t, int32_t h, int column) const {
    p.fp8 ? StoreFp8(Chunk::Unpack(chunk), t, h, column)
          : Write(p.q_out.At(t, h) + 2 * column, chunk);
  }

  ATTNPREP_DEVICE void StoreFp8(const Chunk& chunk, int32_t t, int32_t h, int column) const {
    const Chunk scaled = p.round_once ? chunk.Over({p.scale, false}) : chunk.Times(p.gain);
    Write(p.q_out.At(t, h) + column, scaled.ToE4m3());
  }
};

}  // namespace attnprep::kernels::cuda

#endif  // ATTNPREP_KERNELS_CUDA_MLA_CUH_
